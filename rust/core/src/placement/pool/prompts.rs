//! Slots for a prompt, whose batch goes through the layers in order and routes most of their experts.
//!
//! A prompt borrows slots for two layers: the one that is computed, and the next, which is read
//! meanwhile. The experts that it loads are *guests*. Each layer takes its slots from the guests of
//! the layers before it, so the other residents stay, unless the policy prefers a guest to one.

use std::cmp::Reverse;

use super::Pool;
use super::loading::Terms;
use crate::placement::table::Key;

/// A layer borrows at most one slot in this many.
const LOAN_SHARE: usize = 6;

#[derive(Default)]
pub(crate) struct Prompts {
    /// By key: whether a prompt loaded it, and no decode call has routed it since.
    is_guest: Vec<bool>,
    /// By key: the prompt tokens that routed it. Each batch halves the count of those before it.
    uses: Vec<u32>,
    /// The experts that were read ahead for a call that has not come yet.
    ahead: Vec<Key>,
    /// The latest batch's number of ids, and of distinct experts.
    batch: (usize, usize),
}

/// A resident that could give up its slot. Those that sort first go first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Lender {
    worth: Option<u64>,
    /// For a policy that does not compare experts: a guest's uses, or when another was last used.
    rank: u64,
    key: Key,
    slot: usize,
}

impl Prompts {
    pub fn new(keys: usize) -> Self {
        Self { is_guest: vec![false; keys], uses: vec![0; keys], ..Self::default() }
    }

    pub(super) fn settle_in(&mut self, decoded: &[Key]) {
        for &key in decoded {
            self.is_guest[key as usize] = false;
        }
    }
}

impl Pool {
    /// How many of a `layer`'s `hits` were read ahead for it. The other guesses were wrong.
    pub(super) fn claim_read_ahead(
        &mut self,
        prompts: &mut Prompts,
        layer: usize,
        hits: &[(usize, usize)],
    ) -> usize {
        let (base, mut claimed) = (self.table.layer_keys(layer).start, 0);
        for key in prompts.ahead.drain(..) {
            if hits.iter().any(|&(expert, _)| base + expert as Key == key) {
                claimed += 1;
            } else {
                self.stats[self.table.layer_of(key)].prefill.prefetch_loads += 1;
            }
        }
        claimed
    }

    /// Loads as many of `wanted` as the layer may borrow slots for, and at least `lanes`. It has
    /// `borrowed` some already.
    pub(super) fn load_guests(
        &mut self,
        prompts: &mut Prompts,
        layer: usize,
        ids: &[i32],
        lanes: usize,
        borrowed: usize,
    ) {
        let keys = self.table.layer_keys(layer);
        let uses = &mut prompts.uses[keys.start as usize..keys.end as usize];
        for count in &mut *uses {
            *count /= 2;
        }
        ids.iter().filter(|&&id| id >= 0).for_each(|&id| uses[id as usize] += 1);
        prompts.batch = (ids.len(), self.demand.keys.len());
        if self.wanted.is_empty() {
            return;
        }
        let most = self.loan(layer).saturating_sub(borrowed).max(lanes);
        let count = self.borrow(prompts, layer, layer, self.wanted.len().min(most));
        let count = count.min(self.wanted.len());
        self.prioritise(count < self.wanted.len());
        // In the file's order, neighbours are read together.
        self.wanted[..count].sort_unstable();
        self.load_wanted(Terms::forced(count, true));
        for key in self.wanted.drain(..self.placement.loads.len()) {
            prompts.is_guest[key as usize] = true;
        }
        self.wanted.sort_unstable();
    }

    /// The experts of `next` that the latest batch will probably route, in no slot yet, and as many
    /// as it may have slots for.
    pub(crate) fn guess_batch(&self, prompts: &Prompts, next: usize) -> Vec<Key> {
        let ((ids, routed), experts) = (prompts.batch, self.table.experts);
        if !self.is_long(prompts) {
            return Vec::new();
        }
        let uses = |key: &Key| prompts.uses[*key as usize] as usize;
        let mut guesses: Vec<_> = self.table.layer_keys(next).collect();
        let knows_little = guesses.iter().map(uses).sum::<usize>() < ids / 2;
        guesses.sort_by_key(|key| Reverse(uses(key)));
        if !(knows_little && 4 * routed >= 3 * experts) {
            guesses.truncate(routed);
            guesses.retain(|key| uses(key) > 0);
        }
        guesses.retain(|&key| !self.table.is_resident(key));
        let free = self.table.regions[self.table.region_of(next)].free();
        guesses.truncate(self.loan(next).max(free));
        guesses
    }

