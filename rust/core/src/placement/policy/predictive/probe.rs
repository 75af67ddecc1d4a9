//! A linear probe for each layer: from the router's input to the error of the rest of the forecast.
//!
//! That input holds much of what the model knows about the next token. The probe's output is one
//! feature of the regression, which gives it no weight if the input turns out to be noise.

use fearless_simd::f32x16;
use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use super::Seen;
use super::horizon::HORIZON;
use super::math::{Floats, LANES, floats};
use super::regression::total;
use crate::placement::PlacementError;
use crate::placement::memory::{Zeroed, filled};
use crate::placement::snapshot::{SavedProbe, require};

/// Every call reads and writes all weights of its layer, so a wide input is folded: its value `i`
/// is added to input `i % inputs`.
const MAX_WEIGHTS: usize = 1 << 16;
const MAX_INPUTS: usize = 1024;
/// A larger model gets no probes.
const MAX_LAYERS: usize = 128;
const MAX_EXPERTS: usize = 1024;
/// The learning rate falls with the root of the count, but stays high enough to follow the traffic.
const FIRST_RATE: f32 = 0.43;
const RATE_DECAY: f32 = 0.001;
const MIN_RATE: f32 = 0.1;
/// A call's share in each input's mean and variance.
const SHARE: f32 = 0.002;
/// An input counts as at most this many standard deviations from its mean.
const MAX_DEVIATION: f32 = 8.0;
/// A call's input is ignored if any value is larger, or is not a number.
const MAX_VALUE: f32 = 1e9;
const MIN_VARIANCE: f32 = 1e-12;
/// A saved weight is a whole number of these.
const SAVED_UNIT: f32 = 1.0 / 128.0;

struct Probe {
    /// `[experts / 16, inputs]`.
    weights: Zeroed<Floats>,
    /// Inputs taken so far.
    count: u64,
    /// These and `variances` are by input.
    means: Vec<Floats>,
    variances: Vec<Floats>,
    /// The decode calls that wait for their outcomes, each at its number modulo [`HORIZON`].
    calls: [Option<u64>; HORIZON],
    /// `[HORIZON, inputs / 16]`: their standardised inputs.
    inputs: Zeroed<Floats>,
    /// `[HORIZON, experts / 16]`: the soonness that was forecast for them.
    expectations: Zeroed<Floats>,
}

pub struct Probes {
    layers: usize,
    /// Vectors of experts in a layer.
    width: usize,
    /// Vectors of inputs; 0 if the model is too large.
    height: usize,
    /// Empty until the first input comes.
    by_layer: Vec<Probe>,
    /// Scratch: the current input.
    input: Vec<Floats>,
}

impl Probes {
    pub fn new(layers: usize, experts: usize) -> Self {
        let width = experts.div_ceil(LANES);
        let fits = layers <= MAX_LAYERS && experts <= MAX_EXPERTS;
        let height = if fits { (MAX_WEIGHTS / (width * LANES)).min(MAX_INPUTS) / LANES } else { 0 };
        Self { layers, width, height, by_layer: Vec::new(), input: Vec::new() }
    }

    #[cold]
    fn allocate(&mut self) -> Result<(), PlacementError> {
        let Self { width, height, .. } = *self;
        let probe = |_| {
            Ok(Probe {
                weights: Zeroed::new(width * height * LANES)?,
                count: 0,
                means: filled([0.0; LANES], height)?,
                variances: filled([MIN_VARIANCE; LANES], height)?,
                calls: [None; HORIZON],
                inputs: Zeroed::new(HORIZON * height)?,
                expectations: Zeroed::new(HORIZON * width)?,
            })
        };
        self.input = filled([0.0; LANES], height)?;
        self.by_layer = (0..self.layers).map(probe).collect::<Result<_, _>>()?;
        Ok(())
    }

    /// Learns from the `outcomes` of the layer's decode call [`HORIZON`] before this `call`, and writes
    /// `hints` for this one. Returns where to put its forecast, or `None` if the input is of no use.
    #[simd]
    pub fn consult<S: Simd>(
        &mut self,
        simd: S,
        seen: &Seen<'_>,
        call: u64,
        outcomes: impl Iterator<Item = Floats>,
        hints: &mut [Floats],
    ) -> Option<&mut [Floats]> {
        if self.height == 0
            || seen.hidden.iter().fold(false, |bad, x| bad | x.is_nan() | (x.abs() > MAX_VALUE))
        {
            return None;
        }
        if self.by_layer.is_empty() {
            self.allocate().ok()?;
        }
        let (probe, input) = (&mut self.by_layer[seen.layer], self.input.as_mut_slice());
        fold(seen.hidden, seen.last_rows(usize::MAX).len(), input.as_flattened_mut());
        probe.standardise(simd, input);

        let at = (call % HORIZON as u64) as usize;
        let is_due = probe.calls[at].replace(call).is_some_and(|old| old + HORIZON as u64 == call);
        let rate = FIRST_RATE / (1.0 + probe.count as f32 * RATE_DECAY).sqrt();
        let rate = if is_due { rate.max(MIN_RATE) } else { 0.0 };
        let old_input = &mut probe.inputs[at * self.height..][..self.height];
        let expectations = &mut probe.expectations[at * self.width..][..self.width];
        let columns = probe.weights.chunks_exact_mut(self.height * LANES);
        for ((weights, hints), (outcomes, expected)) in
            columns.zip(hints).zip(outcomes.zip(&*expectations))
        {
            let step = (floats(simd, &outcomes) - floats(simd, expected)) * rate;
            let mut sums = [f32x16::splat(simd, 0.0); 4];
            let inputs = old_input
                .as_flattened()
                .as_chunks::<4>()
                .0
                .iter()
                .zip(input.as_flattened().as_chunks::<4>().0);
            for (weights, (old, new)) in weights.as_chunks_mut::<4>().0.iter_mut().zip(inputs) {
                for j in 0..4 {
                    let weight = floats(simd, &weights[j]) + step * old[j];
                    weight.store_array(&mut weights[j]);
                    sums[j] += weight * new[j];
                }
            }
            ((sums[0] + sums[1]) + (sums[2] + sums[3])).store_array(hints);
        }
        old_input.copy_from_slice(input);
        Some(expectations)
    }

