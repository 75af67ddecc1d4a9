//! Binary heaps of keys from which any key can be removed, which the standard heap cannot do.

use super::{Key, PlacementError, Table};
use crate::placement::memory::{filled, reserved};

const OUTSIDE: u32 = u32::MAX;

/// A min-heap per region.
pub(crate) struct Heaps<P> {
    heaps: Vec<Vec<(P, Key)>>,
    /// By key: its index in its region's heap, or [`OUTSIDE`].
    positions: Vec<u32>,
}

impl<P: Copy + Ord> Heaps<P> {
    pub fn new(table: &Table) -> Result<Self, PlacementError> {
        let mut heaps = reserved(table.region_count())?;
        for region in 0..table.region_count() {
            heaps.push(reserved(table.region_size(region))?);
        }
        Ok(Self { heaps, positions: filled(OUTSIDE, table.key_count())? })
    }

    /// Adds `key`, which is not there yet.
    pub fn insert(&mut self, region: usize, key: Key, priority: P) {
        self.heaps[region].push((priority, key));
        self.settle(region, self.heaps[region].len() - 1);
    }

    /// Removes `key`, if it is there.
    pub fn remove(&mut self, region: usize, key: Key) {
        let at = std::mem::replace(&mut self.positions[key as usize], OUTSIDE);
        if at != OUTSIDE {
            self.heaps[region].swap_remove(at as usize);
            if (at as usize) < self.heaps[region].len() {
                self.settle(region, at as usize);
            }
        }
    }

    /// Removes the key with the lowest priority; ties go to the lower key.
    pub fn pop(&mut self, region: usize) -> Option<Key> {
        let (_, key) = *self.heaps[region].first()?;
        self.remove(region, key);
        Some(key)
    }

    /// Moves the entry at index `at` up or down to where it belongs.
    fn settle(&mut self, region: usize, mut at: usize) {
        let heap = self.heaps[region].as_mut_slice();
        let entry = heap[at];
        loop {
            let (parent, left) = (at.saturating_sub(1) / 2, 2 * at + 1);
            let child = left + usize::from(left + 1 < heap.len() && heap[left + 1] < heap[left]);
            let other = if at > 0 && entry < heap[parent] {
                parent
            } else if child < heap.len() && heap[child] < entry {
                child
            } else {
                break;
            };
            heap[at] = heap[other];
            self.positions[heap[at].1 as usize] = at as u32;
            at = other;
        }
        heap[at] = entry;
        self.positions[entry.1 as usize] = at as u32;
    }
}
