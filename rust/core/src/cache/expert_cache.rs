//! The cache's state, and what can be done to it between calls.

use std::sync::Arc;

use super::layout::Layout;
use super::look_ahead::LookAhead;
use super::schedule::Schedule;
use super::slots::{Opener, Resident, Slots, Status};
use super::{CacheError, CacheSettings, ExpertCacheStats, Memory, PartPlace};
use crate::checkpoint::queue::Priority;
use crate::checkpoint::{Checkpoint, CheckpointError};
use crate::placement::{self, Learned, PolicyKind, Pool, PoolSettings, Streamed};
use crate::replay::Recorder;

/// Gets each layer's routed experts into slots, and keeps those that will be needed again.
///
/// [`Self::begin`] starts a call, and [`Self::next_round`] hands out its experts as they arrive. A
/// call may be left at any point: the next one begins all the same.
pub struct ExpertCache {
    pub(super) slots: Slots,
    pub(super) pool: Pool,
    pub(super) schedule: Schedule,
    pub(super) look_ahead: LookAhead,
    /// The pool's residents whose reads are not known to have succeeded.
    pub(super) loading: Vec<(Resident, Priority)>,
    /// Those that are counted call by call.
    pub(super) counts: ExpertCacheStats,
    pub(super) recorder: Option<Recorder>,
    pub(super) fingerprint: u32,
    /// Whether a demand has failed since the files were last found to be as they were opened.
    pub(super) has_failed: bool,
    /// The call's routing.
    pub(super) ids: Vec<i32>,
    pub(super) tokens: usize,
    pub(super) streamed: Streamed,
    /// By expert, then one for padding: scratch that is all -1 between uses.
    pub(super) marks: Vec<i32>,
}

impl ExpertCache {
    /// An empty cache. It reads no expert, and touches none of its memory.
    pub fn new(checkpoint: Arc<Checkpoint>, settings: CacheSettings) -> Result<Self, CacheError> {
        let direct = settings.direct;
        Self::reading(
            checkpoint,
            settings,
            Box::new(move |files, shard| files.source(shard, direct)),
        )
    }

    pub(super) fn reading(
        checkpoint: Arc<Checkpoint>,
        CacheSettings { room, policy, parts, .. }: CacheSettings,
        open: Opener,
    ) -> Result<Self, CacheError> {
        if matches!(policy, PolicyKind::Tide | PolicyKind::Static) {
            return Err(CacheError::Policy(policy));
        }
        let (layout, memory) = Layout::new(&checkpoint, parts.as_deref(), room)?;
        let experts = checkpoint.profile().num_experts;
        Ok(Self {
            pool: new_pool(&layout, experts, policy, &Learned::default())?,
            schedule: Schedule::default(),
            look_ahead: LookAhead::new(&checkpoint),
            loading: Vec::new(),
            counts: ExpertCacheStats::default(),
            recorder: None,
            fingerprint: checkpoint.fingerprint()?,
            has_failed: false,
            ids: Vec::new(),
            tokens: 0,
            streamed: Streamed::default(),
            marks: vec![-1; experts + 1],
            slots: Slots::new(checkpoint, layout, memory, open)?,
        })
    }

    /// The files that it reads.
    pub fn checkpoint(&self) -> &Arc<Checkpoint> {
        &self.slots.checkpoint
    }

    /// What keeps the slots allocated.
    pub fn memory(&self) -> &Arc<Memory> {
        &self.slots.memory
    }

    /// How many slots a `layer` can use, and where its experts' parts are in them.
    pub fn places(&self, layer: usize) -> Option<(usize, &[PartPlace])> {
        let Layout { group_of, slots, places, .. } = &self.slots.layout;
        Some((slots[*group_of.get(layer)?], &places[layer]))
    }

    /// Whether all of an `expert` is known to be in a `slot` now.
    pub fn holds(&self, layer: usize, expert: usize, slot: usize) -> bool {
        self.places(layer).is_some_and(|(slots, _)| slot < slots)
            && self.slots.is_whole(Resident { layer, expert, slot })
    }

    /// For each of a `layer`'s experts, the slot that it is whole in, or -1.
    pub fn slot_map(&mut self, layer: usize) -> Result<Vec<i32>, CacheError> {
        self.slots.follow_fork()?;
        self.pool.check_layer(layer)?;
        self.slots.start_reads();
        let experts = self.pool.settings().num_experts;
        let mut map = self.pool.slot_map()[layer * experts..][..experts].to_vec();
        for (expert, slot) in map.iter_mut().enumerate().filter(|(_, slot)| **slot >= 0) {
            if !matches!(
                self.status(Resident { layer, expert, slot: *slot as usize }),
                Status::Ready
            ) {
                *slot = -1;
            }
        }
        Ok(map)
    }

