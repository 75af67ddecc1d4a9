//! The replay loop.

use std::ops::Range;

use super::Trace;
use super::class_lru::ClassLru;
use super::counts::{ReplayResult, StepCounts, Tally};
use super::optimal::Optimal;
use crate::config::wire_enum;
use crate::placement::{
    Call, PlacementError, PolicyKind, Pool, PoolSettings, Prefill, Routing, Slots, filled,
};

wire_enum! {
    /// A policy that exists only in replays, for comparison with the real ones.
    Baseline as "baseline" {
        /// llama.cpp's policy.
        ClassLru = "class-lru",
        /// Belady's algorithm, which knows the future.
        Optimal = "optimal",
    }
}

/// A replay in progress. It makes the decision of [`Pool::place`] for each step and layer.
pub struct Replay<'a> {
    trace: Trace<'a>,
    pool: Pool,
    lower: Option<Pool>,
    /// The first token not replayed yet.
    next: usize,
    tally: Tally,
    /// Scratch space for one layer's ids and the pool's copy of them, sized for the largest step so
    /// far.
    buffers: [Vec<i32>; 2],
}

impl<'a> Replay<'a> {
    /// Starts to replay `trace` through a new pool. A `baseline` replaces the settings' policy.
    pub fn new(
        trace: Trace<'a>,
        settings: PoolSettings,
        baseline: Option<Baseline>,
    ) -> Result<Self, PlacementError> {
        let pool = match baseline {
            None => Pool::new(settings),
            Some(Baseline::ClassLru) => Pool::with_policy(settings, ClassLru::new),
            Some(Baseline::Optimal) => {
                Pool::with_policy(settings, |table| Optimal::new(table, &trace))
            }
        }?;
        Ok(Self {
            trace,
            pool,
            lower: None,
            next: 0,
            tally: Tally::default(),
            buffers: [vec![], vec![]],
        })
    }

    /// Adds a lower tier: an LRU pool of this many `slots` that serves the main pool's misses, as
    /// host memory serves a GPU's.
    pub fn above(mut self, slots: usize) -> Result<Self, PlacementError> {
        let (layers, experts) = (self.trace.layers, self.pool.settings().num_experts);
        let settings = PoolSettings::new(layers, experts, Slots::Shared(slots));
        self.lower = Some(Pool::new(PoolSettings { policy: PolicyKind::Lru, ..settings })?);
        Ok(self)
    }

    /// Counts only the steps that start once this many decode `tokens` have been replayed.
    #[must_use]
    pub fn after_warmup(mut self, tokens: u64) -> Self {
        self.tally.warmup_tokens = tokens;
        self
    }

    /// Replays whole steps until about `ids` ids are done, so that the caller can stop or report in
    /// between. Returns the result once the trace has ended.
    #[inline(never)] // Inside its caller's loop it runs slower.
    pub fn advance(&mut self, ids: usize) -> Result<Option<ReplayResult>, PlacementError> {
        let tokens = ids / (self.trace.layers * self.trace.top_k).max(1);
        let pause = self.next.saturating_add(tokens);
        while self.next <= pause
            && let Some(step) = self.trace.step_at(self.next)
        {
            self.next = step.end;
            self.replay_step(step)?;
        }
        Ok((self.next == self.trace.tokens()).then(|| self.tally.result()))
    }

    fn replay_step(&mut self, step: Range<usize>) -> Result<(), PlacementError> {
        let trace = &self.trace;
        let shape = [step.len(), trace.top_k];
        let len = step.len() * trace.top_k;
        if self.buffers[0].len() < len {
            self.buffers = [filled(0, len)?, filled(0, len)?];
        }
        let [ids, scratch] = self.buffers.each_mut().map(|buffer| &mut buffer[..len]);
        let prefill = &trace.prefill[step.clone()];
        let phase =
            if prefill.contains(&true) { Prefill::Each(prefill) } else { Prefill::All(false) };
        let requests = Some(&trace.request[step.clone()]);
        let mut counts = StepCounts::default();
        for layer in 0..trace.layers {
            let ids = if step.len() == 1 {
                trace.row(step.start, layer)
            } else {
                for (token, row) in step.clone().zip(ids.chunks_mut(trace.top_k.max(1))) {
                    row.copy_from_slice(trace.row(token, layer));
                }
                &*ids
            };
            let call = Call { routing: Routing::new(ids, &shape), prefill: phase, requests };
            let placement = self.pool.decide(layer, &call, None, scratch)?;
            counts.hits += placement.hits as u64;
            counts.loads += placement.loads.len() as u64;
            counts.evicted += placement.evicted.len() as u64;
            counts.unplaced += placement.unplaced.len() as u64;
            if let Some(lower) = &mut self.lower {
                let loaded = placement.loads.iter().map(|&[_, expert, _]| expert);
                let missed: Vec<_> = loaded.chain(placement.unplaced.iter().copied()).collect();
                let shape = [missed.len()];
                let call = Call::decode(Routing::new(&missed[..], &shape));
                let held = lower.decide(layer, &call, None, &mut scratch[..missed.len()])?.hits;
                counts.lower_misses += (missed.len() - held) as u64;
            }
        }
        self.tally.add(counts, &trace.request[step], prefill);
        Ok(())
    }
}
