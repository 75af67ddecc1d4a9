//! Serving a call in several rounds, for engines that compute only from slots.

use super::Pool;
use super::loading::Terms;
use crate::config::MoEExecMode;
use crate::placement::memory::{collected, filled};
use crate::placement::policy::push_misses;
use crate::placement::table::{ABSENT, Key};
use crate::placement::{Call, Isa, Placement, PlacementError, PolicyKind, scan};

/// The rounds of one call. Each routed expert has a slot in exactly one.
#[derive(Debug)]
pub enum Waves<'a> {
    /// All fit at once, and their slots have been written.
    One(&'a Placement),
    /// They take turns.
    Several(Box<SeveralWaves>),
}

/// The rounds of a call whose experts do not fit at once.
#[derive(Debug)]
pub struct SeveralWaves {
    /// The rounds, in the order to run them.
    pub placements: Vec<Placement>,
    /// By round: its experts and their slots.
    members: Vec<Vec<(usize, i32)>>,
    ids: Vec<i32>,
    /// By expert; all [`ABSENT`] between uses.
    slot_of: Vec<i32>,
    isa: Isa,
}

impl SeveralWaves {
    /// Writes each routed id's slot in round `wave` to `slots`; -1 if it is in another round.
    ///
    /// # Panics
    /// If there is no such round, or `slots` is not as long as the routing.
    pub fn write_slots(&mut self, wave: usize, slots: &mut [i32]) {
        for &(expert, slot) in &self.members[wave] {
            self.slot_of[expert] = slot;
        }
        slots.copy_from_slice(&self.ids);
        scan::look_up(self.isa, &self.slot_of, slots);
        for &(expert, _) in &self.members[wave] {
            self.slot_of[expert] = ABSENT;
        }
    }
}

impl Pool {
    /// Gives every routed expert a slot, in as many rounds as that takes; the first has all that
    /// are resident. This is one refresh, which ignores `max_loads`.
    ///
    /// Each round is a call for `in_flight`. When earlier calls hold every slot, a round is empty.
    ///
    /// A single round writes each id's slot to `slots`, and allocates nothing.
    pub fn place_waves(
        &mut self,
        layer: usize,
        call: &Call<'_>,
        slots: &mut [i32],
    ) -> Result<Waves<'_>, PlacementError> {
        let read = self.read(layer, call, slots)?;
        self.wanted.clear();
        push_misses(&self.table, &self.demand.keys, &mut self.wanted);
        self.check_servable(layer)?;
        let mut several = None;
        if !self.has_room_for_wanted(self.table.region_of(layer)) {
            several = Some(self.prepare_waves(read.ids)?);
        }

        let prefill = call.prefill.is_all();
        self.placement.mode = self.schedule(layer, prefill, Some(MoEExecMode::Refresh));
        self.show(&read, call, false);
        if let Some(mut waves) = several {
            self.take_turns(layer, prefill, &mut waves);
            return Ok(Waves::Several(waves));
        }
        self.begin_call();
        self.load_wanted(Terms::forced(usize::MAX, prefill));
        self.end_call(layer, read.span, prefill);
        scan::look_up(self.isa, self.table.layer_slots(layer), slots);
        Ok(Waves::One(&self.placement))
    }

    /// Makes the large allocations while the call can still be refused.
    #[cold]
    fn prepare_waves(&self, ids: &[i32]) -> Result<Box<SeveralWaves>, PlacementError> {
        Ok(Box::new(SeveralWaves {
            placements: vec![],
            members: vec![],
            ids: collected(ids.iter().copied())?,
            slot_of: filled(ABSENT, self.table.experts)?,
            isa: self.isa,
        }))
    }

    /// Adds rounds to `waves` until all of the demand has been in one.
    #[inline(never)]
    fn take_turns(&mut self, layer: usize, prefill: bool, waves: &mut SeveralWaves) {
        let (base, region) = (self.table.layer_keys(layer).start, self.table.region_of(layer));
        // The last round stays resident, so the worthiest go last. Pinned experts go after them, as
        // they never give their slots back.
        self.sort_wanted(|pinned, worth| if pinned { u64::MAX } else { worth });
        // Leave slots for the rounds that overlap this one.
        let budget = self.table.unpinned_slots(region).max(1).div_ceil(self.settings.in_flight);

        // The demand's keys not yet served; those that are resident form the next round.
        let mut waiting = self.demand.keys.clone();
        while !waiting.is_empty() {
            self.begin_call();
            self.load_wanted(Terms::forced(budget, prefill));
            self.wanted.drain(..self.placement.loads.len());
            self.demand.clear();
            self.demand.keys.extend(waiting.extract_if(.., |key| self.table.is_resident(*key)));
            self.restore_spared();
            let (span, loads) = (0..self.demand.keys.len(), self.placement.loads.len());
            self.settle(layer, span, loads, prefill, |policy, table, keys| {
                for &key in keys {
                    policy.restore(table, key);
                }
            });
            let member = |&key: &Key| ((key - base) as usize, self.table.slot_map()[key as usize]);
            waves.members.push(self.demand.keys.iter().map(member).collect());
            waves.placements.push(self.placement.clone());
        }
        for (wave, later_waves) in waves.placements.iter_mut().rev().zip(0..) {
            wave.ticket.later_waves = later_waves;
        }
    }

    /// Refuses a call with a miss that no round could load.
    #[inline(always)]
    fn check_servable(&self, layer: usize) -> Result<(), PlacementError> {
        let region = self.table.region_of(layer);
        let slots = &self.table.regions[region].slots;
        let all_pinned = self.table.unpinned_slots(region) == 0
            && slots.iter().all(|slot| slot.holder.is_some_and(|key| self.table.is_pinned(key)));
        let reason = match self.settings.policy {
            PolicyKind::Static => "policy 'static' never loads",
            _ if slots.is_empty() => "the layer has no slots",
            _ if all_pinned => "every slot holds a pinned expert",
            _ => return Ok(()),
        };
        self.wanted.first().map_or(Ok(()), |&key| {
            let expert = key as usize % self.table.experts;
            Err(PlacementError::Unservable { layer, expert, reason })
        })
    }

    /// Whether the next call can load all of `wanted`.
    #[inline(always)]
    fn has_room_for_wanted(&self, region: usize) -> bool {
        if self.settings.in_flight == 1 && !self.table.has_pins() {
            return self.demand.keys.len() <= self.table.unpinned_slots(region);
        }
        let must_stay =
            |key: Key| self.demand.counts[key as usize] > 0 || self.table.is_pinned(key);
        let usable = self.table.regions[region]
            .slots
            .iter()
            .filter(|slot| slot.busy_until <= self.now + 1 && !slot.holder.is_some_and(must_stay));
        usable.take(self.wanted.len()).count() == self.wanted.len()
    }
}
