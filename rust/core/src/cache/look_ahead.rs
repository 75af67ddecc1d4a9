//! Which of the next router's guesses are worth a read.
//!
//! A layer changes its input only a little, so the next layer's router can be tried on this layer's
//! input. A right guess moves a read into time when the disk would be idle. A wrong one costs a read
//! and an eviction. So a guess is followed if guesses of its rank have mostly been right, and the
//! more of the time goes to waiting for the disk, the surer it must be.

use std::time::{Duration, Instant};

use super::router::Router;
use super::schedule::Schedule;
use crate::checkpoint::Checkpoint;

/// Larger batches route to so many experts that guessing costs more than it tells.
const MAX_TOKENS: usize = 8;
/// The bounds on how often a rank must be right.
const PRECISION: (f32, f32) = (0.6, 0.95);
/// A guess's share in the precision of its rank.
const RATE: f32 = 1.0 / 32.0;
/// While nothing is followed, one call in this many still guesses, to notice a change. It is prime,
/// so that the layers take turns.
const TRIAL_INTERVAL: u64 = 17;
/// With fewer misses a call than this, guessing takes longer than the reads that it could hide.
const FEWEST_MISSES: f32 = 0.03;
/// The time spent waiting is measured over about this long.
const WINDOW: Duration = Duration::from_millis(250);

enum Copy {
    Unread,
    Read(Router),
    Unusable,
}

pub(super) struct LookAhead {
    hidden_size: Option<usize>,
    /// By layer. Each is read at its first use.
    routers: Vec<Copy>,
    /// By rank: the recent share of right guesses, among those that were not resident.
    precision: Vec<f32>,
    /// The layer of the latest guesses, and each one's expert and rank.
    guesses: (usize, Vec<(usize, usize)>),
    /// The recent average for a decode call, with the right guesses that were prefetched.
    misses: f32,
    /// The share of the latest window that went to waiting for reads.
    stall_share: f32,
    /// When this window began, and how long callers had waited by then.
    window: Option<(Instant, Duration)>,
    calls: u64,
    /// Whether the latest call is one to guess from.
    is_small: bool,
}

impl LookAhead {
    pub fn new(checkpoint: &Checkpoint) -> Self {
        let layers = 0..checkpoint.profile().moe_layers.len();
        let widths: Vec<_> =
            layers.map(|layer| Some(checkpoint.router(layer)?.weight.shape[1])).collect();
        let hidden_size = widths.iter().flatten().copied().find(|&width| width > 0);
        let copy = |&width: &Option<_>| {
            if width.is_some() && width == hidden_size { Copy::Unread } else { Copy::Unusable }
        };
        Self {
            hidden_size,
            routers: widths.iter().map(copy).collect(),
            precision: Vec::new(),
            guesses: (0, Vec::new()),
            misses: 1.0,
            stall_share: 0.0,
            window: None,
            calls: 0,
            is_small: false,
        }
    }

    pub fn hidden_size(&self) -> Option<usize> {
        self.hidden_size
    }

    /// A router that cannot be read is done without. If its file is at fault, demands will say so.
    pub fn router(&mut self, checkpoint: &Checkpoint, layer: usize) -> Option<&Router> {
        if let Copy::Unread = self.routers[layer] {
            self.routers[layer] =
                Router::read(checkpoint, layer).map_or(Copy::Unusable, Copy::Read);
        }
        match &self.routers[layer] {
            Copy::Read(router) => Some(router),
            _ => None,
        }
    }

    /// Takes in a call, and scores the guesses that were made for it.
    #[inline]
    pub fn observe(&mut self, layer: usize, call: &Schedule, tokens: usize, has_prompt: bool) {
        self.is_small = !has_prompt && (1..=MAX_TOKENS).contains(&tokens);
        if !self.is_small {
            (self.window, self.guesses.0) = (None, usize::MAX);
            return;
        }
        self.calls += 1;
        let mut misses = (call.visits.len() - call.hits) as f32;
        let is_guessed = self.guesses.0 == layer;
        for (expert, rank) in self.guesses.1.drain(..).filter(|_| is_guessed) {
            let found = call.visits.iter().position(|visit| visit.expert == expert);
            self.precision[rank] += (f32::from(found.is_some()) - self.precision[rank]) * RATE;
            misses += f32::from(found.is_some_and(|at| at < call.hits));
        }
        // The floor keeps it out of the subnormal numbers, which are slow.
        self.misses = (self.misses + (misses - self.misses) / 256.0).max(1e-6);
    }

    /// Whether to guess from the latest call.
    #[inline]
    pub fn is_due(&self) -> bool {
        let pays = || {
            self.precision.is_empty()
                || self.precision.iter().any(|&share| share >= self.threshold())
        };
        self.is_small
            && self.hidden_size.is_some()
            && self.misses >= FEWEST_MISSES
            && (self.calls.is_multiple_of(TRIAL_INTERVAL) || pays())
    }

    /// Of the `guesses` for a layer that are not resident, those to read. All will be scored.
    pub fn choose(
        &mut self,
        layer: usize,
        guesses: Vec<(usize, usize)>,
        waited: Duration,
    ) -> Vec<i32> {
        self.time_stalls(Instant::now(), waited);
        let ranks = guesses.iter().map(|&(_, rank)| rank + 1).max().unwrap_or(0);
        // A new rank starts in good standing, which a few wrong guesses end.
        self.precision.resize(ranks.max(self.precision.len()), 0.75);
        let pays = |&&(_, rank): &&(usize, usize)| self.precision[rank] >= self.threshold();
        let chosen = guesses.iter().filter(pays).map(|&(expert, _)| expert as i32).collect();
        self.guesses = (layer, guesses);
        chosen
    }

    fn threshold(&self) -> f32 {
        self.stall_share.midpoint(1.0).clamp(PRECISION.0, PRECISION.1)
    }

    fn time_stalls(&mut self, now: Instant, waited: Duration) {
        let (start, waited_before) = *self.window.get_or_insert((now, waited));
        if now - start >= WINDOW {
            let share = waited.saturating_sub(waited_before).div_duration_f32(now - start);
            self.stall_share = self.stall_share.midpoint(share);
            self.window = Some((now, waited));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_disk_leaves_only_the_surest_guesses() {
        let mut ahead = LookAhead::new(&crate::checkpoint::testing::model(&[64]).1);
        ahead.precision = vec![0.97, 0.8, 0.4];
        let guesses = vec![(5, 0), (6, 1), (7, 2)];
        assert_eq!(ahead.choose(1, guesses.clone(), Duration::ZERO), [5, 6]);
        let start = Instant::now();
        for second in (1..9).map(Duration::from_secs) {
            ahead.time_stalls(start + second, second.mul_f32(0.9));
        }
        ahead.window = None;
        assert_eq!(ahead.choose(1, guesses, Duration::ZERO), [5]);
    }
}
