//! The experts that an engine caches on a GPU, above the pool.
//!
//! Two caches that see the same routing hold the same experts. So when the pool needs a slot, it
//! first gives up its copy of an expert that has *settled* on the GPU, and the two memories add up.

use std::collections::{HashMap, VecDeque};

use super::Pool;
use crate::placement::table::Key;

/// An expert has settled once it has been on the GPU for this many tokens. A newcomer is often
/// evicted there before its next use, and would then have to come from the disk.
const SETTLING_TOKENS: u64 = 8;

/// A slot of the engine's cache: any number for its buffer, and its position in that.
pub type GpuSlot = (usize, usize);

#[derive(Default)]
pub(crate) struct GpuCopies {
    holders: HashMap<GpuSlot, Key>,
    /// For each expert on the GPU: its slot, and its layer's decode calls when it arrived.
    arrivals: HashMap<Key, (GpuSlot, u64)>,
    /// By region, oldest first: the arrivals that the pool may still have a copy of. An entry is
    /// stale unless its time is the one in `arrivals`.
    duplicates: Vec<VecDeque<(Key, u64)>>,
}

impl GpuCopies {
    #[inline]
    pub fn holds(&self, key: Key) -> bool {
        !self.arrivals.is_empty() && self.arrivals.contains_key(&key)
    }
}

impl Pool {
    /// Notes that an `expert` has replaced whatever was in a `slot` on the GPU.
    pub(crate) fn copied(&self, gpu: &mut GpuCopies, layer: usize, expert: usize, slot: GpuSlot) {
        let key = self.table.layer_keys(layer).start + expert as Key;
        let (now, GpuCopies { holders, arrivals, duplicates }) = (self.decode_calls[layer], gpu);
        if let Some(evicted) = holders.insert(slot, key)
            && arrivals.get(&evicted).is_some_and(|&(own, _)| own == slot)
        {
            arrivals.remove(&evicted);
        }
        arrivals.insert(key, (slot, now));
        duplicates.resize_with(self.table.region_count(), VecDeque::new);
        let duplicates = &mut duplicates[self.table.region_of(layer)];
        duplicates.push_back((key, now));
        // A pool with room for everything never takes any.
        if duplicates.len() > 2 * self.table.key_count() {
            duplicates.retain(|(key, time)| arrivals.get(key).is_some_and(|(_, own)| own == time));
        }
    }

    /// Drops copies of settled experts until `count` of the slots that a `layer` uses are free.
    pub(crate) fn drop_settled(&mut self, gpu: &mut GpuCopies, layer: usize, count: usize) {
        let region = self.table.region_of(layer);
        let Some(duplicates) = gpu.duplicates.get_mut(region) else { return };
        while self.table.regions[region].free() < count
            && let Some(&(key, time)) = duplicates.front()
        {
            let is_current = gpu.arrivals.get(&key).is_some_and(|&(_, own)| own == time);
            if is_current && self.decode_calls[self.table.layer_of(key)] < time + SETTLING_TOKENS {
                return;
            }
            duplicates.pop_front();
            if let Some(slot) = self.table.slot(key).filter(|_| is_current) {
                self.vacate(region, slot);
            }
        }
    }
}
