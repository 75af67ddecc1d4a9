//! A baseline: Belady's algorithm, which knows the future and evicts the expert whose next use is
//! farthest away.

use std::cmp::Reverse;

use super::Trace;
use crate::placement::policy::heap::Heaps;
use crate::placement::policy::{Policy, Seen};
use crate::placement::table::{Key, Table};
use crate::placement::{PlacementError, filled};

const NEVER: u32 = u32::MAX;

/// The policy for one trace. It must be given exactly that trace's calls, in order.
pub(super) struct Optimal {
    /// For each id of each call, in order: the next call that routes the same expert.
    next_calls: Vec<u32>,
    /// How many of those ids have been seen.
    seen: usize,
    /// By key: the next call that routes it.
    next_use: Vec<u32>,
    candidates: Heaps<Reverse<u32>>,
}

impl Optimal {
    pub fn new(table: &Table, trace: &Trace<'_>) -> Result<Self, PlacementError> {
        let mut next_calls = filled(NEVER, trace.tokens() * trace.layers * trace.top_k)?;
        let mut next_use = filled(NEVER, table.key_count())?;
        let (mut end, mut call) = (next_calls.len(), NEVER);
        for step in trace.steps_backwards() {
            for layer in (0..trace.layers).rev() {
                let keys = table.layer_keys(layer);
                let next_use = &mut next_use[keys.start as usize..keys.end as usize];
                let ids = || step.clone().flat_map(|token| trace.row(token, layer));
                end -= step.len() * trace.top_k;
                call -= 1;
                for (next, &id) in next_calls[end..].iter_mut().zip(ids()) {
                    *next = next_use.get(id as usize).copied().unwrap_or(NEVER);
                }
                for &id in ids() {
                    if let Some(next) = next_use.get_mut(id as usize) {
                        *next = call;
                    }
                }
            }
        }
        Ok(Self { next_calls, seen: 0, next_use, candidates: Heaps::new(table)? })
    }
}

impl Policy for Optimal {
    fn withdraw(&mut self, table: &Table, layer: usize, keys: &[Key]) {
        for &key in keys {
            self.candidates.remove(table.region_of(layer), key);
        }
    }

    fn observe(&mut self, table: &Table, seen: &Seen<'_>) {
        let base = table.layer_keys(seen.layer).start as usize;
        for (&id, &next) in seen.ids.iter().zip(&self.next_calls[self.seen..]) {
            if id >= 0 {
                self.next_use[base + id as usize] = next;
            }
        }
        self.seen += seen.ids.len();
    }

    fn worth(&self, _: &Table, key: Key) -> Option<u64> {
        Some(u64::from(!self.next_use[key as usize]))
    }

    fn admits(&self, _: &Table, miss: Key, victim: Key) -> bool {
        self.next_use[miss as usize] < self.next_use[victim as usize]
    }

    fn take_victim(&mut self, _: &Table, region: usize) -> Option<Key> {
        self.candidates.pop(region)
    }

    fn offer(&mut self, table: &Table, layer: usize, keys: &[Key]) {
        for &key in keys {
            self.candidates.insert(
                table.region_of(layer),
                key,
                Reverse(self.next_use[key as usize]),
            );
        }
    }
}
