//! Loading experts that are likely to be routed soon.

use super::Pool;
use super::loading::Terms;
use crate::config::MoEExecMode;
use crate::placement::policy::push_misses;
use crate::placement::{Placement, PlacementError, Routing, scan};

impl Pool {
    /// Loads the `likely` experts of `layer`, best guess first, and writes each one's slot, or -1,
    /// to `slots`. This ignores the schedule, and is neither a use nor a call in flight.
    pub fn prefetch(
        &mut self,
        layer: usize,
        likely: &Routing<'_>,
        slots: &mut [i32],
    ) -> Result<&Placement, PlacementError> {
        self.check_layer(layer)?;
        likely.layer_shape("likely")?;
        likely.copy_checked("likely", self.table.experts, self.isa, slots)?;
        self.demand.clear();
        self.demand.add(&self.table, layer, slots, self.isa);

        self.begin_placement();
        self.placement.mode = MoEExecMode::Refresh;
        self.wanted.clear();
        push_misses(&self.table, &self.demand.keys, &mut self.wanted);
        self.load_wanted(Terms { spare_demand: true, ..Terms::forced(self.budget(), false) });
        let loaded = &self.wanted[..self.placement.loads.len()];
        for &key in
            self.spared.iter().rev().chain(loaded).filter(|&&key| !self.table.is_pinned(key))
        {
            self.policy.restore(&self.table, key);
        }
        self.spared.clear();
        for &key in self.demand.keys.iter().filter(|&&key| self.table.is_evictable(key)) {
            self.policy.prefetched(&self.table, key);
        }

        let (base, region) = (self.table.layer_keys(layer).start, self.table.region_of(layer));
        let Placement { loads, unplaced, hits, .. } = &mut self.placement;
        for &[_, _, slot] in loads.iter() {
            self.table.regions[region].slots[slot as usize].prefetched = true;
        }
        unplaced.extend(self.wanted[loads.len()..].iter().map(|key| (key - base) as i32));
        *hits = self.demand.keys.len() - self.wanted.len();
        self.stats[layer].decode.prefetch_loads += loads.len() as u64;
        scan::look_up(self.isa, self.table.layer_slots(layer), slots);
        Ok(&self.placement)
    }
}
