//! The counters of a replay, and their accumulation step by step.

use std::collections::HashSet;

/// The totals of a replay after its warm-up, summed over layers. The `prompt` fields count steps
/// with no decode token. All others count decode steps, which have at least one. A miss is an
/// expert that was loaded or left unplaced.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(default)]
pub struct ReplayResult {
    /// Decode tokens.
    pub tokens: u64,
    /// Routed experts that were already in a slot.
    pub hits: u64,
    /// Routed experts that were loaded.
    pub loads: u64,
    /// Routed experts left without a slot.
    pub unplaced: u64,
    /// Decode tokens whose step had only hits.
    pub stall_free: u64,
    /// Misses that the [lower tier](crate::replay::Replay::above) did not hold either.
    pub lower_misses: u64,
    /// Loads into slots that were still empty.
    pub cold_loads: u64,
    /// Decode steps.
    pub steps: u64,
    /// The median number of misses in a decode step.
    pub median_step_misses: u64,
    /// The 99th percentile of the number of misses in a decode step.
    pub p99_step_misses: u64,
    /// Prompts that ran in steps with no decode token.
    pub prompts: u64,
    /// The tokens of the steps with no decode token.
    pub prompt_tokens: u64,
    /// The misses of the steps with no decode token.
    pub prompt_misses: u64,
}

impl ReplayResult {
    /// Loads per decode token.
    pub fn loads_per_token(&self) -> f64 {
        ratio(self.loads, self.tokens)
    }

    /// Loads and unplaced experts per decode token.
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

/// What one step did, summed over layers.
#[derive(Clone, Copy, Default)]
pub(super) struct StepCounts {
    pub hits: u64,
    pub loads: u64,
    pub evicted: u64,
    pub unplaced: u64,
    pub lower_misses: u64,
}

/// Accumulates the counts of steps into a [`ReplayResult`].
#[derive(Default)]
pub(super) struct Tally {
    totals: ReplayResult,
    /// The decode tokens of warm-up that remain before steps are counted.
    pub warmup_tokens: u64,
    /// A histogram: the number of decode steps, by their number of misses.
    steps_by_misses: Vec<u64>,
    /// Requests whose latest token was a prompt token. Their prompt may continue in a later step.
    in_prompt: HashSet<i64>,
}

impl Tally {
    /// Adds a step whose tokens have these `requests` and `prefill` flags.
    pub fn add(&mut self, step: StepCounts, requests: &[i64], prefill: &[bool]) {
        let (mut tokens, mut prompts) = (0, 0);
        for (request, &is_prefill) in requests.iter().zip(prefill) {
            if is_prefill {
                prompts += u64::from(self.in_prompt.insert(*request));
            } else {
                tokens += 1;
                if !self.in_prompt.is_empty() {
                    self.in_prompt.remove(request);
                }
            }
        }
        if self.warmup_tokens > 0 {
            self.warmup_tokens = self.warmup_tokens.saturating_sub(tokens);
            return;
        }
        let (totals, misses) = (&mut self.totals, step.loads + step.unplaced);
        if tokens == 0 {
            totals.prompts += prompts;
            totals.prompt_tokens += prefill.len() as u64;
            totals.prompt_misses += misses;
            return;
        }
        totals.steps += 1;
        totals.tokens += tokens;
        totals.hits += step.hits;
        totals.loads += step.loads;
        totals.cold_loads += step.loads.saturating_sub(step.evicted);
        totals.unplaced += step.unplaced;
        totals.lower_misses += step.lower_misses;
        totals.stall_free += if misses == 0 { tokens } else { 0 };
        if self.steps_by_misses.len() <= misses as usize {
            self.steps_by_misses.resize(misses as usize + 1, 0);
        }
        self.steps_by_misses[misses as usize] += 1;
    }

    pub fn result(&self) -> ReplayResult {
        let percentile = |percent: u64| {
            let (rank, mut seen) = ((self.totals.steps * percent).div_ceil(100), 0);
            let reaches = |steps: &u64| {
                seen += steps;
                seen >= rank
            };
            self.steps_by_misses.iter().position(reaches).unwrap_or(0) as u64
        };
        let (median_step_misses, p99_step_misses) = (percentile(50), percentile(99));
        ReplayResult { median_step_misses, p99_step_misses, ..self.totals }
    }
}
