//! The caller's loads, as the integers that the search works on.
//!
//! Integers make every comparison exact, so all machines choose the same layout.

use super::error::BalanceError;

/// What the weights of a layer add up to. A few such sums still fit in an `i32`.
const TOTAL_WEIGHT: f64 = (1 << 27) as f64;
/// More steps than this are merged with those that they resemble.
pub(super) const MAX_PATTERNS: usize = 16;
/// Steps are compared on this many experts, so that a comparison costs no more than adding a step.
const COMPARED_EXPERTS: usize = 24;

/// A number that loads may be given in.
pub trait Load: Copy + Default + PartialOrd + Sync {
    /// The nearest `f64`.
    fn to_f64(self) -> f64;
}

macro_rules! impl_load {
    ($($number:ty),*) => {$(
        impl Load for $number {
            #[allow(clippy::cast_lossless, reason = "one macro serves all types")]
            #[inline]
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
        let steps: Vec<_> = rows.filter(|row| row.iter().any(|x| x.to_f64() != 0.0)).collect();
        let (mut merged, has_negative) = merge(&steps, 1.0);
        // A load that is not finite shows in its sum, so a good window is read only once.
        if has_negative || !merged.iter().flatten().all(|&sum| sum <= 1e150) {
            let mut loads =
                steps.iter().flat_map(|step| step.iter().map(|x| x.to_f64()).enumerate());
            if let Some((expert, value)) = loads.find(|(_, x)| !(0.0..=f64::MAX).contains(x)) {
                return Err(BalanceError::Load { layer, expert, value });
            }
            // Loads near the largest float overflow when they are added.
            (merged, _) = merge(&steps, 1e-160);
        }
        Ok(LayerLoads::new(&merged, self.experts))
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
    /// `merged` has the summed loads of each kind of step.
    fn new(merged: &[Vec<f64>], experts: usize) -> Self {
        let mut sums = vec![0.0; experts];
        for pattern in merged {
            sums.iter_mut().zip(pattern).for_each(|(sum, load)| *sum += load);
        }
        let total = if merged.is_empty() { 1.0 } else { sums.iter().sum::<f64>() };
        let to_weights =
            |sums: &[f64]| sums.iter().map(|sum| (sum / total * TOTAL_WEIGHT) as i32).collect();

        let mut patterns: Vec<Vec<i32>> = Vec::new();
        if merged.len() > 1 {
            patterns.extend(merged.iter().map(|sums| to_weights(sums)));
            patterns.retain(|weights| weights.iter().any(|&weight| weight > 0));
        }
        let fractions = sums.iter().map(|sum| sum / total).collect();
        Self { fractions, weights: to_weights(&sums), patterns }
    }
}

/// The sums of `steps` times `scale`, for each kind of step, and whether any load is negative.
fn merge<T: Load>(steps: &[&[T]], scale: f64) -> (Vec<Vec<f64>>, bool) {
    let samples = (steps.len() > MAX_PATTERNS).then(|| Samples::new(steps, scale));
    let mut merged: Vec<_> =
        steps.iter().take(MAX_PATTERNS).map(|step| vec![0.0; step.len()]).collect();
    let mut has_negative = false;
    for (at, step) in steps.iter().enumerate() {
        // It has no early exit, so that it is vectorised, and it brings the step into the cache.
        has_negative |= step.iter().fold(false, |any, &load| any | (load < T::default()));
        let sums = &mut merged[samples.as_ref().map_or(at, |samples| samples.nearest(step, scale))];
        sums.iter_mut().zip(*step).for_each(|(sum, load)| *sum += load.to_f64() * scale);
    }
    (merged, has_negative)
}

/// Evenly spaced steps, one for each pattern. Every step joins the sample that it is most like, as
/// merging neighbours would hide phases that alternate.
struct Samples {
    /// The experts whose part of the load differs most between the samples.
    experts: Vec<usize>,
    /// By those experts: their load in each sample, scaled so that a sample's squares add up to 1.
    directions: Vec<[f64; MAX_PATTERNS]>,
}

impl Samples {
    fn new<T: Load>(steps: &[&[T]], scale: f64) -> Self {
        let mut parts = vec![[0.0; MAX_PATTERNS]; steps[0].len()];
        for pattern in 0..MAX_PATTERNS {
            let step = steps[pattern * steps.len() / MAX_PATTERNS];
            let loads = || step.iter().map(|load| load.to_f64() * scale);
            let total = loads().sum::<f64>().max(f64::MIN_POSITIVE);
            for (part, load) in parts.iter_mut().zip(loads()) {
                part[pattern] = load / total;
            }
        }
        let range = |part: &[f64; MAX_PATTERNS]| {
            part.iter().copied().fold(0.0, f64::max) - part.iter().copied().fold(1.0, f64::min)
        };
        let ranges: Vec<_> = parts.iter().map(range).collect();
        let mut experts: Vec<_> = (0..parts.len()).collect();
        experts.sort_by(|&a, &b| ranges[b].total_cmp(&ranges[a]));
        experts.truncate(COMPARED_EXPERTS);

        let mut directions: Vec<_> = experts.iter().map(|&expert| parts[expert]).collect();
        for pattern in 0..MAX_PATTERNS {
            let squares: f64 = directions.iter().map(|part| part[pattern] * part[pattern]).sum();
            let norm = squares.sqrt().max(f64::MIN_POSITIVE);
            for part in &mut directions {
                part[pattern] /= norm;
            }
        }
        Self { experts, directions }
    }

    /// The sample with the greatest cosine similarity. Of equal ones, the first.
    fn nearest<T: Load>(&self, step: &[T], scale: f64) -> usize {
        let mut products = [0.0; MAX_PATTERNS];
        for (&expert, values) in self.experts.iter().zip(&self.directions) {
            let load = step[expert].to_f64() * scale;
            products.iter_mut().zip(values).for_each(|(product, value)| *product += value * load);
        }
        (1..MAX_PATTERNS).fold(0, |best, at| if products[at] > products[best] { at } else { best })
    }
}
