//! The `tide` policy: each refresh targets the call's most-routed experts.

use std::cmp::Reverse;

use super::lru::Lru;
use super::{Key, Learned, PlacementError, Policy, Seen, Table};
use crate::placement::Isa;
use crate::placement::memory::reserved;
use crate::placement::scan::push_where;
use crate::placement::sort::sort_distinct;

/// A routed expert's place in the contest for a slot; the lowest wins. From the top bit down: most
/// routed, resident, lowest key.
type Standing = i64;

const IS_ABSENT: Standing = 1 << 30;

fn standing(key: Key, count: u32, slot: i32) -> Standing {
    (-i64::from(count) << 31) | (i64::from(slot < 0) * IS_ABSENT) | i64::from(key)
}

fn key_of(standing: Standing) -> Key {
    (standing & (IS_ABSENT - 1)) as Key
}

pub(super) struct Tide {
    isa: Isa,
    /// Orders the residents that a call does not route.
    lru: Lru,
    /// Scratch.
    contest: Vec<Standing>,
    /// During a call: routed residents outside the target, by layer, each layer's next victim last.
    outvoted: Vec<Key>,
}

impl Tide {
    pub fn new(table: &Table) -> Result<Self, PlacementError> {
        Ok(Self {
            isa: Isa::detect(),
            lru: Lru::new(table)?,
            contest: reserved(table.experts)?,
            outvoted: reserved(table.experts)?,
        })
    }
}

impl Policy for Tide {
    fn needs_counts(&self) -> bool {
        true
    }

    fn withdraw(&mut self, table: &Table, layer: usize, keys: &[Key]) {
        self.lru.withdraw(table, layer, keys);
    }

    fn nominate(&mut self, table: &Table, seen: &Seen<'_>, wanted: &mut Vec<Key>) {
        let (counts, slot_of) = (seen.counts, table.slot_map());
        let standing = |&key: &Key| standing(key, counts[key as usize], slot_of[key as usize]);
        self.contest.clear();
        self.contest.extend(seen.keys.iter().map(standing));
        let mut size = table.unpinned_slots(seen.layer);
        if table.has_pins() {
            // A pinned expert that was cleared needs no slot until it is routed.
            let is_away = |&key: &Key| {
                table.is_pinned(key) && !table.is_resident(key) && counts[key as usize] == 0
            };
            size += table.layer_keys(seen.layer).filter(is_away).count();
            self.contest.retain(|&standing| !table.is_pinned(key_of(standing)));
            let reloads = |key| table.is_pinned(key) && !table.is_resident(key);
            push_where(wanted, seen.keys, reloads, |key| key);
        }
        sort_distinct(self.isa, &mut self.contest);
        let (target, rest) = self.contest.split_at(size.min(self.contest.len()));
        push_where(wanted, target, |standing| standing & IS_ABSENT != 0, key_of);

        let start = self.outvoted.len();
        push_where(&mut self.outvoted, rest, |standing| standing & IS_ABSENT == 0, key_of);
        self.outvoted[start..].sort_unstable_by_key(|&key| {
            Reverse((counts[key as usize], self.lru.recency.stamp(key)))
        });
    }

    fn observe(&mut self, table: &Table, seen: &Seen<'_>) {
        self.lru.observe(table, seen);
    }

    fn take_victim(&mut self, table: &Table, layer: usize) -> Option<Key> {
        self.lru.take_victim(table, layer).or_else(|| {
            let keys = table.layer_keys(layer);
            let at = self.outvoted.iter().rposition(|key| keys.contains(key))?;
            Some(self.outvoted.remove(at))
        })
    }

    fn offer(&mut self, table: &Table, layer: usize, keys: &[Key]) {
        self.outvoted.clear();
        self.lru.offer(table, layer, keys);
    }

    fn restore(&mut self, table: &Table, key: Key) {
        self.lru.restore(table, key);
    }

    fn export(&self) -> Learned {
        self.lru.export()
    }

    fn export_history(&self, learned: &mut Learned) {
        self.lru.export_history(learned);
    }

    fn import(&mut self, table: &Table, learned: &Learned) -> Result<(), PlacementError> {
        self.lru.import(table, learned)
    }
}