    /// Gives slots to `guesses` for the layer `next`, while `current` is computed. Returns each
    /// one's id and slot, in the order of the ids.
    pub(crate) fn load_ahead(
        &mut self,
        prompts: &mut Prompts,
        current: usize,
        next: usize,
        mut guesses: Vec<Key>,
    ) -> Vec<(usize, usize)> {
        guesses.truncate(self.borrow(prompts, current, next, guesses.len()));
        guesses.sort_unstable();
        let (region, base) = (self.table.region_of(next), self.table.layer_keys(next).start);
        let load = |key| {
            let slot = self.table.regions[region].free_slot(self.now)?;
            self.table.fill(region, slot, key, self.placement.ticket.serial);
            self.policy.restore(&self.table, key);
            prompts.is_guest[key as usize] = true;
            prompts.ahead.push(key);
            Some(((key - base) as usize, slot))
        };
        guesses.into_iter().map_while(load).collect()
    }

    fn loan(&self, layer: usize) -> usize {
        self.table.unpinned_slots(self.table.region_of(layer)) / LOAN_SHARE
    }

    /// Whether the latest batch routes so many experts that it will need most residents too.
    fn is_long(&self, prompts: &Prompts) -> bool {
        2 * prompts.batch.1 >= self.table.experts
    }

    /// Tries to have `count` slots free for the layer `borrower`, and returns how many are.
    fn borrow(
        &mut self,
        prompts: &Prompts,
        current: usize,
        borrower: usize,
        count: usize,
    ) -> usize {
        let region = self.table.region_of(borrower);
        // An expert that the batch has yet to reach would only have to be read again.
        let reached = if self.is_long(prompts) { current } else { self.table.layers };
        for layers in [0..reached + 1, reached + 1..self.table.layers] {
            let short = count.saturating_sub(self.table.regions[region].free());
            let may_lend =
                |layer| layers.contains(&layer) && (layer != borrower || layer == current);
            for slot in self.lenders(prompts, region, short, may_lend) {
                self.vacate(region, slot);
                self.stats[borrower].prefill.evictions += 1;
            }
        }
        self.table.regions[region].free()
    }

    /// The slots of up to `count` residents that the latest call does not use, least valuable first.
    fn lenders(
        &self,
        prompts: &Prompts,
        region: usize,
        count: usize,
        may_lend: impl Fn(usize) -> bool,
    ) -> Vec<usize> {
        if count == 0 {
            return Vec::new();
        }
        let (mut guests, mut others) = (Vec::new(), Vec::new());
        for (slot, state) in self.table.regions[region].slots.iter().enumerate() {
            let is_idle = |&key: &Key| self.demand.counts[key as usize] == 0;
            let Some(key) = state.holder.filter(is_idle) else { continue };
            if may_lend(self.table.layer_of(key)) {
                let worth = self.policy.worth(&self.table, key);
                if prompts.is_guest[key as usize] {
                    guests.push(Lender {
                        worth,
                        rank: prompts.uses[key as usize].into(),
                        key,
                        slot,
                    });
                } else {
                    others.push(Lender { worth, rank: state.busy_until, key, slot });
                }
            }
        }
        let [mut guests, mut others] = [guests, others].map(|mut lenders| {
            if count < lenders.len() {
                lenders.select_nth_unstable(count);
                lenders.truncate(count);
            }
            lenders.sort_unstable();
            lenders.into_iter().peekable()
        });
        let next = || {
            let gives_way = |other: &Lender| {
                guests.peek().is_none_or(|guest| {
                    guest.worth.is_some() && self.policy.admits(&self.table, guest.key, other.key)
                })
            };
            others.next_if(gives_way).or_else(|| guests.next()).map(|lender| lender.slot)
        };
        std::iter::from_fn(next).take(count).collect()
    }
}
