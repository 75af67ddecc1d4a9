//! Identifies a layer's router tensors by their names and shapes, for any model family.

use super::naming::Numbered;
use super::tensor::Tensor;

/// The tensors that turn a layer's input into a score for each expert.
#[derive(Clone, Copy)]
pub(crate) struct RouterTensors<'a> {
    /// `[experts, hidden size]`.
    pub weight: &'a Tensor,
    /// `[experts]`, added to the logits.
    pub bias: Option<&'a Tensor>,
    /// `[experts]`, added after a sigmoid, as in DeepSeek-V3.
    pub selection_bias: Option<&'a Tensor>,
}

impl<'a> RouterTensors<'a> {
    /// Finds the router of the layer that the `expert` tensor is in. `tensors` must be sorted by
    /// name. Returns `None` if the router is quantised, or if several tensors match.
    pub(super) fn find(tensors: &'a [Tensor], expert: &Tensor, experts: usize) -> Option<Self> {
        let prefix = expert.name.strip_suffix(Numbered::parse(&expert.name)?.after)?;
        let first = tensors.partition_point(|tensor| tensor.name.as_str() < prefix);
        let layer = tensors[first..].iter().take_while(|tensor| tensor.name.starts_with(prefix));
        let only = |rank: usize, is_named: fn(&str) -> bool| {
            let mut found = layer.clone().filter(|Tensor { name, encoding, shape, .. }| {
                (shape.len(), shape.first()) == (rank, Some(&experts))
                    && ["float32", "float16", "bfloat16"].contains(&encoding.dtype)
                    && is_named(&name[prefix.len()..])
            });
            found.next().filter(|_| found.next().is_none())
        };
        Some(Self {
            weight: only(2, |name| is_router(name) && name.ends_with("weight"))?,
            bias: only(1, |name| is_router(name) && name.rsplit('.').next() == Some("bias")),
            selection_bias: only(1, |name| {
                ["score_correction_bias", "expert_bias", "exp_probs_b"]
                    .iter()
                    .any(|end| name.contains(end))
            }),
        })
    }
}

fn is_router(name: &str) -> bool {
    name.split('.').any(|segment| matches!(segment, "gate" | "router" | "ffn_gate_inp"))
        && !["attn", "experts", "shared"].iter().any(|word| name.contains(word))
}
