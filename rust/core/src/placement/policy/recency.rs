//! When each expert was last routed.

use super::{Key, PlacementError};
use crate::placement::memory::collected;

/// A total order on experts, resident or not. Those never routed are oldest, lowest key first.
pub(super) struct Recency {
    /// By key; all differ, and all are below `clock`.
    stamps: Vec<u64>,
    clock: u64,
}

impl Recency {
    pub fn new(keys: usize) -> Result<Self, PlacementError> {
        Ok(Self { stamps: collected((0..keys).map(|key| key as u64))?, clock: keys as u64 })
    }

    #[inline]
    pub fn stamp(&self, key: Key) -> u64 {
        self.stamps[key as usize]
    }

    /// Makes `keys` the most recent, the first of them oldest.
    #[inline]
    pub fn touch(&mut self, keys: &[Key]) {
        let stamps = self.stamps.as_mut_slice();
        for (stamp, &key) in (self.clock..).zip(keys) {
            stamps[key as usize] = stamp;
        }
        self.clock += keys.len() as u64;
    }

    /// The experts that were ever routed, oldest first. Touching them gives the same order again.
    pub fn routed(&self) -> Vec<Key> {
        let count = self.stamps.len();
        let mut keys: Vec<_> =
            (0..count as Key).filter(|&key| self.stamp(key) >= count as u64).collect();
        keys.sort_unstable_by_key(|&key| self.stamp(key));
        keys
    }
}
