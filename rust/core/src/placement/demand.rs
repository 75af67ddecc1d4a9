//! The distinct experts that a call routes to.

use super::memory::{filled, reserved};
use super::table::{Key, Table};
use super::{Isa, PlacementError, scan};

/// From this many ids on, few of them are the first to name their expert, which vector scans use.
const LONG_PROMPT: usize = 1024;

/// Scratch space for one call, or for all layers of a step.
#[derive(Debug)]
pub(super) struct Demand {
    /// Layer by layer, in order of first appearance.
    pub keys: Vec<Key>,
    /// By key: above zero just for `keys`. It is the number of ids only if `exact`.
    pub counts: Vec<u32>,
    exact: bool,
}

impl Demand {
    pub fn new(table: &Table, exact: bool) -> Result<Self, PlacementError> {
        Ok(Self { keys: reserved(table.experts)?, counts: filled(0, table.key_count())?, exact })
    }

    #[inline(always)]
    pub fn clear(&mut self) {
        let counts = self.counts.as_mut_slice();
        for &key in &self.keys {
            counts[key as usize] = 0;
        }
        self.keys.clear();
    }

    /// Adds the checked `ids` of a layer that has not been added yet.
    #[inline(always)]
    pub fn add(&mut self, table: &Table, layer: usize, ids: &[i32], isa: Isa) {
        let base = table.layer_keys(layer).start;
        let counts = &mut self.counts[base as usize..][..table.experts];
        if self.exact && ids.len() >= LONG_PROMPT && table.experts <= scan::MAX_BINNED {
            scan::tally_many(isa, ids, counts, base, &mut self.keys);
        } else if self.exact || ids.len() < LONG_PROMPT {
            scan::tally(ids, counts, base, &mut self.keys);
        } else {
            scan::distinct(isa, ids, counts, base, &mut self.keys);
        }
    }
}