    /// A snapshot of the counters.
    pub fn stats(&self) -> ExpertCacheStats {
        let pool = self.pool.stats().total;
        let layers = self.pool.slot_map().chunks(self.pool.settings().num_experts);
        let resident_bytes = layers.zip(&self.slots.layout.places).map(|(slots, places)| {
            let size: usize = places.iter().map(|place| place.bytes).sum();
            (slots.iter().filter(|&&slot| slot >= 0).count() * size) as u64
        });
        ExpertCacheStats {
            slots: self.slots.count() as u64,
            memory_bytes: self.slots.layout.bytes as u64,
            resident_bytes: resident_bytes.sum(),
            hits: pool.hits,
            loads: pool.loads,
            prefetch_loads: pool.prefetch_loads,
            prefetch_hits: pool.prefetch_hits,
            bytes_read: self.slots.bytes_read(),
            stall_seconds: self.slots.waited().as_secs_f64(),
            ..self.counts
        }
    }

    /// The pool's own counters, which are also by layer.
    pub fn pool_stats(&self) -> placement::Stats {
        self.pool.stats()
    }

    /// Starts to record every call's routing, or stops. Returns what was recording before.
    pub fn set_recording(&mut self, on: bool) -> Option<Recorder> {
        let new = on.then(|| Recorder::new(self.slots.layout.places.len()));
        std::mem::replace(&mut self.recorder, new)
    }

    /// What is recording, if anything.
    pub fn recorder(&self) -> Option<&Recorder> {
        self.recorder.as_ref()
    }

    /// Ends the call, and empties every slot. The policy keeps what it learned.
    pub fn clear(&mut self) {
        self.schedule.end();
        self.slots.clear_all();
        self.pool.clear();
        self.loading.clear();
    }

    /// Empties every slot, and reads from the files as they are now, whatever their values. The
    /// engine must read its other weights again too.
    pub fn reopen(&mut self) -> Result<(), CacheError> {
        self.switch_files(true)
    }

    /// After a failed read: goes on with files that were touched or copied, but not with files of
    /// other values, which would not match the weights that the engine holds.
    #[cold]
    pub(super) fn recover(&mut self) -> Result<(), CacheError> {
        if self.checkpoint().check_unchanged().is_err() {
            self.switch_files(false)?;
        }
        self.has_failed = false;
        Ok(())
    }

    fn switch_files(&mut self, accepts_other_values: bool) -> Result<(), CacheError> {
        let fresh = self.checkpoint().reopen()?;
        let fingerprint = fresh.fingerprint()?;
        if fingerprint != self.fingerprint && !accepts_other_values {
            let cause = "its weights were changed since the checkpoint was opened: load the rest of \
                the model again, and call reopen()";
            return Err(CheckpointError::new(fresh.path(), cause).into());
        }
        self.clear();
        self.look_ahead = LookAhead::new(&fresh);
        (self.slots.checkpoint, self.fingerprint, self.has_failed) =
            (Arc::new(fresh), fingerprint, false);
        Ok(())
    }

    /// Like dropping it, but its own pages are freed even if [`Self::memory`] is still held.
    pub fn close(self) {
        self.slots.close();
    }

    /// How far all parts of an expert have come.
    pub(super) fn status(&mut self, resident: Resident) -> Status {
        self.slots.status(resident, 0..self.slots.layout.places[resident.layer].len())
    }

    /// Whether the pool still has an expert in this slot.
    pub(super) fn is_placed(&self, Resident { layer, expert, slot }: Resident) -> bool {
        self.pool.slot_map()[layer * self.pool.settings().num_experts + expert] == slot as i32
    }

    /// Takes an expert out of the pool and out of its slot.
    pub(super) fn evict(&mut self, resident: Resident) {
        self.pool.release(resident.layer, resident.expert);
        self.slots.clear(resident);
    }
}

pub(super) fn new_pool(
    layout: &Layout,
    experts: usize,
    policy: PolicyKind,
    learned: &Learned,
) -> Result<Pool, CacheError> {
    let slots = placement::Slots::Shared(layout.slots.iter().sum());
    let settings =
        PoolSettings { policy, ..PoolSettings::new(layout.places.len(), experts, slots) };
    Ok(Pool::grouped(settings, &layout.group_of, &layout.slots, learned)?)
}
