//! The caller's loads, as the integers that the search works on.
//!
//! Integers make every comparison exact, so all machines choose the same layout.

use super::error::BalanceError;

/// What the weights of a layer add up to. A few such sums still fit in an `i32`.
const TOTAL_WEIGHT: f64 = (1 << 27) as f64;
/// More steps than this are merged with those that they resemble.
pub(super) const MAX_PATTERNS: usize = 16;

/// A number that loads may be given in.
pub trait Load: Copy + Sync {
    /// The nearest `f64`.
    fn to_f64(self) -> f64;
}

macro_rules! impl_load {
    ($($number:ty),*) => {$(
        impl Load for $number {
            #[allow(clippy::cast_lossless, reason = "one macro serves all types")]
            fn to_f64(self) -> f64 {
                self as f64
            }
        }
    )*};
}
impl_load!(f32, f64, i32, i64);

/// How much work each expert got.
#[derive(Clone, Copy, Debug)]
pub struct Loads<'a, T> {
    values: &'a [T],
    pub(super) layers: usize,
    pub(super) experts: usize,
}

impl<'a, T: Load> Loads<'a, T> {
    /// `values` is `[layers, experts]` or `[steps, layers, experts]`, in C order.
    pub fn new(values: &'a [T], shape: &[usize]) -> Result<Self, BalanceError> {
        let len = shape.iter().try_fold(1_usize, |len, &size| len.checked_mul(size));
        match *shape {
            [layers, experts] | [_, layers, experts]
                if len == Some(values.len()) && !values.is_empty() =>
            {
                Ok(Self { values, layers, experts })
            }
            _ => Err(BalanceError::LoadsShape(shape.to_vec())),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.values.len()
    }

    pub(super) fn layer(&self, layer: usize) -> Result<LayerLoads, BalanceError> {
        let rows = self.values.chunks_exact(self.experts).skip(layer).step_by(self.layers);
        let mut steps = Vec::new();
        let mut is_huge = false;
        for row in rows {
            // These folds have no early exit, so that they are vectorised.
            let any =
                |test: fn(f64) -> bool| row.iter().fold(false, |any, x| any | test(x.to_f64()));
            if any(|value| !(0.0..=1e150).contains(&value)) {
                let values = row.iter().map(|value| value.to_f64());
                if let Some((expert, value)) =
                    values.enumerate().find(|(_, value)| !(0.0..=f64::MAX).contains(value))
                {
                    return Err(BalanceError::Load { layer, expert, value });
                }
                is_huge = true;
            }
            if any(|value| value > 0.0) {
                steps.push(row);
            }
        }
        // Loads near the largest float would overflow when added.
        let scale = if is_huge { 1e-160 } else { 1.0 };
        Ok(LayerLoads::new(&steps, self.experts, scale))
    }
}

/// One layer's loads.
pub(super) struct LayerLoads {
    /// Each expert's part of the load of all steps.
    pub fractions: Vec<f64>,
    /// The same, as parts of [`TOTAL_WEIGHT`].
    pub weights: Vec<i32>,
    /// The weights divided among kinds of steps, or nothing if there is only one step.
    pub patterns: Vec<Vec<i32>>,
}

impl LayerLoads {
    /// `steps` are those with any load.
    fn new<T: Load>(steps: &[&[T]], experts: usize, scale: f64) -> Self {
        let add = |sums: &mut [f64], step: &[T]| {
            sums.iter_mut().zip(step).for_each(|(sum, load)| *sum += load.to_f64() * scale);
        };
        let mut sums = vec![0.0; experts];
        for step in steps {
            add(&mut sums, step);
        }
        let total = if steps.is_empty() { 1.0 } else { sums.iter().sum::<f64>() };
        let to_weights =
            |sums: &[f64]| sums.iter().map(|sum| (sum / total * TOTAL_WEIGHT) as i32).collect();

        let mut patterns: Vec<Vec<i32>> = Vec::new();
        if steps.len() > 1 {
            let mut merged = vec![vec![0.0; experts]; steps.len().min(MAX_PATTERNS)];
            for (step, pattern) in steps.iter().zip(group_by_likeness(steps, scale, total)) {
                add(&mut merged[pattern], step);
            }
            patterns.extend(merged.iter().map(|sums| to_weights(sums)));
            patterns.retain(|weights| weights.iter().any(|&weight| weight > 0));
        }
        let fractions = sums.iter().map(|sum| sum / total).collect();
        Self { fractions, weights: to_weights(&sums), patterns }
    }
}

/// A pattern for each step. Evenly spaced steps are the samples, and every step joins the sample
/// with the greatest cosine similarity. Merging neighbours instead would hide phases that alternate.
fn group_by_likeness<T: Load>(steps: &[&[T]], scale: f64, total: f64) -> Vec<usize> {
    if steps.len() <= MAX_PATTERNS {
        return (0..steps.len()).collect();
    }
    let inverse = 1.0 / total.max(f64::MIN_POSITIVE);
    let fraction = |load: &T| load.to_f64() * scale * inverse;
    let mut samples = vec![[0.0_f32; MAX_PATTERNS]; steps[0].len()];
    for pattern in 0..MAX_PATTERNS {
        let step = steps[pattern * steps.len() / MAX_PATTERNS];
        let loads = || step.iter().map(fraction);
        let norm = loads().map(|load| load * load).sum::<f64>().sqrt().max(f64::MIN_POSITIVE);
        for (sample, load) in samples.iter_mut().zip(loads()) {
            sample[pattern] = (load / norm) as f32;
        }
    }
    let nearest = |step: &&[T]| {
        let mut products = [0.0_f32; MAX_PATTERNS];
        for (sample, load) in samples.iter().zip(*step) {
            let load = fraction(load) as f32;
            products.iter_mut().zip(sample).for_each(|(product, value)| *product += value * load);
        }
        (1..MAX_PATTERNS).fold(0, |best, at| if products[at] > products[best] { at } else { best })
    };
    steps.iter().map(nearest).collect()
}
