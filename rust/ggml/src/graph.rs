//! The nodes of a graph that the CPU's back end is to compute, some of them rewritten to read from
//! slots.
//!
//! Nodes are queued and then run together by a flush, because each run wakes all threads.

use std::ffi::c_int;
use std::ptr::copy_nonoverlapping;

use moeplace_core::cache::PartPlace;

use crate::abi::{Compute, FAILED, GraphStart, Handle, SUCCESS, Tensor};
use crate::api::ggml;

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

/// A status of ggml's other than success: a failure, or a request to stop.
pub struct Status(pub c_int);

/// What a back end keeps between graphs.
#[derive(Default)]
pub struct Graph {
    nodes: Vec<*mut Tensor>,
    /// The first `used` are queued. The rest are kept so that their allocations can be reused.
    #[allow(clippy::vec_box, reason = "queued ones must not move")]
    products: Vec<Box<Product>>,
    used: usize,
    gathered: usize,
    /// The back end, its own `graph_compute`, and the graph that it was given.
    target: Option<(Handle, Compute, Handle)>,
}

// SAFETY: its pointers are used only during one call of `graph_compute`, on that call's thread.
unsafe impl Send for Graph {}

impl Graph {
    /// Empties the queue, to fill it from a `graph` for the `backend`.
    ///
    /// # Safety
    /// These must be the arguments of a call of `compute` that lasts as long as the result is used.
    pub unsafe fn aim(&mut self, backend: Handle, compute: Compute, graph: Handle) -> &mut Self {
        self.clear();
        self.target = Some((backend, compute, graph));
        self
    }

    /// The nodes of the graph that the back end was given.
    pub fn given(&self) -> Vec<*mut Tensor> {
        // SAFETY: `aim` vouches for the graph.
        let start = self.target.map(|(_, _, graph)| unsafe { &*graph.cast::<GraphStart>() });
        // SAFETY: it has that many nodes.
        let node = |start: &GraphStart, at: c_int| unsafe { *start.nodes.add(at as usize) };
        start.iter().flat_map(|start| (0..start.n_nodes).map(|at| node(start, at))).collect()
    }

    /// Queues a `node` as it is.
    ///
    /// # Safety
    /// It, and all that it reads and writes, must be valid until the next flush.
    pub unsafe fn push(&mut self, node: *mut Tensor) -> Result<(), Status> {
        self.nodes.push(node);
        if self.gathered >= MAX_GATHERED { self.flush() } else { Ok(()) }
    }

    /// Queues a whole `MUL_MAT_ID` node, with its expert ids replaced by `slots`. Each is one of
    /// the first `count` slots of `place`, or -1.
    ///
    /// # Safety
    /// As for [`Self::push`], and the slots must hold their experts until then.
    pub unsafe fn push_whole(
        &mut self,
        node: &Tensor,
        place: PartPlace,
        count: usize,
        slots: &[i32],
    ) -> Result<(), Status> {
        // SAFETY: the caller vouches for the node.
        let product = unsafe { self.next_product(node) };
        product.ids.extend(slots);
        let [weights, _, ids] = &mut product.sources;
        let start = std::ptr::with_exposed_provenance_mut(place.address);
        *weights =
            weights.over(start, [(weights.len(1), weights.strides[1]), (count, place.stride)]);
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
    ) -> Result<(), Status> {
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
    pub fn flush(&mut self) -> Result<(), Status> {
        self.target.map_or(Ok(()), |(_, compute, _)| self.run(compute))
    }

    /// The same with scratch memory of its own. The back end keeps the largest that it has needed.
    pub fn flush_apart(&mut self) -> Result<(), Status> {
        unsafe extern "C-unwind" fn by_plan(backend: Handle, graph: Handle) -> c_int {
            let api = &ggml().api;
            // SAFETY: they are the CPU's back end, which has plans, and a graph for it.
            unsafe {
                let plan = (api.new_plan)(backend, graph);
                if plan.is_null() {
                    return FAILED;
                }
                let status = (api.compute_plan)(backend, plan);
                (api.free_plan)(backend, plan);
                status
            }
        }
        self.run(by_plan)
    }

    fn run(&mut self, compute: Compute) -> Result<(), Status> {
        let Some((backend, _, graph)) = self.target.filter(|_| !self.nodes.is_empty()) else {
            return Ok(());
        };
        // The given graph runs them in place of its own nodes. It knows how often each tensor is
        // used, so the back end fuses the same nodes as it would without the plug-in.
        // SAFETY: whoever queued each node vouched for it until now. Only this call uses the graph,
        // whose layout `probe` has checked.
        let status = unsafe {
            let start = graph.cast::<GraphStart>();
            let own = ((*start).nodes, (*start).n_nodes);
            ((*start).nodes, (*start).n_nodes) =
                (self.nodes.as_mut_ptr(), self.nodes.len() as c_int);
            let status = compute(backend, graph);
            ((*start).nodes, (*start).n_nodes) = own;
            status
        };
        for Product { node, destinations, .. } in self.products[..self.used].iter().map(Box::as_ref)
        {
            for (row, &destination) in destinations.iter().enumerate().filter(|_| status == SUCCESS)
            {
                // SAFETY: the node has just written this row, and its destination is a row of the same size.
                unsafe { copy_nonoverlapping(node.row(0, row), destination, node.strides[1]) };
            }
        }
        self.clear();
        if status == SUCCESS { Ok(()) } else { Err(Status(status)) }
    }

    /// Drops what is queued.
    fn clear(&mut self) {
        self.nodes.clear();
        for product in &mut self.products[..self.used] {
            product.ids.clear();
            product.destinations.clear();
            product.gathered = Vec::new();
        }
        (self.used, self.gathered) = (0, 0);
    }
}
