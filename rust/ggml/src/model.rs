//! A served model: the mapping from llama.cpp's tensors to expert parts, and the model's cache.

use std::collections::HashMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use moeplace_core::cache::{CacheSettings, ExpertCache};
use moeplace_core::checkpoint::Checkpoint;
use moeplace_core::replay::Recording;
use moeplace_core::size::Size;
use moeplace_core::storage::{Output, OutputKind};

use crate::faults::say;
use crate::settings::Settings;
use crate::steps::Steps;

/// One of a model's files, as llama.cpp has mapped it.
pub struct Mapping {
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

/// The state of the current cache call. A layer's call spans one graph node per expert part.
pub struct Calls {
    pub steps: Steps,
    /// `None` if the next node must begin a call.
    pub layer: Option<usize>,
    pub ids: Vec<i32>,
    /// The parts served so far in this call, in the order of their nodes.
    pub parts: Vec<usize>,
}

pub struct Model {
    pub settings: Settings,
    pub checkpoint: Arc<Checkpoint>,
    pub mappings: Vec<Mapping>,
    /// The cached tensors, keyed by their address in llama.cpp's mapping.
    pub stacks: HashMap<usize, Stack>,
    /// Held while a graph is computed, so that contexts take turns.
    pub calls: Mutex<Calls>,
    /// Locked only briefly, so that the cache can be saved at any time.
    pub cache: Mutex<ExpertCache>,
    pub recording: Mutex<Recording>,
}

impl Model {
    /// `in_host` has the name of each weight that stays in host memory, and whether the plug-in has
    /// claimed it. Returns `None` if no routed expert was claimed.
    pub fn new(
        settings: &Settings,
        checkpoint: Checkpoint,
        mappings: Vec<Mapping>,
        in_host: &HashMap<String, bool>,
    ) -> Result<Option<Self>, String> {
        let (layers, experts) =
            (checkpoint.profile().moe_layers.len(), checkpoint.profile().num_experts);
        let (mut parts, mut stacks, mut other_bytes) =
            (vec![Vec::new(); layers], HashMap::new(), 0);
        for tensor in checkpoint.tensors() {
            let Some(&is_claimed) = in_host.get(&tensor.name) else { continue };
            let Some((layer, part)) =
                is_claimed.then(|| checkpoint.stacked_part(&tensor.name)).flatten()
            else {
                other_bytes += tensor.bytes;
                continue;
            };
            let (shard, offset) = tensor.position();
            let stack =
                Stack { layer, part: parts[layer].len(), bytes: tensor.bytes as usize / experts };
            stacks.insert(mappings[shard].addresses.start + offset as usize, stack);
            parts[layer].push(part);
        }
        let tables = checkpoint.lookup_tables().filter(|table| in_host.contains_key(&table.name));
        other_bytes -= tables.map(|table| table.bytes).sum::<u64>();
        let Some(last_layer) = parts.iter().rposition(|parts| !parts.is_empty()) else {
            return Ok(None);
        };

        let served = parts.iter().filter(|parts| !parts.is_empty()).count() * experts;
        let (checkpoint, Settings { memory, free_bytes, policy, looks_ahead, .. }) =
            (Arc::new(checkpoint), settings);
        let beside =
            other_bytes + if *looks_ahead { ExpertCache::look_ahead_bytes(&checkpoint) } else { 0 };
        let make = |room| CacheSettings {
            policy: *policy,
            parts: Some(parts),
            ..CacheSettings::new(room)
        };
        let mut cache =
            ExpertCache::beside(Arc::clone(&checkpoint), beside, *memory, *free_bytes, make)
                .map_err(|error| error.to_string())?;
        if let Some(path) = &settings.state {
            cache = cache.warmed_from(path).map_err(|error| error.to_string())?;
        }
        let stats = cache.stats();
        say(format_args!(
            "caching {} of {served} experts ({:.0}%) in {}, beside {} of other weights",
            stats.slots,
            100.0 * stats.slots as f64 / served as f64,
            Size(stats.memory_bytes),
            Size(beside),
        ));
        let trace = settings.record.as_ref().map(|path| Output::repeated(OutputKind::Trace, path));
        let folder = trace.and_then(Result::ok).map_or_else(std::env::temp_dir, |at| at.folder());
        let steps = Steps::new(layers, last_layer, settings.record.is_some());
        Ok(Some(Self {
            settings: settings.clone(),
            checkpoint,
            mappings,
            stacks,
            calls: Mutex::new(Calls { steps, layer: None, ids: Vec::new(), parts: Vec::new() }),
            cache: Mutex::new(cache),
            recording: Mutex::new(Recording::new(layers, experts, folder)),
        }))
    }

    /// The addresses of what stays on disk until it is needed, in order: the experts that are
    /// served, and lookup tables.
    pub fn unread_ranges(&self) -> Vec<Range<usize>> {
        let experts = self.checkpoint.profile().num_experts;
        let tables = self.checkpoint.lookup_tables().map(|table| {
            let (shard, offset) = table.position();
            let start = self.mappings[shard].addresses.start + offset as usize;
            start..start + table.bytes as usize
        });
        let mut ranges: Vec<_> = self
            .stacks
            .iter()
            .map(|(&start, stack)| start..start + stack.bytes * experts)
            .chain(tables)
            .collect();
        ranges.sort_unstable_by_key(|range| range.start);
        ranges
    }
}
