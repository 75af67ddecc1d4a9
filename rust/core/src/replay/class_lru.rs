//! A baseline: llama.cpp's ClassLRU, the best eviction policy that we know of in an engine.

use std::iter::successors;

use crate::placement::policy::lists::Lists;
use crate::placement::policy::{Policy, Seen};
use crate::placement::table::{Key, Table};
use crate::placement::{PlacementError, filled};

const CLASSES: usize = 8;
const HALF_LIFE_TOKENS: u64 = 128;
/// `2^(-1 / HALF_LIFE_TOKENS)`.
const DECAY: f64 = 0.994_599_423_483_633_2;
/// A batch of more tokens than this does not update the use counts.
const MAX_TOKENS: usize = 32;

#[derive(Clone, Copy, Default)]
struct Usage {
    /// Uses, decayed up to `stamp`.
    count: f64,
    /// The layer's clock at the latest use.
    stamp: u64,
}

impl Usage {
    fn class(self) -> usize {
        ((self.count as u64).max(1).ilog2() as usize).min(CLASSES - 1)
    }
}

/// Experts fall into classes by the logarithm of their decayed use counts. The victim is the least
/// recently used expert of one class: the one whose age is greatest, after halving it for each
/// class above the lowest.
pub(super) struct ClassLru {
    usage: Vec<Usage>,
    /// By layer: tokens seen. It advances after a call's loads, by `pending`.
    clocks: Vec<u64>,
    pending: Vec<u64>,
    /// A list for each region and class, oldest first.
    candidates: Lists,
    /// The decay over each age below a half-life. `powf` could differ between machines.
    decays: Vec<f64>,
    /// By key: whether the current call missed it.
    missed: Vec<bool>,
}

impl ClassLru {
    pub fn new(table: &Table) -> Result<Self, PlacementError> {
        let decays = successors(Some(1.0), |decay| Some(decay * DECAY));
        Ok(Self {
            usage: filled(Usage::default(), table.key_count())?,
            clocks: filled(0, table.layers)?,
            pending: filled(0, table.layers)?,
            candidates: Lists::new(table.key_count(), table.region_count() * CLASSES)?,
            decays: decays.take(HALF_LIFE_TOKENS as usize).collect(),
            missed: filled(false, table.key_count())?,
        })
    }

    fn list(&self, table: &Table, key: Key) -> usize {
        table.region_of(table.layer_of(key)) * CLASSES + self.usage[key as usize].class()
    }
}

impl Policy for ClassLru {
    fn withdraw(&mut self, _: &Table, _: usize, keys: &[Key]) {
        self.candidates.remove(keys);
    }

    fn observe(&mut self, table: &Table, seen: &Seen<'_>) {
        let (clock, tokens) = (self.clocks[seen.layer], seen.last_rows(usize::MAX).len());
        for &key in seen.keys {
            self.missed[key as usize] = !table.is_resident(key);
        }
        if tokens > MAX_TOKENS {
            return;
        }
        self.pending[seen.layer] = tokens as u64;
        for &key in seen.keys {
            let Usage { count, stamp } = self.usage[key as usize];
            let (halvings, rest) =
                ((clock - stamp) / HALF_LIFE_TOKENS, (clock - stamp) % HALF_LIFE_TOKENS);
            let decay = self.decays[rest as usize] / (1_u64 << halvings.min(63)) as f64;
            self.usage[key as usize] = Usage { count: count * decay + 1.0, stamp: clock };
        }
    }

    fn take_victim(&mut self, table: &Table, region: usize) -> Option<Key> {
        let oldest = |class| {
            let key = self.candidates.front(region * CLASSES + class)?;
            let age = self.clocks[table.layer_of(key)] - self.usage[key as usize].stamp;
            Some((age << (CLASSES - 1 - class), key))
        };
        // Of equals, `max_by_key` takes the last: the lowest class.
        let (_, victim) = (0..CLASSES).rev().filter_map(oldest).max_by_key(|&(age, _)| age)?;
        self.candidates.remove(&[victim]);
        Some(victim)
    }

    fn offer(&mut self, table: &Table, layer: usize, keys: &[Key]) {
        for missed in [false, true] {
            for &key in keys.iter().filter(|&&key| self.missed[key as usize] == missed) {
                self.candidates.insert(self.list(table, key), &[key], None);
            }
        }
        self.clocks[layer] += std::mem::take(&mut self.pending[layer]);
    }

    fn restore(&mut self, table: &Table, key: Key) {
        let list = self.list(table, key);
        self.candidates.insert(list, &[key], self.candidates.front(list));
    }
}
