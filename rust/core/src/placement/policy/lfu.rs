//! The `lfu` policy.

use super::heap::Heaps;
use super::recency::Recency;
use super::{Key, Learned, PlacementError, Policy, Seen, Table};

pub(super) struct Lfu {
    recency: Recency,
    /// Ordered by uses, then recency. Neither changes while an expert is a candidate.
    candidates: Heaps<(u64, u64)>,
}

impl Lfu {
    pub fn new(table: &Table) -> Result<Self, PlacementError> {
        Ok(Self { recency: Recency::new(table.key_count())?, candidates: Heaps::new(table)? })
    }
}

impl Policy for Lfu {
    fn withdraw(&mut self, table: &Table, layer: usize, keys: &[Key]) {
        for &key in keys {
            self.candidates.remove(table.region_of(layer), key);
        }
    }

    fn observe(&mut self, _: &Table, seen: &Seen<'_>) {
        self.recency.touch(seen.keys);
    }

    fn worth(&self, _: &Table, key: Key) -> Option<u64> {
        Some(self.recency.uses(key))
    }

    fn take_victim(&mut self, _: &Table, region: usize) -> Option<Key> {
        self.candidates.pop(region)
    }

    fn offer(&mut self, table: &Table, layer: usize, keys: &[Key]) {
        for &key in keys {
            let priority = (self.recency.uses(key), self.recency.stamp(key));
            self.candidates.insert(table.region_of(layer), key, priority);
        }
    }

    fn export(&self) -> Learned {
        self.recency.export()
    }

    fn export_history(&self, learned: &mut Learned) {
        learned.recency = self.recency.routed();
    }

    fn import(&mut self, _: &Table, learned: &Learned) -> Result<(), PlacementError> {
        self.recency.import(learned);
        Ok(())
    }
}
