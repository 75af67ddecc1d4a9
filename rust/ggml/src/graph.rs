//! A graph of nodes for ggml's own CPU back end, some of them rewritten to read from slots.
//!
//! Nodes are queued and then run together by a flush, because each run wakes all threads.

use std::ffi::c_int;
use std::ptr::{copy_nonoverlapping, null, null_mut};

use moeplace_core::cache::PartPlace;

use crate::abi::{ContextSettings, Handle, SUCCESS, Tensor};
use crate::api::ggml;

const MAX_NODES: usize = 256;
/// A flush is due once this many floats have been gathered, so that they stay in the CPU's cache.
const MAX_GATHERED: usize = 1 << 18;

/// A `MUL_MAT_ID` node with its three sources. It is boxed, as the node points to them.
struct Product {
    node: Tensor,
    sources: [Tensor; 3],
    ids: Vec<i32>,
    /// The gathered input rows, followed by the result rows. Empty if the rows are used in place.
    gathered: Vec<f32>,
    /// The address that each result row is copied back to.
    destinations: Vec<*mut u8>,
}

pub struct Graph {
    cpu: Handle,
    context: Handle,
    nodes: Handle,
    count: usize,
    /// The first `used` are queued. The rest are kept so that their allocations can be reused.
    #[allow(clippy::vec_box, reason = "queued ones must not move")]
    products: Vec<Box<Product>>,
    used: usize,
    gathered: usize,
}

impl Graph {
    pub fn new() -> Option<Self> {
        let api = &ggml().api;
        // SAFETY: the context has room for just this graph.
        unsafe {
            let cpu = Some((api.new_backend)(ggml().cpu_device(), null()))
                .filter(|cpu| !cpu.is_null())?;
            let bytes = (api.graph_overhead)(MAX_NODES, false);
            let context =
                (api.new_context)(ContextSettings { bytes, memory: null_mut(), no_alloc: true });
            let nodes = (api.new_graph)(context, MAX_NODES, false);
            Some(Self { cpu, context, nodes, count: 0, products: Vec::new(), used: 0, gathered: 0 })
        }
    }

    pub fn set_threads(&mut self, threads: c_int) {
        let api = &ggml().api;
        // SAFETY: a registry's function of this name has this signature, if it has one.
        unsafe {
            let registry = (api.device_registry)(ggml().cpu_device());
            let found = (api.registry_function)(registry, c"ggml_backend_set_n_threads".as_ptr());
            if let Some(set) =
                std::mem::transmute::<Handle, Option<unsafe extern "C" fn(Handle, c_int)>>(found)
            {
                set(self.cpu, threads);
            }
        }
    }

    /// Queues a `node` as it is.
    ///
    /// # Safety
    /// It, and all that it reads and writes, must be valid until the next flush.
    pub unsafe fn push(&mut self, node: *mut Tensor) -> Result<(), String> {
        // SAFETY: a full graph is flushed at once, so there is room.
        unsafe { (ggml().api.add_node)(self.nodes, node) };
        self.count += 1;
        if self.count == MAX_NODES || self.gathered >= MAX_GATHERED { self.flush() } else { Ok(()) }
    }

    /// Queues a whole `MUL_MAT_ID` node, with its expert ids replaced by `slots`. Each is a slot of
    /// `place`, or -1.
    ///
    /// # Safety
    /// As for [`Self::push`], and the slots must hold their experts until then.
    pub unsafe fn push_whole(
        &mut self,
        node: &Tensor,
        place: PartPlace,
        slots: &[i32],
    ) -> Result<(), String> {
        let used = slots.iter().copied().filter(|&slot| slot >= 0);
        let (first, last) = (used.clone().min().unwrap_or(0), used.max().unwrap_or(0));
        // SAFETY: the caller vouches for the node.
        let product = unsafe { self.next_product(node) };
        product.ids.extend(slots.iter().map(|&slot| if slot < 0 { -1 } else { slot - first }));
        let [weights, _, ids] = &mut product.sources;
        let start = std::ptr::with_exposed_provenance_mut(place.in_slot(first as usize).start);
        *weights = weights.over(
            start,
            [(weights.len(1), weights.strides[1]), ((last - first + 1) as usize, place.stride)],
        );
        *ids = ids.over(
            product.ids.as_mut_ptr().cast(),
            [(ids.len(1), 4 * ids.len(0)), (1, 4 * slots.len())],
        );
        ids.strides[0] = 4;
        let node = &raw mut product.node;
        // SAFETY: the product stays until the flush, and the caller vouches for the rest.
        unsafe { self.push(node) }
    }

