//! From what is known of each expert to the number of steps until its next use.
//!
//! A logistic regression, shared by all layers and trained as calls arrive, predicts each expert's
//! *soonness*: `discount ^ (steps until its next use - 1)`. For an expert with a steady chance of
//! use, the odds against that are its expected wait times `1 - discount`.

use std::ops::Range;

use fearless_simd::f32x16;
use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use super::horizon::HORIZON;
use super::math::{Floats, LANES, Words, exp2, floats, log2, powers, to_words, words};
use super::recall::MOST_ROWS;
use super::{Seen, Table};
use crate::placement::PlacementError;
use crate::placement::memory::{Zeroed, filled};

/// A constant, use in this call, the fast and the slow average of use, and recall's odds.
const FEATURES: usize = 5;
const FIRST_WEIGHTS: [f32; FEATURES] = [0.0, 0.15, 0.2, 0.1, 0.65];
/// Steps stay large enough to follow a change of topic: old gradients fade within about 200.
const LEARNING_RATE: f32 = 0.2;
const FADE: f32 = 0.995;
/// A call's share in the averages of use: half-lives of about 8 and 230 calls.
const FAST: f32 = 0.08;
const SLOW: f32 = 0.003;

/// What one call says of each expert of its layer.
pub struct Evidence {
    prefill: bool,
    /// 1 if a decode call routes the expert; in a prefill, the share of tokens that do.
    used: Vec<Floats>,
    /// About the mean of `used`, and above zero.
    average: f32,
    /// One less the soonness that recall expects.
    pub unneeded: Vec<Floats>,
}

impl Evidence {
    pub fn new(experts: usize) -> Result<Self, PlacementError> {
        let vectors = || filled([0.0; LANES], experts.div_ceil(LANES));
        Ok(Self { prefill: false, used: vectors()?, average: 1.0, unneeded: vectors()? })
    }

    /// Starts afresh from a call that routes to some expert, with nothing recalled yet.
    #[inline(always)]
    pub fn read(&mut self, table: &Table, seen: &Seen<'_>) {
        self.prefill = seen.prefill.is_all();
        self.unneeded.fill([1.0; LANES]);
        let used = self.used.as_flattened_mut();
        used.fill(0.0);
        let in_use = if self.prefill {
            let rows = seen.last_rows(MOST_ROWS);
            for &id in &seen.ids[rows.start * seen.top_k..] {
                if let Some(used) = used.get_mut(id as usize) {
                    *used += 1.0;
                }
            }
            for used in used {
                *used = (*used / rows.len() as f32).min(1.0);
            }
            seen.top_k.min(table.experts)
        } else {
            for expert in table.experts_of(seen.layer, seen.keys) {
                used[expert] = 1.0;
            }
            seen.keys.len()
        };
        self.average = in_use as f32 / table.experts as f32;
    }
}

/// What is kept of 16 experts.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Usage {
    fast: Floats,
    slow: Floats,
    /// A bit for each of the layer's latest decode calls, the newest lowest.
    calls: Words,
}

#[derive(Clone, Copy, Default)]
struct Calls {
    all: u64,
    decode: u64,
}

pub struct Forecast {
    experts: usize,
    weights: [f32; FEATURES],
    /// Fading sums of the squared gradients, which scale each weight's steps.
    squares: [f32; FEATURES],
    /// By layer.
    calls: Vec<Calls>,
    /// `[layer, experts / 16]`.
    usage: Zeroed<Usage>,
    /// Shaped like `usage`: the features of one call in [`HORIZON`], until its outcome is known.
    samples: Zeroed<[Floats; FEATURES]>,
}

impl Forecast {
    pub fn new(layers: usize, experts: usize) -> Result<Self, PlacementError> {
        Ok(Self {
            experts,
            weights: FIRST_WEIGHTS,
            squares: [10.0; FEATURES],
            calls: filled(Calls::default(), layers)?,
            usage: Zeroed::new(layers * experts.div_ceil(LANES))?,
            samples: Zeroed::new(layers * experts.div_ceil(LANES))?,
        })
    }

