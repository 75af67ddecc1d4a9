//! When each expert was last routed, and how often.

use super::{Key, Learned, PlacementError};
use crate::placement::memory::{collected, filled};

/// A total order on experts, resident or not. Those never routed are oldest, lowest key first.
pub(super) struct Recency {
    /// By key; all differ, and all are below `clock`.
    stamps: Vec<u64>,
    clock: u64,
    /// By key: the calls that routed it.
    uses: Vec<u64>,
}

impl Recency {
    pub fn new(keys: usize) -> Result<Self, PlacementError> {
        Ok(Self {
            stamps: collected((0..keys).map(|key| key as u64))?,
            clock: keys as u64,
            uses: filled(0, keys)?,
        })
    }

    #[inline]
    pub fn stamp(&self, key: Key) -> u64 {
        self.stamps[key as usize]
    }

    #[inline]
    pub fn uses(&self, key: Key) -> u64 {
        self.uses[key as usize]
    }

    /// Makes `keys` the most recent, the first of them oldest.
    #[inline]
    pub fn touch(&mut self, keys: &[Key]) {
        let (stamps, uses) = (self.stamps.as_mut_slice(), self.uses.as_mut_slice());
        for (stamp, &key) in (self.clock..).zip(keys) {
            stamps[key as usize] = stamp;
            uses[key as usize] += 1;
        }
        self.clock += keys.len() as u64;
    }

    /// The true order ends with the last token's routing, so the order of uses stands in for it.
    pub fn export(&self) -> Learned {
        let mut recency: Vec<_> =
            (0..self.uses.len() as Key).filter(|&key| self.uses(key) > 0).collect();
        recency.sort_by_key(|&key| self.uses(key));
        Learned { recency, uses: self.uses.clone(), ..Learned::default() }
    }

    pub fn import(&mut self, learned: &Learned) {
        self.touch(&learned.recency);
        self.uses[..learned.uses.len()].copy_from_slice(&learned.uses);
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
