//! Computing a graph on the CPU, with its experts in slots.
//!
//! A layer's later parts arrive while its first is computed, and each node starts with the experts
//! that are resident.

use std::ffi::c_int;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use moeplace_core::cache::{CacheError, PartPlace, Poll, Round};

use crate::abi::{FAILED, FLAG_COMPUTE, SUCCESS, TYPE_F32, TYPE_I32, Tensor};
use crate::api::ggml;
use crate::calls::{Calls, Routed};
use crate::faults::lock;
use crate::graph::{Graph, Status};
use crate::model::Model;
use crate::registry;
use crate::weights::Stack;

/// From this many tokens on, waiting for all of a part's reads costs less than computing its experts
/// one by one, which gathers and quantises each token's input once for every expert.
const LARGE_BATCH: usize = 256;
/// The most address space that one node's scratch memory may take.
const MAX_SCRATCH_BYTES: usize = 1 << 30;

enum Failure {
    Ggml(Status),
    Cache(CacheError),
}

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        Self::Ggml(status)
    }
}

impl From<CacheError> for Failure {
    fn from(error: CacheError) -> Self {
        Self::Cache(error)
    }
}

type Outcome = Result<(), Failure>;

/// Computes the nodes that `graph` was given, and returns ggml's status.
///
/// # Safety
/// Their tensors must be allocated in host memory.
pub unsafe fn run(graph: &mut Graph) -> c_int {
    let nodes = graph.given();
    // SAFETY: the caller vouches for the nodes, and a `MUL_MAT_ID` has weights.
    let served = |node: *mut Tensor| unsafe {
        is_served_kind(&*node).then(|| registry::find(&*(*node).sources[0]))?
    };
    // A graph is of one model.
    let model = nodes.iter().find_map(|&node| served(node)).map(|(model, _)| model);
    let mut turn = model.as_ref().map(|model| (model, model.turn()));
    let mut compute = || -> Outcome {
        let mut latest = Latest::default();
        for &node in &nodes {
            match (served(node), &mut turn) {
                (Some((own, stack)), Some((model, calls))) if Arc::ptr_eq(&own, model) => {
                    // SAFETY: the node is of the kind that is served, and the caller vouches for it.
                    unsafe { Node::new(&*node, stack) }.serve(model, calls, graph, &mut latest)?;
                }
                // SAFETY: the caller's graph outlives the flush below.
                _ => unsafe { graph.push(node) }?,
            }
        }
        graph.flush()?;
        Ok(turn.as_ref().map_or(Ok(()), |(model, calls)| calls.check_step(model))?)
    };
    let Err(failure) = compute() else { return SUCCESS };
    match (&failure, &mut turn) {
        (Failure::Cache(cause), Some((model, calls))) => calls.fail(model, cause),
        (_, Some((_, calls))) => calls.abandon(),
        (_, None) => {}
    }
    if let Failure::Ggml(Status(status)) = failure { status } else { FAILED }
}

/// The ids of a graph's latest served node.
#[derive(Default)]
struct Latest {
    /// The address of their tensor.
    tensor: usize,
    ids: Vec<i32>,
}

/// # Safety
/// The node's sources must be valid.
unsafe fn is_served_kind(node: &Tensor) -> bool {
    // SAFETY: a `MUL_MAT_ID` node has an input and ids.
    node.op == ggml().mul_mat_id
        && node.flags & FLAG_COMPUTE != 0
        && unsafe {
            let (input, ids) = (&*node.sources[1], &*node.sources[2]);
            (node.kind, input.kind, input.strides[0], ids.kind) == (TYPE_F32, TYPE_F32, 4, TYPE_I32)
        }
}

/// A `MUL_MAT_ID` node whose weights are served.
struct Node<'a> {
    result: &'a Tensor,
    /// `[width, 1 or top_k, tokens]`.
    input: &'a Tensor,
    /// `[top_k, tokens]`.
    ids: &'a Tensor,
    stack: Stack,
}

impl<'a> Node<'a> {
    /// # Safety
    /// It must pass [`is_served_kind`], and its tensors must be in host memory until `graph` is flushed.
    unsafe fn new(result: &'a Tensor, stack: Stack) -> Self {
        // SAFETY: the caller vouches for them.
        unsafe { Self { result, input: &*result.sources[1], ids: &*result.sources[2], stack } }
    }

    fn top_k(&self) -> usize {
        self.ids.len(0)
    }

    fn tokens(&self) -> usize {
        self.ids.len(1)
    }

    /// The rank and the token of each id.
    fn uses(&self) -> impl Iterator<Item = (usize, usize)> + Clone + use<> {
        let top_k = self.top_k();
        (0..self.tokens()).flat_map(move |token| (0..top_k).map(move |rank| (rank, token)))
    }