    /// Takes in a call to `layer`, and writes each expert's expected wait in steps, beyond the next.
    #[simd]
    pub fn update<S: Simd>(
        &mut self,
        simd: S,
        layer: usize,
        evidence: &Evidence,
        discount: f32,
        waits: &mut [Floats],
    ) {
        let span = layer * waits.len()..(layer + 1) * waits.len();
        let calls = &mut self.calls[layer];
        calls.all += 1;
        calls.decode += u64::from(!evidence.prefill);
        // At first the averages are plain means.
        let [fast, slow] = [FAST, SLOW].map(|share| share.max(1.0 / calls.all as f32));
        // Layers take turns, so that no step does all the learning.
        let sampled =
            !evidence.prefill && (calls.decode + layer as u64).is_multiple_of(HORIZON as u64);
        let has_sample = calls.decode > HORIZON as u64;

        for (usage, used) in self.usage[span.clone()].iter_mut().zip(&evidence.used) {
            let used = floats(simd, used);
            blend(&mut usage.fast, used, fast);
            blend(&mut usage.slow, used, slow);
            if !evidence.prefill {
                ((words(simd, &usage.calls) << 1) | to_words(used)).store_array(&mut usage.calls);
            }
        }
        if sampled && has_sample {
            self.learn(simd, span.clone(), discount);
        }

        let (patience, relative) = (1.0 / (1.0 - discount), 1.0 / evidence.average);
        let kept = self.usage[span.clone()].iter().zip(&mut self.samples[span]).zip(waits);
        let told = evidence.used.iter().zip(&evidence.unneeded);
        for (((usage, sample), waits), (used, unneeded)) in kept.zip(told) {
            let unneeded = floats(simd, unneeded);
            let features = [
                f32x16::splat(simd, 1.0),
                floats(simd, used),
                log2(floats(simd, &usage.fast) * relative + 0.1),
                log2(floats(simd, &usage.slow) * relative + 0.1),
                log2((-unneeded + 1.01) / (unneeded + 0.01)),
            ];
            if sampled {
                for (stored, feature) in sample.iter_mut().zip(features) {
                    feature.store_array(stored);
                }
            }
            let mut new = odds_against(&self.weights, features) * patience;
            if evidence.prefill {
                // The harmonic mean: a prompt's needs join those of the requests that are decoding.
                let old = floats(simd, waits);
                new = old * new * 2.0 / (old + new);
            }
            new.store_array(waits);
        }
    }

    /// One step of gradient descent on a layer's sample, whose next [`HORIZON`] calls are known.
    #[simd]
    fn learn<S: Simd>(&mut self, simd: S, span: Range<usize>, discount: f32) {
        let (zero, one) = (f32x16::splat(simd, 0.0), f32x16::splat(simd, 1.0));
        let mut soonness = [0.0; HORIZON + 1];
        soonness[..HORIZON].copy_from_slice(&powers(discount));
        let mut gradients = [zero; FEATURES];
        let parts = self.usage[span.clone()].iter().zip(&self.samples[span]);
        for ((usage, sample), first) in parts.zip((0..).step_by(LANES)) {
            let mut features = [zero; FEATURES];
            for (feature, stored) in features.iter_mut().zip(sample) {
                *feature = floats(simd, stored);
            }
            let outcomes = usage.calls.map(|calls| soonness[calls.leading_zeros() as usize]);
            let mut errors =
                floats(simd, &outcomes) - one / (odds_against(&self.weights, features) + 1.0);
            errors.as_mut_slice()[(self.experts - first).min(LANES)..].fill(0.0);
            for (gradient, feature) in gradients.iter_mut().zip(features) {
                *gradient += errors * feature;
            }
        }
        for ((weight, square), lanes) in
            self.weights.iter_mut().zip(&mut self.squares).zip(gradients)
        {
            let gradient = lanes.iter().fold(0.0, |sum, lane| sum + lane);
            *square = (*square * FADE + gradient * gradient).max(1.0);
            *weight += LEARNING_RATE * gradient / square.sqrt();
        }
    }
}

/// Moves `mean` a `share` of the way to `new`, but not into the subnormal numbers, which are slow.
#[inline(always)]
fn blend<S: Simd>(mean: &mut Floats, new: f32x16<S>, share: f32) {
    let old = floats(new.simd, mean);
    (old + (new - old) * share).max(1e-9).store_array(mean);
}

#[inline(always)]
fn odds_against<S: Simd>(weights: &[f32; FEATURES], features: [f32x16<S>; FEATURES]) -> f32x16<S> {
    let mut sum = features[0] * -weights[0];
    for feature in 1..FEATURES {
        sum -= features[feature] * weights[feature];
    }
    exp2(sum)
}