    /// By layer, or empty if no input has come. One that has had fewer than `least` is blank.
    pub fn export(&self, least: u64) -> Vec<SavedProbe> {
        let saved = |probe: &Probe| {
            let (inputs, weights) = (self.height * LANES, probe.weights.as_flattened().iter());
            if probe.count < least {
                let zeros = weights.map(|_| 0);
                return SavedProbe::pack(0, &vec![0.0; inputs], &vec![MIN_VARIANCE; inputs], zeros);
            }
            let (means, variances) = (probe.means.as_flattened(), probe.variances.as_flattened());
            let units = weights.map(|weight| (weight / SAVED_UNIT).round() as i16);
            SavedProbe::pack(probe.count, means, variances, units)
        };
        self.by_layer.iter().map(saved).collect()
    }

    /// Takes in what was exported. Probes of another size, from another version, are left out.
    pub fn import(&mut self, saved: &[SavedProbe]) -> Result<(), PlacementError> {
        let inputs = self.height * LANES;
        let saved =
            saved.iter().map(|saved| saved.unpacked(inputs)).collect::<Result<Vec<_>, _>>()?;
        let fits = |saved: &SavedProbe| {
            [saved.means.len(), saved.variances.len(), saved.weights.len()]
                == [inputs, inputs, inputs * self.width * LANES]
        };
        if inputs == 0 || saved.len() != self.layers || !saved.iter().all(fits) {
            return Ok(());
        }
        self.allocate()?;
        for (probe, saved) in self.by_layer.iter_mut().zip(&saved) {
            let is_sane = saved.means.iter().all(|mean| mean.abs() < 1e17)
                && saved.variances.iter().all(|variance| (MIN_VARIANCE..1e35).contains(variance));
            require(is_sane, "probes")?;
            probe.count = saved.count;
            probe.means.as_flattened_mut().copy_from_slice(&saved.means);
            probe.variances.as_flattened_mut().copy_from_slice(&saved.variances);
            for (weight, &units) in probe.weights.as_flattened_mut().iter_mut().zip(&saved.weights)
            {
                *weight = f32::from(units) * SAVED_UNIT;
            }
        }
        Ok(())
    }
}

/// Makes `input` the mean of the folded `rows` of `hidden`.
#[inline(always)]
fn fold(hidden: &[f32], rows: usize, input: &mut [f32]) {
    input.fill(0.0);
    let (inputs, share) = (input.len(), 1.0 / rows as f32);
    for part in hidden.chunks(hidden.len() / rows).flat_map(|row| row.chunks(inputs)) {
        for (sum, value) in input.iter_mut().zip(part) {
            *sum += value * share;
        }
    }
}

impl Probe {
    /// Gives each input zero mean and unit variance over the calls, and all together unit length.
    #[inline(always)]
    fn standardise<S: Simd>(&mut self, simd: S, input: &mut [Floats]) {
        self.count = self.count.saturating_add(1);
        let share = SHARE.max(1.0 / self.count as f32);
        // Once the variances are known, one wild input must not spoil them.
        let limit = if self.count > HORIZON as u64 { MAX_DEVIATION } else { f32::INFINITY };
        let mut squares = f32x16::splat(simd, 0.0);
        for ((input, means), variances) in
            input.iter_mut().zip(&mut self.means).zip(&mut self.variances)
        {
            let (mean, variance) = (floats(simd, means), floats(simd, variances));
            let reach = variance.sqrt() * limit;
            let deviation = (floats(simd, input) - mean).min(reach).max(-reach);
            let variance =
                (variance + (deviation * deviation - variance) * share).max(MIN_VARIANCE);
            (mean + deviation * share).store_array(means);
            variance.store_array(variances);
            let standard = deviation / variance.sqrt();
            standard.store_array(input);
            squares += standard * standard;
        }
        let scale = 1.0 / (total(squares) + 1.0).sqrt();
        for input in input {
            (floats(simd, input) * scale).store_array(input);
        }
    }
}
