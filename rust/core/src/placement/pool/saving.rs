//! A pool to a [`Snapshot`], and back.

use super::Pool;
use crate::placement::snapshot::{MAX_COUNT, SlotInUse, require};
use crate::placement::table::{Key, Table};
use crate::placement::{Mask, PlacementError, PoolSettings, Snapshot, filled, policy};

impl Pool {
    /// The pool's settings, residents, counters and what its policy has learned. Only with `history`
    /// does it hold anything that shows what single tokens routed.
    pub fn snapshot(&self, history: bool) -> Snapshot {
        let mut in_use = Vec::new();
        for (region, slots) in self.table.regions.iter().map(|region| &region.slots).enumerate() {
            for (slot, state) in slots.iter().enumerate() {
                // The slots that are in flight are those that the latest calls routed.
                let busy_for =
                    if history { state.busy_until.saturating_sub(self.now) as u16 } else { 0 };
                if state.holder.is_some() || busy_for > 0 {
                    let (expert, prefetched) = (state.holder, history && state.prefetched);
                    in_use.push(SlotInUse { region, slot, expert, prefetched, busy_for });
                }
            }
        }
        let settings = &self.settings;
        Snapshot {
            num_layers: settings.num_layers,
            num_experts: settings.num_experts,
            slots: settings.slots.clone(),
            policy: settings.policy,
            on_miss: settings.on_miss,
            max_loads: settings.max_loads,
            refresh_interval: settings.refresh_interval,
            in_flight: settings.in_flight,
            pinned: (0..self.table.key_count() as Key)
                .filter(|&key| self.table.is_pinned(key))
                .collect(),
            in_use,
            decode_calls: self.decode_calls.clone(),
            stats: self.stats.clone(),
            learned: self.learned(history),
        }
    }

    /// A pool that carries on from `snapshot`. If that has history, its choices are the
    /// original's, except under `predictive`, whose choices are as good but not the same.
    pub fn from_snapshot(snapshot: Snapshot) -> Result<Self, PlacementError> {
        let mut settings = PoolSettings {
            policy: snapshot.policy,
            on_miss: snapshot.on_miss,
            max_loads: snapshot.max_loads,
            refresh_interval: snapshot.refresh_interval,
            in_flight: snapshot.in_flight,
            ..PoolSettings::new(snapshot.num_layers, snapshot.num_experts, snapshot.slots)
        };
        settings.check()?;
        settings.pinned = mask_of(&snapshot.pinned, &settings)?;
        let mut table = Table::empty(&settings)?;
        for state in &snapshot.in_use {
            require(usize::from(state.busy_for) <= settings.in_flight, "in_use")?;
            restore_slot(&mut table, state)?;
        }

        let layers = table.layers;
        let counts = snapshot
            .stats
            .iter()
            .flat_map(|layer| layer.decode.named().chain(layer.prefill.named()));
        let mut counts =
            counts.map(|(_, count)| count).chain(snapshot.decode_calls.iter().copied());
        let in_range = counts.try_fold(0, u64::checked_add).is_some_and(|sum| sum <= MAX_COUNT);
        require(in_range && snapshot.stats.len() == layers, "stats")?;
        require(snapshot.decode_calls.len() == layers, "decode_calls")?;
        snapshot.learned.check(&table)?;
        let mut policy = policy::build(settings.policy, &table)?;
        policy.import(&table, &snapshot.learned)?;

        let pool = Self::assemble(settings, table, policy, &snapshot.learned.recency)?;
        Ok(Self { decode_calls: snapshot.decode_calls, stats: snapshot.stats, ..pool })
    }
}

fn mask_of(keys: &[Key], settings: &PoolSettings) -> Result<Option<Mask>, PlacementError> {
    if keys.is_empty() {
        return Ok(None);
    }
    let mut values = filled(false, settings.num_layers * settings.num_experts)?;
    for &key in keys {
        *values.get_mut(key as usize).ok_or(PlacementError::Inconsistent("pinned"))? = true;
    }
    Ok(Some(Mask { shape: vec![settings.num_layers, settings.num_experts], values }))
}

fn restore_slot(table: &mut Table, state: &SlotInUse) -> Result<(), PlacementError> {
    let &SlotInUse { region, slot, expert, prefetched, busy_for } = state;
    let found = table.regions.get(region).and_then(|region| region.slots.get(slot));
    require(found.is_some_and(|slot| slot.holder.is_none()), "in_use")?;
    if let Some(key) = expert {
        require(table.region_keys(region).contains(&key) && !table.is_resident(key), "in_use")?;
        table.fill(region, slot, key, 0);
    }
    let slot = &mut table.regions[region].slots[slot];
    (slot.prefetched, slot.busy_until) = (prefetched, busy_for.into());
    Ok(())
}
