//! One layer's call, in the stages that steps and waves share: read, show, load, settle.

use std::ops::Range;

use super::Pool;
use super::loading::Terms;
use crate::config::MoEExecMode;
use crate::placement::policy::Seen;
use crate::placement::{Call, Placement, PlacementError, scan};

/// One layer's checked ids, and where their distinct experts are in the demand.
pub(super) struct LayerCall<'a> {
    pub layer: usize,
    pub ids: &'a [i32],
    pub top_k: usize,
    pub span: Range<usize>,
}

impl Pool {
    /// Decides what to load for one layer's routing, and writes each id's slot, or -1, to `slots`.
    /// Without a `mode`, the schedule decides.
    pub fn place(
        &mut self,
        layer: usize,
        call: &Call<'_>,
        mode: Option<MoEExecMode>,
        slots: &mut [i32],
    ) -> Result<&Placement, PlacementError> {
        let read = self.read(layer, call, slots)?;
        let prefill = call.prefill.is_all();
        self.begin_call();
        self.wanted.clear();
        let mode = self.schedule(layer, prefill, mode);
        self.placement.mode = mode;
        self.show(&read, call, mode == MoEExecMode::Refresh);
        if !self.wanted.is_empty() {
            let terms = self.call_terms(prefill);
            let region = self.table.region_of(layer);
            let crowded = read.span.len() > self.table.unpinned_slots(region);
            self.prioritise(terms.optional || crowded || self.wanted.len() > terms.budget);
            self.load_wanted(Terms { one_region: true, ..terms });
        }
        self.settle(layer, read.span, prefill);
        self.offer_spared();
        scan::look_up(self.isa, self.table.layer_slots(layer), slots);
        Ok(&self.placement)
    }

    #[inline]
    pub(super) fn check_layer(&self, layer: usize) -> Result<(), PlacementError> {
        if layer < self.table.layers {
            return Ok(());
        }
        Err(PlacementError::Layer { layer: layer.to_string(), layers: self.table.layers })
    }

    /// Checks a call, copies its ids to `ids`, and makes them the demand. Only scratch changes.
    #[inline]
    pub(super) fn read<'a>(
        &mut self,
        layer: usize,
        call: &Call<'_>,
        ids: &'a mut [i32],
    ) -> Result<LayerCall<'a>, PlacementError> {
        self.check_layer(layer)?;
        let (tokens, top_k) = call.routing.layer_shape("routing")?;
        call.check_tokens(tokens)?;
        call.routing.copy_checked("routing", self.table.experts, self.isa, ids)?;
        self.demand.clear();
        self.demand.add(&self.table, layer, ids, self.isa);
        Ok(LayerCall { layer, ids, top_k, span: 0..self.demand.keys.len() })
    }

    /// Starts an empty answer under a new ticket.
    #[inline]
    pub(super) fn begin_placement(&mut self) {
        let placement = &mut self.placement;
        placement.loads.clear();
        placement.evicted.clear();
        placement.unplaced.clear();
        placement.hits = 0;
        placement.ticket.serial += 1;
    }

    /// Starts an answer that counts towards `in_flight`.
    #[inline]
    pub(super) fn begin_call(&mut self) {
        self.now += 1;
        self.begin_placement();
    }

    /// Counts a call to `layer`, and returns its mode.
    #[inline]
    pub(super) fn schedule(
        &mut self,
        layer: usize,
        prefill: bool,
        mode: Option<MoEExecMode>,
    ) -> MoEExecMode {
        let (earlier, interval) = (self.decode_calls[layer], self.settings.refresh_interval as u64);
        self.decode_calls[layer] += u64::from(!prefill);
        let due = prefill || interval == 1 || earlier.is_multiple_of(interval);
        let mode = mode.unwrap_or(if due { MoEExecMode::Refresh } else { MoEExecMode::Reuse });
        let counters = self.stats[layer].phase(prefill);
        counters.calls += 1;
        counters.refreshes += u64::from(mode == MoEExecMode::Refresh);
        mode
    }

    /// Protects a layer's routed experts and shows them to the policy, which may `nominate` misses.
    #[inline]
    pub(super) fn show(&mut self, read: &LayerCall<'_>, _call: &Call<'_>, nominate: bool) {
        let seen = Seen {
            layer: read.layer,
            keys: &self.demand.keys[read.span.clone()],
            counts: &self.demand.counts,
            ids: read.ids,
            top_k: read.top_k,
        };
        self.policy.withdraw(&self.table, seen.layer, seen.keys);
        if nominate {
            self.policy.nominate(&self.table, &seen, &mut self.wanted);
        }
        self.policy.observe(&self.table, &seen);
    }

    /// Once the loads are chosen: counts a `span` of the demand, marks its slots as in use, and
    /// offers it back to the policy.
    #[inline]
    pub(super) fn settle(&mut self, layer: usize, span: Range<usize>, prefill: bool) {
        let keys = &self.demand.keys[span];
        let (base, region) = (self.table.layer_keys(layer).start, self.table.region_of(layer));
        let busy_until = self.now + self.settings.in_flight as u64;
        let (mut placed, mut loads, mut prefetch_hits) = (0, 0, 0);
        for &key in keys {
            let Some(slot) = self.table.slot(key) else {
                self.placement.unplaced.push((key - base) as i32);
                continue;
            };
            let slot = &mut self.table.regions[region].slots[slot];
            slot.busy_until = busy_until;
            placed += 1;
            loads += u64::from(slot.loaded_by == self.placement.ticket.serial);
            prefetch_hits += u64::from(std::mem::take(&mut slot.prefetched));
        }
        self.placement.hits += (placed - loads) as usize;
        let counters = self.stats[layer].phase(prefill);
        counters.hits += placed - loads;
        counters.loads += loads;
        counters.unplaced += keys.len() as u64 - placed;
        counters.prefetch_hits += prefetch_hits;
        self.policy.offer(&self.table, layer, keys);
    }
}
