//! Finding slots for the misses that a call wants.

use super::Pool;
use crate::placement::table::Key;
use crate::placement::{OnMiss, PolicyKind};

/// What limits a call's loads.
#[derive(Clone, Copy)]
pub(super) struct Terms {
    /// The most loads.
    pub budget: usize,
    /// The policy may leave out a miss that is worth less than its victim.
    pub optional: bool,
    /// The demand is still among the candidates, and must be passed over.
    pub spare_demand: bool,
    /// Which counters the evictions go to.
    pub prefill: bool,
}

impl Terms {
    /// Up to `budget` misses, none of which the policy may refuse.
    pub fn forced(budget: usize, prefill: bool) -> Self {
        Self { budget, optional: false, spare_demand: false, prefill }
    }
}

impl Pool {
    /// The most loads that one call or prefetch may make.
    #[inline]
    pub(super) fn budget(&self) -> usize {
        match self.settings.policy {
            PolicyKind::Static => 0,
            _ => self.settings.max_loads.unwrap_or(usize::MAX),
        }
    }

    /// The terms of a refresh over any layers.
    #[inline]
    pub(super) fn call_terms(&self, prefill: bool) -> Terms {
        Terms {
            budget: self.budget(),
            optional: prefill || self.settings.on_miss == OnMiss::Bypass,
            spare_demand: false,
            prefill,
        }
    }

    /// Puts pinned misses first and, if not all may load (`contested`), the worthiest next.
    #[inline]
    pub(super) fn prioritise(&mut self, contested: bool) {
        let by_worth = contested && self.policy.worth(&self.table, self.wanted[0]).is_some();
        if by_worth || self.table.has_pins() {
            self.sort_wanted(|pinned, worth| match (pinned, by_worth) {
                (true, _) => 0,
                (false, true) => !worth,
                (false, false) => 1,
            });
        }
    }

    /// Sorts `wanted` by a function of whether each is pinned and of its worth, keeping the order
    /// of equals. The standard stable sort would allocate.
    pub(super) fn sort_wanted(&mut self, order: impl Fn(bool, u64) -> u64) {
        self.ranking.clear();
        self.ranking.extend(self.wanted.iter().zip(0..).map(|(&key, position)| {
            let worth = self.policy.worth(&self.table, key).unwrap_or_default();
            (order(self.table.is_pinned(key), worth), position, key)
        }));
        self.ranking.sort_unstable();
        self.wanted.clear();
        self.wanted.extend(self.ranking.iter().map(|&(_, _, key)| key));
    }

    /// Loads `wanted` in order, as far as `terms` allow.
    #[inline(always)]
    pub(super) fn load_wanted(&mut self, terms: Terms) {
        for at in 0..self.wanted.len() {
            if self.placement.loads.len() >= terms.budget {
                break;
            }
            self.load(self.wanted[at], terms);
        }
    }

    /// Gives the absent `key` a free slot or a victim's. Once a miss gets neither, no later one of
    /// its region does.
    #[inline(always)]
    fn load(&mut self, key: Key, terms: Terms) {
        let (layer, serial) = (self.table.layer_of(key), self.placement.ticket.serial);
        let region = self.table.region_of(layer);
        if self.table.regions[region].closed_by == serial {
            return;
        }
        let slot = match self.table.regions[region].free_slot(self.now) {
            None => self.victim_slot(region, key, terms),
            free => free,
        };
        let Some(slot) = slot else {
            self.table.regions[region].closed_by = serial;
            return;
        };
        if let Some(victim) = self.table.fill(region, slot, key, serial) {
            self.placement.evicted.push(self.table.row(victim, slot));
            self.stats[layer].phase(terms.prefill).evictions += 1;
        }
        self.placement.loads.push(self.table.row(key, slot));
    }

    /// The slot of the policy's first victim that no call in flight uses.
    #[inline(always)]
    fn victim_slot(&mut self, region: usize, miss: Key, terms: Terms) -> Option<usize> {
        loop {
            let victim = self.policy.take_victim(&self.table, region)?;
            let slot = self.table.slot(victim)?;
            if self.table.regions[region].slots[slot].busy_until > self.now
                || (terms.spare_demand && self.demand.counts[victim as usize] > 0)
            {
                self.spared.push(victim);
            } else if terms.optional
                && !self.table.is_pinned(miss)
                && !self.policy.admits(&self.table, miss, victim)
            {
                self.spared.push(victim);
                return None;
            } else {
                return Some(slot);
            }
        }
    }

    /// Returns the spared victims to the policy, last taken first: each then goes to the front.
    /// Those that the call routes have been offered already.
    #[inline]
    pub(super) fn restore_spared(&mut self) {
        while let Some(key) = self.spared.pop() {
            if self.demand.counts[key as usize] == 0 {
                self.policy.restore(&self.table, key);
            }
        }
    }
}
