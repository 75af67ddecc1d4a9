//! The replay loop, and what it counts.

use std::ops::Range;

use super::Trace;
use super::class_lru::ClassLru;
use super::optimal::Optimal;
use crate::config::wire_enum;
use crate::placement::{
    Call, PlacementError, PolicyKind, Pool, PoolSettings, Prefill, Routing, Slots, filled,
};

wire_enum! {
    /// A policy that only a replay has, to measure the others by.
    Yardstick as "yardstick" {
        /// llama.cpp's policy.
        ClassLru = "class-lru",
        /// Belady's rule, which knows the future.
        Optimal = "optimal",
    }
}

/// Totals over the decode steps of a replay, summed over layers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct ReplayResult {
    /// Decode tokens.
    pub tokens: u64,
    /// Routed experts that had a slot.
    pub hits: u64,
    /// Routed experts that were loaded.
    pub loads: u64,
    /// Routed experts left without a slot.
    pub unplaced: u64,
    /// Decode tokens whose step had only hits.
    pub stall_free: u64,
    /// Misses that the [lower tier](Replay::above) did not hold either.
    #[serde(default)]
    pub lower_misses: u64,
}

impl ReplayResult {
    /// Loads for each decode token.
    pub fn loads_per_token(&self) -> f64 {
        ratio(self.loads, self.tokens)
    }

    /// Loads and unplaced experts for each decode token.
    pub fn misses_per_token(&self) -> f64 {
        ratio(self.loads + self.unplaced, self.tokens)
    }

    /// The fraction of routed experts that were hits.
    pub fn hit_rate(&self) -> f64 {
        ratio(self.hits, self.hits + self.loads + self.unplaced)
    }

    /// The fraction of decode tokens whose step had only hits.
    pub fn stall_free_tokens(&self) -> f64 {
        ratio(self.stall_free, self.tokens)
    }
}

fn ratio(part: u64, whole: u64) -> f64 {
    if whole == 0 { 0.0 } else { part as f64 / whole as f64 }
}

/// A replay in progress: the decision of [`Pool::place`] for each step and layer.
pub struct Replay<'a> {
    trace: Trace<'a>,
    pool: Pool,
    lower: Option<Pool>,
    /// The first token not replayed yet.
    next: usize,
    result: ReplayResult,
    /// Room for one layer's ids of the largest step so far, and for the pool's copy of them.
    buffers: [Vec<i32>; 2],
}

impl<'a> Replay<'a> {
    /// Starts to replay `trace` through a new pool. A `yardstick` replaces the settings' policy.
    pub fn new(
        trace: Trace<'a>,
        settings: PoolSettings,
        yardstick: Option<Yardstick>,
    ) -> Result<Self, PlacementError> {
        let pool = match yardstick {
            None => Pool::new(settings),
            Some(Yardstick::ClassLru) => Pool::with_policy(settings, ClassLru::new),
            Some(Yardstick::Optimal) => {
                Pool::with_policy(settings, |table| Optimal::new(table, &trace))
            }
        }?;
        Ok(Self {
            trace,
            pool,
            lower: None,
            next: 0,
            result: ReplayResult::default(),
            buffers: [vec![], vec![]],
        })
    }

    /// Serves the pool's misses from an LRU of this many `slots`, as host memory serves a GPU's.
    pub fn above(mut self, slots: usize) -> Result<Self, PlacementError> {
        let (layers, experts) = (self.trace.layers, self.pool.settings().num_experts);
        let settings = PoolSettings::new(layers, experts, Slots::Shared(slots));
        self.lower = Some(Pool::new(PoolSettings { policy: PolicyKind::Lru, ..settings })?);
        Ok(self)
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
        Ok((self.next == self.trace.tokens()).then_some(self.result))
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
        let (mut hits, mut loads, mut unplaced, mut lower_misses) = (0, 0, 0, 0);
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
            hits += placement.hits as u64;
            loads += placement.loads.len() as u64;
            unplaced += placement.unplaced.len() as u64;
            if let Some(lower) = &mut self.lower {
                let loaded = placement.loads.iter().map(|&[_, expert, _]| expert);
                let missed: Vec<_> = loaded.chain(placement.unplaced.iter().copied()).collect();
                let shape = [missed.len()];
                let call = Call::decode(Routing::new(&missed[..], &shape));
                let held = lower.decide(layer, &call, None, &mut scratch[..missed.len()])?.hits;
                lower_misses += (missed.len() - held) as u64;
            }
        }

        let tokens = prefill.iter().filter(|&&prefill| !prefill).count() as u64;
        if tokens > 0 {
            self.result.tokens += tokens;
            self.result.hits += hits;
            self.result.loads += loads;
            self.result.unplaced += unplaced;
            self.result.lower_misses += lower_misses;
            self.result.stall_free += if loads + unplaced == 0 { tokens } else { 0 };
        }
        Ok(())
    }
}
