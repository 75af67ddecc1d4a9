//! All layers of a finished step at once.

use super::Pool;
use super::place::LayerCall;
use crate::config::MoEExecMode;
use crate::placement::memory::reserved;
use crate::placement::{Call, Placement, PlacementError, scan};

impl Pool {
    /// Takes a finished step's routing, `[tokens, layers, top_k]`, and decides what to load for the
    /// next. Writes each id's slot after those loads, or -1, to `slots`.
    ///
    /// The step is one call: every layer's routed experts are protected before any is loaded, so
    /// no expert leaves and returns, and the loads are net.
    pub fn place_step(
        &mut self,
        call: &Call<'_>,
        mode: Option<MoEExecMode>,
        slots: &mut [i32],
    ) -> Result<&Placement, PlacementError> {
        let layers = self.table.layers;
        let (tokens, top_k) = call.routing.step_shape(layers)?;
        call.check_tokens(tokens)?;
        call.routing.copy_checked("routing", self.table.experts, self.isa, slots)?;
        if self.layer_ids.capacity() < tokens * top_k {
            self.layer_ids = reserved(tokens * top_k)?;
        }
        let row_len = top_k.max(1);

        let prefill = call.prefill.is_all();
        self.begin_call();
        self.placement.mode = MoEExecMode::Reuse;
        self.demand.clear();
        self.wanted.clear();
        let mut ids = std::mem::take(&mut self.layer_ids);
        for layer in 0..layers {
            ids.clear();
            ids.extend(slots.chunks(row_len).skip(layer).step_by(layers).flatten());
            let start = self.demand.keys.len();
            self.demand.add(&self.table, layer, &ids, self.isa);
            let refresh = self.schedule(layer, prefill, mode) == MoEExecMode::Refresh;
            if refresh {
                self.placement.mode = MoEExecMode::Refresh;
            }
            let read = LayerCall {
                layer,
                ids: &ids,
                top_k,
                span: start..self.demand.keys.len(),
                hidden: &[],
            };
            self.show(&read, call, refresh);
        }
        self.layer_ids = ids;

        if !self.wanted.is_empty() {
            self.prioritise(true);
            self.load_wanted(self.call_terms(prefill));
        }
        for &[layer, ..] in &self.placement.loads {
            self.layer_loads[layer as usize] += 1;
        }
        let mut start = 0;
        for layer in 0..layers {
            let next_layer = self.table.layer_keys(layer).end;
            let end = self.demand.keys.partition_point(|&key| key < next_layer);
            let loads = std::mem::take(&mut self.layer_loads[layer]);
            self.settle(layer, start..end, loads, prefill, |policy, table, keys| {
                policy.offer(table, layer, keys);
            });
            start = end;
        }
        self.restore_spared();
        for (row, layer) in slots.chunks_mut(row_len).zip((0..layers).cycle()) {
            scan::look_up(self.isa, self.table.layer_slots(layer), row);
        }
        Ok(&self.placement)
    }
}
