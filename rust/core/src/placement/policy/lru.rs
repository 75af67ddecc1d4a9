//! The `lru` policy.

use std::iter::successors;

use super::lists::Lists;
use super::recency::Recency;
use super::{Key, Learned, PlacementError, Policy, Seen, Table};

pub(super) struct Lru {
    pub recency: Recency,
    /// A list per region, oldest first.
    candidates: Lists,
}

impl Lru {
    pub fn new(table: &Table) -> Result<Self, PlacementError> {
        Ok(Self {
            recency: Recency::new(table.key_count())?,
            candidates: Lists::new(table.key_count(), table.region_count())?,
        })
    }
}

impl Policy for Lru {
    #[inline]
    fn withdraw(&mut self, _: &Table, _: usize, keys: &[Key]) {
        self.candidates.remove(keys);
    }

    #[inline]
    fn observe(&mut self, _: &Table, seen: &Seen<'_>) {
        self.recency.touch(seen.keys);
    }

    fn take_victim(&mut self, _: &Table, region: usize) -> Option<Key> {
        self.candidates.front(region).inspect(|&key| self.candidates.remove(&[key]))
    }

    fn offer(&mut self, table: &Table, layer: usize, keys: &[Key]) {
        self.candidates.insert(table.region_of(layer), keys, None);
    }

    /// An expert that is not the newest was prefetched, or passed over as a victim. Either way it
    /// belongs near the front, so the search from there is short.
    fn restore(&mut self, table: &Table, key: Key) {
        let region = table.region_of(table.layer_of(key));
        let is_newer = |other: &Key| self.recency.stamp(*other) > self.recency.stamp(key);
        let before = self.candidates.back(region).filter(is_newer).and_then(|_| {
            successors(self.candidates.front(region), |&key| self.candidates.after(key))
                .find(is_newer)
        });
        self.candidates.insert(region, &[key], before);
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
