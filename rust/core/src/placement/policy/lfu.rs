//! The `lfu` policy.

use super::heap::Heaps;
use super::recency::Recency;
use super::{Key, Learned, PlacementError, Policy, Seen, Table};
use crate::placement::filled;

pub(super) struct Lfu {
    /// By key: the calls that routed it.
    uses: Vec<u64>,
    recency: Recency,
    /// Ordered by uses, then recency. Neither changes while an expert is a candidate.
    candidates: Heaps<(u64, u64)>,
}

impl Lfu {
    pub fn new(table: &Table) -> Result<Self, PlacementError> {
        Ok(Self {
            uses: filled(0, table.key_count())?,
            recency: Recency::new(table.key_count())?,
            candidates: Heaps::new(table)?,
        })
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
        for &key in seen.keys {
            self.uses[key as usize] += 1;
        }
    }

    fn worth(&self, _: &Table, key: Key) -> Option<u64> {
        Some(self.uses[key as usize])
    }

    fn take_victim(&mut self, _: &Table, region: usize) -> Option<Key> {
        self.candidates.pop(region)
    }

    fn offer(&mut self, table: &Table, layer: usize, keys: &[Key]) {
        for &key in keys {
            let priority = (self.uses[key as usize], self.recency.stamp(key));
            self.candidates.insert(table.region_of(layer), key, priority);
        }
    }

    fn export(&self) -> Learned {
        Learned { uses: self.uses.clone(), ..Learned::default() }
    }

    fn export_history(&self, learned: &mut Learned) {
        learned.recency = self.recency.routed();
    }

    fn import(&mut self, _: &Table, learned: &Learned) -> Result<(), PlacementError> {
        self.recency.touch(&learned.recency);
        self.uses[..learned.uses.len()].copy_from_slice(&learned.uses);
        Ok(())
    }
}
