//! The eviction policies, and the small interface between them and the pool.

mod fixed;
pub(crate) mod heap;
mod lfu;
pub(crate) mod lists;
mod lru;
mod predictive;
mod recency;
mod tide;

use std::ops::Range;

use super::snapshot::Learned;
use super::table::{ABSENT, Key, Table};
use super::{PlacementError, PolicyKind, Prefill};

/// One layer's part of a call, as a policy sees it.
pub(crate) struct Seen<'a> {
    pub layer: usize,
    /// The distinct routed experts, in order of first appearance.
    pub keys: &'a [Key],
    /// By key: how many ids name it. Exact only for a policy that [`Policy::needs_counts`].
    pub counts: &'a [u32],
    /// `[tokens, top_k]`, with -1 for padding.
    pub ids: &'a [i32],
    pub top_k: usize,
    pub prefill: Prefill<'a>,
    pub requests: Option<&'a [i64]>,
    /// The router's input, `[tokens, hidden size]`, or empty.
    pub hidden: &'a [f32],
}

impl Seen<'_> {
    /// The last rows of `ids`, at `most` this many.
    #[inline]
    pub fn last_rows(&self, most: usize) -> Range<usize> {
        let rows = self.ids.len().checked_div(self.top_k).unwrap_or(0);
        rows.saturating_sub(most)..rows
    }

    #[inline]
    pub fn row(&self, row: usize) -> &[i32] {
        &self.ids[row * self.top_k..][..self.top_k]
    }

    #[inline]
    pub fn is_prefill(&self, row: usize) -> bool {
        self.prefill.at(row)
    }

    /// Unless the caller says otherwise, row i is request i, and a prompt belongs to request 0.
    #[inline]
    pub fn request(&self, row: usize) -> i64 {
        match self.requests {
            Some(requests) => requests[row],
            None if self.is_prefill(row) => 0,
            None => row as i64,
        }
    }
}

/// Keeps the *candidates*, the experts that may be evicted, in order.
///
/// Between calls the candidates are all residents that are not pinned. A call shows its routed
/// experts to the policy, withdraws them, takes victims, and offers back whatever is resident.
pub(crate) trait Policy: Send {
    /// Whether [`Seen::counts`] must be exact, which rules out the fastest scan.
    fn needs_counts(&self) -> bool {
        false
    }

    /// Ends the candidacy of those of `keys` that are candidates.
    fn withdraw(&mut self, table: &Table, layer: usize, keys: &[Key]);

    /// On a refresh, before [`Self::observe`]: adds the misses to load to `wanted`, in order.
    #[inline(always)]
    fn nominate(&mut self, table: &Table, seen: &Seen<'_>, wanted: &mut Vec<Key>) {
        push_misses(table, seen.keys, wanted);
    }

    /// Learns from a call, whatever its mode.
    fn observe(&mut self, table: &Table, seen: &Seen<'_>);

    /// The first stages of a call, for the price of one dynamic dispatch. Not to be overridden.
    fn begin(&mut self, table: &Table, seen: &Seen<'_>, wanted: Option<&mut Vec<Key>>) {
        if let Some(wanted) = wanted {
            self.nominate(table, seen, wanted);
        }
        self.observe(table, seen);
        self.withdraw(table, seen.layer, seen.keys);
    }

    /// What a slot is worth to `key`, if the policy compares experts. Misses that compete for too
    /// few slots are served in this order.
    fn worth(&self, _table: &Table, _key: Key) -> Option<u64> {
        None
    }

    /// Whether a miss that need not load is worth evicting `victim` for.
    fn admits(&self, table: &Table, miss: Key, victim: Key) -> bool {
        self.worth(table, miss) >= self.worth(table, victim)
    }

    /// Withdraws and returns the candidate of `region` that should go first.
    fn take_victim(&mut self, table: &Table, region: usize) -> Option<Key>;

    /// Makes candidates of the call's residents, in order of first appearance. None is one yet.
    fn offer(&mut self, table: &Table, layer: usize, keys: &[Key]);

    /// Says that a prefetch named the candidate `key`.
    fn prefetched(&mut self, _table: &Table, _key: Key) {}

    /// Makes a candidate of a resident that may not have been routed lately.
    fn restore(&mut self, table: &Table, key: Key) {
        self.offer(table, table.layer_of(key), &[key]);
    }

    /// What the policy has learned, for a saved pool. It must not show what any one token routed, so
    /// it has no order of use, and no average that the last few calls decide.
    fn export(&self) -> Learned {
        Learned::default()
    }

    /// Adds what [`Self::export`] must leave out.
    fn export_history(&self, _learned: &mut Learned) {}

    /// Takes in what was exported and checked, before there are any candidates.
    fn import(&mut self, _table: &Table, _learned: &Learned) -> Result<(), PlacementError> {
        Ok(())
    }
}

/// A policy with no candidates yet.
pub(super) fn build(kind: PolicyKind, table: &Table) -> Result<Box<dyn Policy>, PlacementError> {
    Ok(match kind {
        PolicyKind::Predictive => Box::new(predictive::Predictive::new(table)?),
        PolicyKind::Lru => Box::new(lru::Lru::new(table)?),
        PolicyKind::Lfu => Box::new(lfu::Lfu::new(table)?),
        PolicyKind::Tide => Box::new(tide::Tide::new(table)?),
        PolicyKind::Static => Box::new(fixed::Fixed),
    })
}

/// Adds the absent ones of `keys` to `misses`.
#[inline(always)]
pub(super) fn push_misses(table: &Table, keys: &[Key], misses: &mut Vec<Key>) {
    let (slot_of, start) = (table.slot_map(), misses.len());
    misses.extend(keys.iter().copied());
    // Hits and misses alternate unpredictably, so every key is written and only misses are kept.
    let (room, mut kept) = (&mut misses[start..], 0);
    for &key in keys {
        room[kept] = key;
        kept += usize::from(slot_of[key as usize] == ABSENT);
    }
    misses.truncate(start + kept);
}
