//! The pool: its state, and what can be done to it between calls.

pub(super) mod gpu_copies;
mod loading;
mod place;
mod prefetch;
mod prompts;
mod resize;
mod saving;
mod step;
pub(super) mod streaming;
pub(super) mod waves;

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};

use super::demand::Demand;
use super::memory::{filled, reserved};
use super::policy::{self, Policy};
use super::table::{Key, Slot, Table};
use super::{
    Isa, LayerStats, MAX_HIDDEN_TOKENS, Placement, PlacementError, PolicyKind, PoolSettings,
    Prefill, Row, Stats, Ticket,
};
use crate::config::MoEExecMode;

/// Slots for a model's experts, and the policy that fills them.
pub struct Pool {
    settings: PoolSettings,
    isa: Isa,
    table: Table,
    policy: Box<dyn Policy>,
    /// The number of the latest call, from 1. Waves and steps count; prefetches do not.
    now: u64,
    /// By layer: decode calls since the schedule last restarted.
    decode_calls: Vec<u64>,
    stats: Vec<LayerStats>,
    /// The latest answer. It and the rest are reused, so that calls do not allocate.
    placement: Placement,
    demand: Demand,
    /// The misses to load, in order.
    wanted: Vec<Key>,
    /// The part of the demand that has slots.
    served: Vec<Key>,
    /// Room to sort `wanted` in.
    ranking: Vec<(u64, u32, Key)>,
    /// Victims that were taken from the policy but not evicted.
    spared: Vec<Key>,
    /// One layer's ids out of a step's.
    layer_ids: Vec<i32>,
    /// By layer: a step's loads.
    layer_loads: Vec<usize>,
}

impl Pool {
    /// A pool that holds the initial and pinned experts of `settings`.
    pub fn new(settings: PoolSettings) -> Result<Self, PlacementError> {
        let table = Table::new(&settings)?;
        let policy = policy::build(settings.policy, &table)?;
        Self::assemble(settings, table, policy, &[])
    }

    /// Like [`Self::new`], with a policy that `build` makes in place of the one in `settings`.
    pub(crate) fn with_policy<P: Policy + 'static>(
        settings: PoolSettings,
        build: impl FnOnce(&Table) -> Result<P, PlacementError>,
    ) -> Result<Self, PlacementError> {
        let table = Table::new(&settings)?;
        let policy = Box::new(build(&table)?);
        Self::assemble(settings, table, policy, &[])
    }

    /// A pool around a `policy` that has no candidates yet, and has seen `routed`, oldest first.
    fn assemble(
        settings: PoolSettings,
        table: Table,
        mut policy: Box<dyn Policy>,
        routed: &[Key],
    ) -> Result<Self, PlacementError> {
        static POOLS: AtomicU64 = AtomicU64::new(0);
        // Oldest first, so that each joins the end of a list that is ordered by recency.
        let mut residents = reserved(table.slot_count().min(table.key_count()))?;
        residents.extend((0..table.key_count() as Key).filter(|&key| table.is_evictable(key)));
        let ages: HashMap<_, _> = routed.iter().zip(1_usize..).collect();
        residents.sort_unstable_by_key(|key| (ages.get(key), *key));
        for key in residents {
            policy.restore(&table, key);
        }
        Ok(Self {
            now: 0,
            decode_calls: filled(0, table.layers)?,
            stats: filled(LayerStats::default(), table.layers)?,
            placement: Placement {
                loads: reserved(table.experts)?,
                evicted: reserved(table.experts)?,
                unplaced: reserved(table.experts)?,
                hits: 0,
                mode: MoEExecMode::Reuse,
                ticket: Ticket {
                    pool: POOLS.fetch_add(1, Ordering::Relaxed),
                    serial: 0,
                    later_waves: 0,
                },
            },
            demand: Demand::new(&table, policy.needs_counts())?,
            wanted: reserved(table.experts)?,
            served: reserved(table.experts)?,
            ranking: reserved(table.experts)?,
            spared: reserved(table.experts)?,
            layer_ids: Vec::new(),
            layer_loads: filled(0, table.layers)?,
            settings,
            isa: Isa::detect(),
            table,
            policy,
        })
    }

    /// What the pool was built from.
    pub fn settings(&self) -> &PoolSettings {
        &self.settings
    }

    /// Whether a call would learn from [`Routing::with_hidden`](super::Routing::with_hidden).
    /// Converting or copying the router's input can be skipped if not.
    pub fn learns_from_hidden(&self, tokens: usize, prefill: Prefill<'_>) -> bool {
        self.settings.policy == PolicyKind::Predictive
            && tokens <= MAX_HIDDEN_TOKENS
            && !prefill.is_all()
    }

    /// Every resident expert, in (layer, expert) order.
    pub fn residents(&self) -> Vec<Row> {
        let row = |key| Some(self.table.row(key, self.table.slot(key)?));
        (0..self.table.key_count() as Key).filter_map(row).collect()
    }

    /// Each expert's slot as `[layers, experts]`, with -1 where it has none. After
    /// [`Self::place_waves`], it is as the last wave leaves it.
    pub fn slot_map(&self) -> &[i32] {
        self.table.slot_map()
    }

    /// A snapshot of the counters.
    pub fn stats(&self) -> Stats {
        Stats::of(&self.stats)
    }

    /// Empties the slots that a placement loaded, except those that were loaded again since. A wave
    /// takes the waves after it along, as they will not run either.
    pub fn cancel(&mut self, ticket: Ticket) -> Result<(), PlacementError> {
        if ticket.pool != self.placement.ticket.pool {
            return Err(PlacementError::ForeignPlacement);
        }
        let serials = ticket.serial..=ticket.serial + ticket.later_waves;
        self.vacate_where(|slot| serials.contains(&slot.loaded_by));
        Ok(())
    }

    /// Empties every slot. The policy keeps what it learned.
    pub fn clear(&mut self) {
        self.vacate_where(|_| true);
    }

    /// Makes each layer's next decode call a refresh.
    pub fn restart_schedule(&mut self) {
        self.decode_calls.fill(0);
    }

    fn vacate_where(&mut self, chosen: impl Fn(&Slot) -> bool) {
        for region in 0..self.table.region_count() {
            for slot in 0..self.table.regions[region].slots.len() {
                if chosen(&self.table.regions[region].slots[slot]) {
                    self.vacate(region, slot);
                }
            }
        }
    }

    fn vacate(&mut self, region: usize, slot: usize) -> Option<Key> {
        let key = self.table.vacate(region, slot)?;
        self.policy.withdraw(&self.table, self.table.layer_of(key), &[key]);
        Some(key)
    }
}
