//! The distinct experts that a call routes to.

use super::memory::{filled, reserved};
use super::routing::VECTOR_THRESHOLD;
use super::table::{Key, Table};
use super::{Isa, PlacementError, scan};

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
        Ok(Self {
            keys: reserved(table.experts + 1)?,
            counts: filled(0, table.key_count())?,
            exact,
        })
    }

    #[inline]
    pub fn clear(&mut self) {
        for key in self.keys.drain(..) {
            self.counts[key as usize] = 0;
        }
    }

    /// Adds the checked `ids` of a layer that has not been added yet.
    #[inline]
    pub fn add(&mut self, table: &Table, layer: usize, ids: &[i32], isa: Isa) {
        let base = table.layer_keys(layer).start;
        let counts = &mut self.counts[base as usize..][..table.experts];
        let start = self.keys.len();
        // One spare place lets `tally` write each id before it knows whether the id is new.
        self.keys.resize(start + ids.len().min(table.experts) + 1, 0);
        let keys = &mut self.keys[start..];
        let found = if self.exact || ids.len() < VECTOR_THRESHOLD {
            scan::tally(ids, counts, base, keys)
        } else {
            scan::distinct(isa, ids, counts, base, keys)
        };
        self.keys.truncate(start + found);
    }
}
