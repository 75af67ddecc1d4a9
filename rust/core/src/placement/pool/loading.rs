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
    /// All misses draw on the same slots, so the first that gets none ends the loading.
    pub one_region: bool,
    /// Which counters the evictions go to.
    pub prefill: bool,
}

impl Terms {
    /// Up to `budget` misses of one layer, none of which the policy may refuse.
    pub fn forced(budget: usize, prefill: bool) -> Self {
        Self { budget, optional: false, one_region: true, prefill }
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
            one_region: self.table.is_shared(),
            prefill,
        }
    }

    /// Puts pinned misses first and, if not all may load (`contested`), the worthiest next.
    #[inline]
    pub(super) fn prioritise(&mut self, contested: bool) {
        let by_worth = contested && self.policy.worth(self.wanted[0]).is_some();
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
            let worth = self.policy.worth(key).unwrap_or_default();
            (order(self.table.is_pinned(key), worth), position, key)
        }));
        self.ranking.sort_unstable();
        self.wanted.clear();
        self.wanted.extend(self.ranking.iter().map(|&(_, _, key)| key));
    }

    /// Loads `wanted` in order, as far as `terms` allow.
    #[inline]
    pub(super) fn load_wanted(&mut self, terms: Terms) {
        for at in 0..self.wanted.len() {
            let spent = self.placement.loads.len() >= terms.budget;
            if spent || (!self.load(self.wanted[at], terms) && terms.one_region) {
                break;
            }
        }
    }

    /// Gives the absent `key` a free slot or a victim's, and says whether it could.
    #[inline]
    fn load(&mut self, key: Key, terms: Terms) -> bool {
        let layer = self.table.layer_of(key);
        let region = self.table.region_of(layer);
        let free = self.table.regions[region].free_slot(self.now);
        let Some(slot) = free.or_else(|| self.victim_slot(region, key, terms.optional)) else {
            return false;
        };
        if let Some(victim) = self.table.fill(region, slot, key, self.placement.ticket.serial) {
            self.placement.evicted.push(self.table.row(victim, slot));
            self.stats[layer].phase(terms.prefill).evictions += 1;
        }
        self.placement.loads.push(self.table.row(key, slot));
        true
    }

    /// The slot of the policy's first victim that no call in flight uses.
    #[inline]
    fn victim_slot(&mut self, region: usize, miss: Key, optional: bool) -> Option<usize> {
        loop {
            let victim = self.policy.take_victim(&self.table, region)?;
            let slot = self.table.slot(victim)?;
            if self.table.regions[region].slots[slot].busy_until > self.now {
                self.spared.push(victim);
            } else if optional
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
