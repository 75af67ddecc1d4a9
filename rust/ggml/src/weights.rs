//! A model's files as llama.cpp has mapped them, and which of their tensors the cache serves.

use std::collections::{BTreeMap, HashMap};
use std::ffi::c_void;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use moeplace_core::checkpoint::{Checkpoint, CheckpointError, Tensor};

use crate::imports::page_size;

/// One of a model's files.
pub struct Mapping {
    /// For messages. The file may have lost this name.
    pub path: PathBuf,
    pub addresses: Range<usize>,
}

/// A tensor with one part of all of a layer's experts.
#[derive(Clone, Copy)]
pub struct Stack {
    pub layer: usize,
    /// The part's index, as the cache numbers it.
    pub part: usize,
    /// The size of this part for one expert.
    pub bytes: usize,
}

pub struct Weights {
    pub checkpoint: Arc<Checkpoint>,
    pub mappings: Vec<Mapping>,
    /// The cached tensors, by their address.
    pub stacks: BTreeMap<usize, Stack>,
    /// By layer: the checkpoint's parts that are served.
    pub parts: Vec<Vec<usize>>,
    /// The last layer that has any.
    pub last_layer: usize,
    /// The other weights: those in host memory, and those that llama.cpp put on a GPU.
    pub host_bytes: u64,
    pub gpu_bytes: u64,
    /// The share of `host_bytes` that is experts which the cache cannot serve.
    pub uncached_bytes: u64,
    /// The names of the lookup tables.
    tables: Vec<String>,
}

impl Weights {
    /// `in_host` has the name of each weight that stays in host memory, and whether the plug-in has
    /// claimed it. Returns `None` if no routed expert was claimed.
    pub fn new(
        checkpoint: Checkpoint,
        mappings: Vec<Mapping>,
        in_host: &HashMap<String, bool>,
    ) -> Option<Self> {
        let profile = checkpoint.profile();
        let (mut parts, mut stacks) = (vec![Vec::new(); profile.moe_layers.len()], BTreeMap::new());
        let [mut host_bytes, mut gpu_bytes, mut uncached_bytes] = [0; 3];
        let tables: Vec<_> = checkpoint.lookup_tables().map(|table| table.name.clone()).collect();
        for tensor in checkpoint.tensors().iter().filter(|tensor| !tables.contains(&tensor.name)) {
            match (in_host.get(&tensor.name), checkpoint.stacked_part(&tensor.name)) {
                (Some(true), Some((layer, part))) => {
                    let bytes = tensor.bytes as usize / profile.num_experts;
                    let stack = Stack { layer, part: parts[layer].len(), bytes };
                    stacks.insert(addresses(&mappings, tensor).start, stack);
                    parts[layer].push(part);
                }
                (Some(&is_claimed), _) => {
                    host_bytes += tensor.bytes;
                    uncached_bytes += if is_claimed { tensor.bytes } else { 0 };
                }
                (None, _) => gpu_bytes += tensor.bytes,
            }
        }
        if uncached_bytes == 0 {
            // Multi-token prediction layers are offered to no device unless they are used.
            gpu_bytes = gpu_bytes.saturating_sub(profile.mtp_bytes);
        }
        let last_layer = parts.iter().rposition(|parts| !parts.is_empty())?;
        let checkpoint = Arc::new(checkpoint);
        Some(Self {
            checkpoint,
            mappings,
            stacks,
            parts,
            last_layer,
            host_bytes,
            gpu_bytes,
            uncached_bytes,
            tables,
        })
    }

    /// The cache's number for the model's layer `block`, if it serves that.
    pub fn served_layer(&self, block: usize) -> Option<usize> {
        let layer = self.checkpoint.profile().moe_layers.binary_search(&block).ok()?;
        (!self.parts[layer].is_empty()).then_some(layer)
    }

    /// The next layer that is served, unless that is the model's last, which a prompt's tokens skip.
    pub fn layer_after(&self, layer: usize) -> Option<usize> {
        let next = (layer + 1..=self.last_layer).find(|&next| !self.parts[next].is_empty())?;
        let profile = self.checkpoint.profile();
        (profile.moe_layers[next] + 1 < profile.num_layers).then_some(next)
    }

    pub fn has_stack_in(&self, addresses: &Range<usize>) -> bool {
        self.stacks.range(addresses.clone()).next().is_some()
    }

    /// The tensors that llama.cpp reads itself.
    fn others(&self) -> impl Iterator<Item = &Tensor> {
        let start = |tensor| addresses(&self.mappings, tensor).start;
        self.checkpoint.tensors().iter().filter(move |&own| !self.stacks.contains_key(&start(own)))
    }

    fn is_table(&self, tensor: &Tensor) -> bool {
        self.tables.contains(&tensor.name)
    }

    /// The addresses of the weights to read at the start, in order. The experts that are served stay
    /// on disk until they are needed, and so do lookup tables.
    pub fn ranges_to_read(&self) -> Vec<Range<usize>> {
        let wanted = self.others().filter(|tensor| !self.is_table(tensor));
        let mut ranges: Vec<_> = wanted.map(|tensor| addresses(&self.mappings, tensor)).collect();
        ranges.sort_unstable_by_key(|range| range.start);
        ranges
    }

    /// Has the checkpoint notice a change to the weights that llama.cpp reads itself.
    pub fn watch(&self) -> Result<(), CheckpointError> {
        // The experts on a GPU may be more than the page cache holds, and are never read again.
        let is_large = |tensor: &&Tensor| {
            let is_expert = self.checkpoint.stacked_part(&tensor.name).is_some();
            self.is_table(tensor) || is_expert && tensor.shape.len() > 2
        };
        let (large, small): (Vec<_>, Vec<_>) = self.others().partition(is_large);
        self.checkpoint.watch(small).and_then(|()| self.checkpoint.watch_samples(large))
    }

    /// The whole pages of each cached tensor.
    fn stack_pages(&self) -> impl Iterator<Item = Range<usize>> {
        let (page, experts) = (page_size(), self.checkpoint.profile().num_experts);
        let pages = move |(start, stack): (&usize, &Stack)| {
            start.div_ceil(page)..(start + stack.bytes * experts) / page
        };
        self.stacks.iter().map(pages).filter(|pages| !pages.is_empty())
    }

    /// Makes each cached tensor a mapping of its own, so that a fault on another weight never maps
    /// its pages as well. Leaving them out of core dumps does that, and nothing else.
    pub fn set_stacks_apart(&self) {
        for pages in self.stack_pages() {
            let (start, len) = (pages.start * page_size(), pages.len() * page_size());
            // SAFETY: this advice changes no memory.
            unsafe { libc::madvise(start as *mut c_void, len, libc::MADV_DONTDUMP) };
        }
    }

    /// Whether something has read cached experts through the mapping. It looks at one page of each
    /// tensor, and at another in each `round`.
    pub fn are_read_in_place(&self, round: usize) -> bool {
        const PRESENT: u64 = 1 << 63;
        let Ok(page_table) = File::open("/proc/self/pagemap") else { return false };
        self.stack_pages().any(|pages| {
            let (page, mut entry) = (pages.start + round * 7919 % pages.len(), [0; 8]);
            page_table.read_exact_at(&mut entry, 8 * page as u64).is_ok()
                && u64::from_ne_bytes(entry) & PRESENT != 0
        })
    }
}

fn addresses(mappings: &[Mapping], tensor: &Tensor) -> Range<usize> {
    let (shard, offset) = tensor.position();
    let start = mappings[shard].addresses.start + offset as usize;
    start..start + tensor.bytes as usize
}
