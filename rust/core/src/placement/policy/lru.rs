//! The `lru` policy.

use std::iter::successors;

use super::lists::Lists;
use super::recency::Recency;
use super::{Key, PlacementError, Policy, Seen, Table};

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

    /// The oldest candidate that is newer than `stamp`. An expert that enters without being the
    /// newest was prefetched or passed over as a victim, so it belongs near the front.
    #[cold]
    fn first_newer(&self, region: usize, stamp: u64) -> Option<Key> {
        successors(self.candidates.front(region), |&key| self.candidates.after(key))
            .find(|&key| self.recency.stamp(key) > stamp)
    }
}

impl Policy for Lru {
    fn withdraw(&mut self, _: &Table, _: usize, keys: &[Key]) {
        for &key in keys {
            self.candidates.remove(key);
        }
    }

    fn observe(&mut self, _: &Table, seen: &Seen<'_>) {
        self.recency.touch(seen.keys);
    }

    fn take_victim(&mut self, _: &Table, region: usize) -> Option<Key> {
        self.candidates.front(region).inspect(|&key| self.candidates.remove(key))
    }

    fn offer(&mut self, table: &Table, layer: usize, keys: &[Key]) {
        let region = table.region_of(layer);
        let mut newest = self.candidates.back(region).map_or(0, |key| self.recency.stamp(key));
        for &key in keys {
            if table.is_evictable(key) && !self.candidates.contains(key) {
                let stamp = self.recency.stamp(key);
                let before = if stamp < newest { self.first_newer(region, stamp) } else { None };
                self.candidates.insert(region, key, before);
                newest = newest.max(stamp);
            }
        }
    }
}
