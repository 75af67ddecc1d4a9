//! Computing the part of a graph that the scheduler gives to the plug-in.
//!
//! llama.cpp has a node for each part of the experts, such as gate, up and down. The first of a layer
//! begins a call and queues all of its reads, part after part. So the later parts arrive while the
//! first is computed, and each node starts with the experts that are resident.

use std::cell::Cell;
use std::error::Error;
use std::time::Duration;

use moeplace_core::cache::{Poll, Round};
use moeplace_core::placement::{Call, Prefill, Routing};

use crate::abi::{FLAG_COMPUTE, Handle, TYPE_F32, TYPE_I32, Tensor};
use crate::api::ggml;
use crate::faults::lock;
use crate::graph::Graph;
use crate::model::{Calls, Model, Stack};
use crate::registry;

type Outcome = Result<(), Box<dyn Error>>;

thread_local! {
    /// Whether this thread's results will be thrown away unseen. Then experts give zeros.
    pub static IS_DRY_RUN: Cell<bool> = const { Cell::new(false) };
}

/// Computes ggml's `nodes` through `graph`.
///
/// # Safety
/// `nodes` must be a graph whose tensors are allocated in host memory.
pub unsafe fn run(graph: &mut Graph, nodes: Handle) -> Outcome {
    let api = &ggml().api;
    // SAFETY: the caller vouches for the graph, and each index is within it.
    let nodes = unsafe { (0..(api.node_count)(nodes)).map(|at| (api.node)(nodes, at)) };
    // SAFETY: a `MUL_MAT_ID` node has weights.
    let served = |node: *mut Tensor| unsafe {
        is_served_kind(&*node).then(|| registry::find(&*(*node).sources[0]))?
    };
    // A graph is of one model.
    let model = nodes.clone().find_map(served).map(|(model, _)| model);
    let mut calls = model.as_ref().map(|model| lock(&model.calls));
    graph.clear();
    for node in nodes {
        match (served(node), &model, &mut calls) {
            (Some((own, stack)), Some(model), Some(calls))
                if std::sync::Arc::ptr_eq(&own, model) =>
            {
                // SAFETY: the node is of the kind that is served, and the caller vouches for it.
                let outcome = unsafe { Node::new(&*node, stack).serve(model, calls, graph) };
                outcome.inspect_err(|_| calls.layer = None)?;
            }
            // SAFETY: the caller's graph outlives the flush below.
            _ => unsafe { graph.push(node) }?,
        }
    }
    Ok(graph.flush()?)
}

/// # Safety
/// The node's sources must be valid.
unsafe fn is_served_kind(node: &Tensor) -> bool {
    // SAFETY: a `MUL_MAT_ID` node has an input and ids.
    node.op == ggml().ops.mul_mat_id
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

    fn routing(&self) -> impl Iterator<Item = i32> {
        let address =
            |(rank, token)| self.ids.row(token, 0).wrapping_add(rank * self.ids.strides[0]);
        // SAFETY: the ids come from another back end, which has finished with them.
        self.uses().map(move |at| unsafe { address(at).cast::<i32>().read_unaligned() })
    }

    fn serve(&self, model: &Model, calls: &mut Calls, graph: &mut Graph) -> Outcome {
        if IS_DRY_RUN.get() {
            return self.zero(graph, self.uses());
        }
        let Stack { layer, part, .. } = self.stack;
        if calls.layer != Some(layer)
            || calls.parts.contains(&part)
            || !self.routing().eq(calls.ids.iter().copied())
        {
            // What is queued may read slots that the new call takes, and write this node's input.
            graph.flush()?;
            self.begin(model, calls)?;
        }
        calls.parts.push(part);
        if calls.ids.contains(&-1) {
            self.zero(
                graph,
                self.uses().zip(&calls.ids).filter(|&(_, &id)| id == -1).map(|(at, _)| at),
            )?;
        }
        lock(&model.cache).start_part(part)?;
        loop {
            let mut cache = lock(&model.cache);
            let place =
                cache.places(layer).map(|(_, places)| places[part]).ok_or("no such layer")?;
            match cache.poll()? {
                Poll::Done => return Ok(()),
                Poll::Ready(mut round)
                    if round.is_whole_call() && self.suits_one_node(&round, place.stride) =>
                {
                    let mut slots = vec![0; calls.ids.len()];
                    round.write_slots(&mut slots);
                    drop(cache);
                    // SAFETY: a round with all of a call's experts shares no slot with another, so
                    // its slots stay as they are until the next call, which begins with a flush.
                    return Ok(unsafe { graph.push_whole(self.result, place, &slots) }?);
                }
                Poll::Ready(round) => {
                    let experts: Vec<_> = round
                        .part(part)
                        .map(|(id, _, bytes)| (id, std::ptr::from_ref(bytes)))
                        .collect();
                    drop(cache);
                    // SAFETY: `calls` keeps other threads from going on to the next round.
                    unsafe { self.compute(graph, &calls.ids, &experts) }?;
                }
                Poll::Waiting(waiter) => {
                    drop(cache);
                    graph.flush()?;
                    waiter.wait(Duration::from_secs(1));
                }
            }
        }
    }

    fn begin(&self, model: &Model, calls: &mut Calls) -> Outcome {
        // The other weights are read through the mapping, so hits alone could mix two versions too.
        model.checkpoint.check()?;
        let Stack { layer, part, .. } = self.stack;
        calls.ids.clear();
        calls.ids.extend(self.routing());
        let (is_prompt, ended) = calls.steps.observe(layer, self.tokens(), &calls.ids);
        ended.inspect(|pass| lock(&model.recording).push(pass));

        let (mut cache, shape) = (lock(&model.cache), [self.tokens(), self.top_k()]);
        let prefill = Prefill::All(is_prompt);
        let learns = cache.learns_from_hidden(self.tokens(), prefill);
        let hidden = if learns { self.router_input() } else { Vec::new() };
        let routing = Routing::new(&calls.ids[..], &shape).with_hidden(&hidden);
        cache.begin_by_part(layer, &Call { prefill, ..Call::decode(routing) })?;
        // The parts will probably come in the order of the last call's.
        let parts = cache.places(layer).map_or(0, |(_, places)| places.len());
        for part in [part]
            .into_iter()
            .chain(calls.parts.drain(..))
            .chain(0..parts)
            .filter(|&part| part < parts)
        {
            cache.request_part(part)?;
        }
        calls.layer = Some(layer);

        if model.settings.looks_ahead
            && cache.wants_hidden()
            && self.input.len(1) == 1
            && cache.hidden_size() == Some(self.input.len(0))
        {
            cache.look_ahead(&if learns { hidden } else { self.router_input() })?;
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

    /// One node over a range of slots needs no gathering. But the kernel visits every slot in the
    /// range, and keeps 8 bytes for each slot and id, which must stay small beside a slot.
    fn suits_one_node(&self, round: &Round<'_>, slot_bytes: usize) -> bool {
        let slots = round.visits().iter().map(|visit| visit.slot);
        let (range, experts) =
            (slots.clone().max().unwrap_or(0) - slots.min().unwrap_or(0), round.visits().len());
        range <= 2 * experts
            || (range <= 512 * experts && 8 * self.top_k() * self.tokens() <= slot_bytes / 100)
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
            // SAFETY: the uses are among the ids, and the flush below comes before the weights may change.
            unsafe { graph.push_expert(self.result, &*weights, &uses) }?;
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
