//! A low-precision copy of a layer's router, for look-ahead. It only predicts: the engine's own
//! router decides the routing.

use fearless_simd::Simd;
use fearless_simd_macros::simd;
use half::{bf16, f16};

use crate::checkpoint::{Checkpoint, Tensor};
use crate::placement::Isa;
use crate::placement::isa::with_simd;

/// Partial sums of a dot product, enough for the compiler to keep several vectors busy.
const LANES: usize = 32;

pub(super) struct Router {
    /// `[experts, width]`, as the bits of bfloat16: half the memory, and half the time to read it.
    weights: Vec<u16>,
    width: usize,
    /// By expert, or empty.
    bias: Vec<f32>,
    selection_bias: Vec<f32>,
}

impl Router {
    pub fn read(checkpoint: &Checkpoint, layer: usize) -> Option<Self> {
        let tensors = checkpoint.router(layer)?;
        let optional = |tensor: Option<&Tensor>| {
            tensor.map_or(Some(Vec::new()), |tensor| floats(checkpoint, tensor))
        };
        let weights = floats(checkpoint, tensors.weight)?;
        Some(Self {
            weights: weights.iter().map(|&weight| bf16::from_f32(weight).to_bits()).collect(),
            width: tensors.weight.shape[1],
            bias: optional(tensors.bias)?,
            selection_bias: optional(tensors.selection_bias)?,
        })
    }

    /// The distinct experts in the `top_k` of any row of `hidden`, each with its best rank, sorted
    /// by rank.
    pub fn rank(&self, hidden: &[f32], top_k: usize) -> Vec<(usize, usize)> {
        let mut ranked = Vec::new();
        for row in hidden.chunks_exact(self.width) {
            let mut scores = with_simd!(Isa::detect(), simd => self.scores(simd, row));
            scores.retain(|(score, _)| score.is_finite());
            scores.sort_unstable_by(|a, b| b.0.total_cmp(&a.0));
            ranked.extend(scores.iter().map(|&(_, expert)| expert).zip(0..top_k));
        }
        ranked.sort_unstable();
        ranked.dedup_by_key(|&mut (expert, _)| expert);
        ranked.sort_by_key(|&(_, rank)| rank);
        ranked
    }

    #[simd]
    fn scores<S: Simd>(&self, _: S, row: &[f32]) -> Vec<(f32, usize)> {
        let mut scores = Vec::with_capacity(self.weights.len() / self.width);
        for (expert, weights) in self.weights.chunks_exact(self.width).enumerate() {
            let logit = dot(weights, row) + self.bias.get(expert).unwrap_or(&0.0);
            let biased =
                self.selection_bias.get(expert).map(|bias| 1.0 / (1.0 + (-logit).exp()) + bias);
            scores.push((biased.unwrap_or(logit), expert));
        }
        scores
    }
}

#[inline(always)]
fn dot(weights: &[u16], row: &[f32]) -> f32 {
    let product = |(&weight, value): (&u16, &f32)| f32::from_bits(u32::from(weight) << 16) * value;
    let ((weights, odd_weights), (values, odd_values)) =
        (weights.as_chunks::<LANES>(), row.as_chunks::<LANES>());
    let mut sums = [0.0; LANES];
    for (weights, values) in weights.iter().zip(values) {
        for lane in 0..LANES {
            sums[lane] += product((&weights[lane], &values[lane]));
        }
    }
    sums.iter().sum::<f32>() + odd_weights.iter().zip(odd_values).map(product).sum::<f32>()
}

fn floats(checkpoint: &Checkpoint, tensor: &Tensor) -> Option<Vec<f32>> {
    let mut bytes = vec![0; tensor.bytes as usize];
    checkpoint.source(tensor.shard, true).read(tensor.offset, &mut bytes).ok()?;
    let halves = bytes.as_chunks().0.iter().copied();
    Some(match tensor.encoding.dtype {
        "bfloat16" => halves.map(|half| bf16::from_le_bytes(half).to_f32()).collect(),
        "float16" => halves.map(|half| f16::from_le_bytes(half).to_f32()).collect(),
        _ => bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect(),
    })
}
