//! Changing the number of slots.

use super::Pool;
use crate::placement::{PlacementError, Row, Slots};

impl Pool {
    /// Drops slots from the top, or adds some, and returns the experts that lost theirs. The policy
    /// keeps what it learned. No expert moves, so a slot that holds a pinned one cannot be dropped.
    pub fn resize(&mut self, slots: Slots) -> Result<Vec<Row>, PlacementError> {
        if slots.is_shared() != self.table.is_shared() {
            let name = if self.table.is_shared() { "slots" } else { "slots_per_layer" };
            return Err(PlacementError::ResizeKind(name));
        }
        let capacities = slots.capacities(self.table.layers)?;
        self.table.prepare_resize(&capacities)?;

        let mut evicted = Vec::new();
        for (region, &capacity) in capacities.iter().enumerate() {
            for slot in capacity..self.table.regions[region].slots.len() {
                if let Some(key) = self.vacate(region, slot) {
                    evicted.push(self.table.row(key, slot));
                    self.stats[self.table.layer_of(key)].decode.evictions += 1;
                }
            }
            self.table.resize(region, capacity);
        }
        self.settings.slots = slots;
        Ok(evicted)
    }
}
