//! The eviction policies, and the small interface between them and the pool.

mod fixed;
pub(crate) mod heap;
mod lfu;
pub(crate) mod lists;
mod lru;
mod recency;
mod tide;

use super::scan::push_where;
use super::table::{ABSENT, Key, Table};
use super::{PlacementError, PolicyKind};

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
}

/// Keeps the *candidates*, the experts that may be evicted, in order.
///
/// Between calls the candidates are all residents that are not pinned. A call withdraws its routed
/// experts, shows them to the policy, takes victims, and offers back whatever is resident.
pub(crate) trait Policy: Send {
    /// Whether [`Seen::counts`] must be exact, which rules out the fastest scan.
    fn needs_counts(&self) -> bool {
        false
    }

    /// Ends the candidacy of those of `keys` that are candidates.
    fn withdraw(&mut self, table: &Table, layer: usize, keys: &[Key]);

    /// On a refresh, before [`Self::observe`]: adds the misses to load to `wanted`, in order.
    fn nominate(&mut self, table: &Table, seen: &Seen<'_>, wanted: &mut Vec<Key>) {
        push_misses(table, seen.keys, wanted);
    }

    /// Learns from a call, whatever its mode.
    fn observe(&mut self, table: &Table, seen: &Seen<'_>);

    /// What a slot is worth to `key`, if the policy compares experts. Misses that compete for too
    /// few slots are served in this order.
    fn worth(&self, _key: Key) -> Option<u64> {
        None
    }

    /// Whether a miss that need not load is worth evicting `victim` for.
    fn admits(&self, _table: &Table, miss: Key, victim: Key) -> bool {
        self.worth(miss) >= self.worth(victim)
    }

    /// Withdraws and returns the candidate of `region` that should go first.
    fn take_victim(&mut self, table: &Table, region: usize) -> Option<Key>;

    /// Makes candidates of the call's residents, in order of first appearance. None is one yet.
    fn offer(&mut self, table: &Table, layer: usize, keys: &[Key]);

    /// Makes a candidate of a resident that may not have been routed lately.
    fn restore(&mut self, table: &Table, key: Key) {
        self.offer(table, table.layer_of(key), &[key]);
    }
}

/// A policy with no candidates yet.
pub(super) fn build(kind: PolicyKind, table: &Table) -> Result<Box<dyn Policy>, PlacementError> {
    Ok(match kind {
        PolicyKind::Lru => Box::new(lru::Lru::new(table)?),
        PolicyKind::Lfu => Box::new(lfu::Lfu::new(table)?),
        PolicyKind::Tide => Box::new(tide::Tide::new(table)?),
        PolicyKind::Static => Box::new(fixed::Fixed),
    })
}

/// Adds the absent ones of `keys` to `misses`.
#[inline]
pub(super) fn push_misses(table: &Table, keys: &[Key], misses: &mut Vec<Key>) {
    let slot_of = table.slot_map();
    push_where(misses, keys, |key| slot_of[key as usize] == ABSENT, |key| key);
}