    /// Queues one expert's share of a `MUL_MAT_ID` node. Each of its `uses` is a top-k rank and a
    /// token. The kernel gets the same rows in the same order as it would from the whole node, so
    /// the result is bit-identical.
    ///
    /// # Safety
    /// As for [`Self::push`], and `expert` must stay as it is until then. The uses must be in range,
    /// and the input must be floats that are computed already.
    pub unsafe fn push_expert(
        &mut self,
        node: &Tensor,
        expert: &[u8],
        uses: &[(usize, usize)],
    ) -> Result<(), String> {
        // SAFETY: the caller vouches for the node.
        let product = unsafe { self.next_product(node) };
        let [weights, input, ids] = &mut product.sources;
        let (count, [read, written]) = (uses.len(), [input.len(0), node.len(0)]);
        let (from, to) = if let &[(rank, token)] = uses {
            (input.row(rank % input.len(1), token), node.row(rank, token))
        } else {
            product.gathered.reserve_exact(count * (read + written));
            for &(rank, token) in uses {
                // SAFETY: the caller vouches for the input.
                product.gathered.extend(unsafe { input.floats(rank % input.len(1), token) });
            }
            product.destinations.extend(uses.iter().map(|&(rank, token)| node.row(rank, token)));
            let start = product.gathered.as_mut_ptr();
            (start.cast(), start.wrapping_add(count * read).cast())
        };
        product.ids.resize(count, 0);
        *weights = weights.over(
            expert.as_ptr().cast_mut(),
            [(weights.len(1), weights.strides[1]), (1, expert.len())],
        );
        *input = input.over(from, [(1, 4 * read), (count, 4 * read)]);
        *ids = ids.over(product.ids.as_mut_ptr().cast(), [(count, 4), (1, 4 * count)]);
        (ids.lengths[0], ids.strides[0]) = (1, 4);
        product.node = product.node.over(to, [(1, 4 * written), (count, 4 * written)]);
        let (node, gathered) = (&raw mut product.node, product.gathered.capacity());
        self.gathered += gathered;
        // SAFETY: the product stays until the flush, and the caller vouches for the rest.
        unsafe { self.push(node) }
    }

    /// A copy of a `node` that points to copies of its sources.
    ///
    /// # Safety
    /// It must be a `MUL_MAT_ID` node, whose sources are valid.
    unsafe fn next_product(&mut self, node: &Tensor) -> &mut Product {
        // SAFETY: the caller vouches for them.
        let sources = [0, 1, 2].map(|at| unsafe { *node.sources[at] });
        if self.used == self.products.len() {
            let (ids, gathered, destinations) = Default::default();
            self.products.push(Box::new(Product {
                node: *node,
                sources,
                ids,
                gathered,
                destinations,
            }));
        }
        self.used += 1;
        let product = &mut *self.products[self.used - 1];
        (product.node, product.sources) = (*node, sources);
        for (pointer, source) in product.node.sources.iter_mut().zip(&mut product.sources) {
            *pointer = source;
        }
        product
    }

    /// Runs what is queued.
    pub fn flush(&mut self) -> Result<(), String> {
        if self.count == 0 {
            return Ok(());
        }
        // SAFETY: whoever queued each node vouched for it until now.
        let status = unsafe { (ggml().api.compute)(self.cpu, self.nodes) };
        for Product { node, destinations, .. } in self.products[..self.used].iter().map(Box::as_ref)
        {
            for (row, &destination) in destinations.iter().enumerate().filter(|_| status == SUCCESS)
            {
                // SAFETY: the node has just written this row, and its destination is a row of the same size.
                unsafe { copy_nonoverlapping(node.row(0, row), destination, node.strides[1]) };
            }
        }
        self.clear();
        (status == SUCCESS)
            .then_some(())
            .ok_or_else(|| format!("ggml's CPU back end failed with status {status}"))
    }

    /// Drops what is queued.
    pub fn clear(&mut self) {
        // SAFETY: the graph is this object's own.
        unsafe { (ggml().api.clear_graph)(self.nodes) };
        for product in &mut self.products[..self.used] {
            product.ids.clear();
            product.destinations.clear();
            product.gathered = Vec::new();
        }
        (self.count, self.used, self.gathered) = (0, 0, 0);
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: both are this object's own.
        unsafe {
            (ggml().api.free_backend)(self.cpu);
            (ggml().api.free_context)(self.context);
        }
    }
}