    fn serve(
        &self,
        model: &Model,
        calls: &mut Calls,
        graph: &mut Graph,
        latest: &mut Latest,
    ) -> Outcome {
        let (Stack { layer, part, .. }, tensor) = (self.stack, std::ptr::from_ref(self.ids).addr());
        if latest.tensor != tensor || !calls.awaits(layer, part) {
            // What is queued may write the ids and the input, and read slots that a new call takes.
            graph.flush()?;
            // SAFETY: so the ids have been computed.
            *latest = Latest { tensor, ids: unsafe { self.ids.ids() }.collect() };
            let routed = Routed { layer, ids: latest.ids.clone(), top_k: self.top_k() };
            if !calls.goes_on_computing(model, &routed, part) {
                calls.begin_computing(model, routed, part, || self.router_input())?;
            }
        }
        if calls.note_computed(part) && model.settings.looks_ahead {
            self.look_ahead(model)?;
        }
        let ids = &latest.ids;
        if ids.contains(&-1) {
            self.zero(graph, self.uses().zip(ids).filter(|&(_, &id)| id == -1).map(|(at, _)| at))?;
        }
        lock(&model.cache).start_part(part)?;
        if self.tokens() >= LARGE_BATCH {
            lock(&model.cache).prefer_one_round();
        }
        loop {
            let mut cache = lock(&model.cache);
            match cache.poll()? {
                Poll::Done => return Ok(()),
                Poll::Ready(mut round) => {
                    if let Some((range, place)) = self.as_one_node(&round) {
                        let mut slots = vec![0; ids.len()];
                        round.write_slots(&mut slots);
                        drop(cache);
                        // SAFETY: a round with all of a call's experts shares no slot with another, so
                        // its slots stay as they are until the next call, which begins with a flush.
                        return unsafe { self.compute_whole(graph, ids, slots, &range, place) };
                    }
                    let experts: Vec<_> = round
                        .part(part)
                        .map(|(id, _, bytes)| (id, std::ptr::from_ref(bytes)))
                        .collect();
                    drop(cache);
                    // SAFETY: `calls` keeps other threads from going on to the next round.
                    unsafe { self.compute(graph, ids, &experts) }?;
                }
                Poll::Waiting(waiter) => {
                    drop(cache);
                    graph.flush()?;
                    waiter.wait(Duration::from_secs(1));
                }
            }
        }
    }

    fn look_ahead(&self, model: &Model) -> Result<(), CacheError> {
        let mut cache = lock(&model.cache);
        let is_routers_input =
            self.input.len(1) == 1 && cache.hidden_size() == Some(self.input.len(0));
        if is_routers_input && cache.wants_hidden() {
            cache.look_ahead(&self.router_input())?;
        }
        Ok(())
    }

    /// The input that a token's experts share, which is the router's unless it was projected first.
    /// It is empty if each expert has its own. Nothing may be queued that would write it.
    fn router_input(&self) -> Vec<f32> {
        let tokens = if self.input.len(1) == 1 { self.tokens() } else { 0 };
        // SAFETY: the input is floats, and a call begins with a flush.
        let row = |token| unsafe { self.input.floats(0, token) };
        (0..tokens).map(row).collect::<Vec<_>>().concat()
    }

    /// The range of slots for one node that computes the whole call, if that pays. It needs no
    /// gathering, but the kernel visits every slot in the range.
    fn as_one_node(&self, round: &Round<'_>) -> Option<(Range<usize>, PartPlace)> {
        let (range, place) = round.is_whole_call().then(|| round.range(self.stack.part))??;
        let experts = round.visits().len();
        let is_compact =
            range.len() <= 512 * experts && self.scratch_bytes(&range) <= MAX_SCRATCH_BYTES;
        (is_compact || range.len() <= 2 * experts).then_some((range, place))
    }

    /// The kernel reserves 8 bytes for each slot and id, and touches few of them.
    fn scratch_bytes(&self, slots: &Range<usize>) -> usize {
        8 * self.top_k() * self.tokens() * slots.len()
    }

    /// Queues the node over a `range` of slots that starts at `place`. `slots` are those of the `ids`.
    ///
    /// # Safety
    /// They must stay as they are until the next flush.
    unsafe fn compute_whole(
        &self,
        graph: &mut Graph,
        ids: &[i32],
        mut slots: Vec<i32>,
        range: &Range<usize>,
        place: PartPlace,
    ) -> Outcome {
        for (slot, &id) in slots.iter_mut().zip(ids) {
            // The call may have begun with ids that a GPU has taken over.
            *slot = if id < 0 { -1 } else { *slot - range.start as i32 };
        }
        // Over many prompts, scratch memory that is kept would all be touched.
        let is_large = self.scratch_bytes(range) > range.len() * place.stride / 100;
        if is_large {
            graph.flush()?;
        }
        // SAFETY: the caller vouches for the slots, and the node is valid until the graph has ended.
        unsafe { graph.push_whole(self.result, place, range.len(), &slots) }?;
        Ok(if is_large { graph.flush_apart() } else { Ok(()) }?)
    }

    /// Computes some `experts`, each an id and its weights.
    ///
    /// # Safety
    /// The weights must stay as they are until this returns.
    unsafe fn compute(
        &self,
        graph: &mut Graph,
        ids: &[i32],
        experts: &[(usize, *const [u8])],
    ) -> Outcome {
        let mut uses = Vec::new();
        // Gathering reads the input, which what is queued may still have to write.
        graph.flush()?;
        for &(expert, weights) in experts {
            uses.clear();
            let own = ids.iter().enumerate().filter(|&(_, &id)| id == expert as i32);
            uses.extend(own.map(|(at, _)| (at % self.top_k(), at / self.top_k())));
            if !uses.is_empty() {
                // SAFETY: the uses are among the ids, and the flush below comes before the weights
                // may change.
                unsafe { graph.push_expert(self.result, &*weights, &uses) }?;
            }
        }
        Ok(graph.flush()?)
    }

    fn zero(&self, graph: &mut Graph, uses: impl Iterator<Item = (usize, usize)>) -> Outcome {
        // The result's memory may be that of a tensor which a queued node still reads.
        graph.flush()?;
        for (rank, token) in uses {
            // SAFETY: that is a row of the result.
            unsafe { self.result.row(rank, token).write_bytes(0, 4 * self.result.len(0)) };
        }
        Ok(())
    }
}
