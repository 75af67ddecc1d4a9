//! The order in which one call's experts go through the slots.

use std::ops::Range;

use crate::placement::Streamed;

/// A routed expert's stay in a slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Visit {
    /// Its id.
    pub expert: usize,
    /// Its slot, among those of its layer.
    pub slot: usize,
    /// How many visits must be over before this one may be read.
    pub(super) after: usize,
}

/// Hits come first, then the misses that have slots to themselves. The rest take turns in a few
/// *lanes*: slots that end up with the expert which the pool has put there.
#[derive(Default)]
pub(super) struct Schedule {
    pub layer: usize,
    /// In order of `after`.
    pub visits: Vec<Visit>,
    /// How many of them are hits.
    pub hits: usize,
    /// Where the visits that share lanes begin, and how many lanes there are.
    shared: (usize, usize),
    /// The parts that this pass over the visits serves.
    pub parts: Range<usize>,
    /// In this pass: the visits that have been handed out, and those whose reads were requested.
    pub served: usize,
    pub requested: usize,
}

impl Schedule {
    #[inline]
    pub fn plan(&mut self, layer: usize, streamed: &Streamed, lanes: usize) {
        let Streamed { hits, loads, passing, reuses_hits } = streamed;
        let lanes =
            if *reuses_hits { loads.len() } else { lanes.min(loads.len()).min(passing.len()) };
        let (alone, owners) = loads.split_at(loads.len() - lanes);
        self.visits.clear();
        self.visits.extend(hits.iter().chain(alone).map(|&(expert, slot)| Visit {
            expert,
            slot,
            after: 0,
        }));
        let start = self.visits.len();
        (self.layer, self.hits, self.shared) = (layer, hits.len(), (start, lanes));

        let owner_of = |turn: usize| owners[turn % lanes];
        for turn in 0..passing.len() + lanes {
            let (owner, slot) = owner_of(turn);
            let first_turn = if *reuses_hits { hits.len() } else { 0 };
            let after = turn.checked_sub(lanes).map_or(first_turn, |earlier| start + earlier + 1);
            self.visits.push(Visit {
                expert: passing.get(turn).copied().unwrap_or(owner),
                slot,
                after,
            });
        }
    }

    /// Begins a pass over all visits.
    #[inline]
    pub fn start(&mut self, parts: Range<usize>) {
        (self.parts, self.served, self.requested) = (parts, 0, 0);
    }

    /// Leaves nothing to serve.
    pub fn end(&mut self) {
        self.visits.clear();
        self.start(0..0);
    }

    /// Where the next round must end. It takes at most half of the lanes, so that the others are
    /// read while it is computed.
    #[inline]
    pub fn round_limit(&self) -> usize {
        let (start, lanes) = self.shared;
        self.requested.min(self.served.max(start) + lanes.div_ceil(2))
    }
}
