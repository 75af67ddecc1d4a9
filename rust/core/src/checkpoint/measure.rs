//! Computes a model's exact profile from the sizes of its tensors.

use std::collections::BTreeSet;

use super::catalog::Catalog;
use super::experts::{self, Experts, Part};
use super::naming;
use super::tensor::Tensor;
use crate::model::{
    Fault, MAX_LAYERS, ModelProfile, Quantization, Storage, Warning, WarningCode, Widths, fail,
    listed,
};
use crate::size::Size;

/// The exact profile of a `catalog`, and for each MoE layer, the parts of its experts. `top_k` is
/// used only if the files do not state it.
pub(super) fn measure(
    catalog: &Catalog,
    top_k: Option<usize>,
) -> Result<(ModelProfile, Vec<Vec<Part>>), Fault> {
    let Catalog { tensors, hints, is_gguf } = catalog;
    let Experts { count, layers, layer_totals, mtp, uncached } = Experts::find(tensors, hints)?;
    let Some(top_k) = hints.top_k.or(top_k) else {
        fail!(
            "nothing says how many experts a token uses: give top_k, or put a config.json with \
            num_experts_per_tok beside the weights"
        );
    };
    let numbered = layer_totals.keys().next_back().map_or(0, |last| last.saturating_add(1));
    let num_layers = hints.main_layers.unwrap_or(numbered);
    if num_layers > MAX_LAYERS {
        fail!("it claims an absurd {num_layers} layers");
    }
    let routed = |layer| layers.get(&layer).map_or(0, |parts| experts::size(parts) * count as u64);
    let layer_bytes = (0..num_layers)
        .map(|layer| layer_totals.get(&layer).map_or(0, |all| all.saturating_sub(routed(layer))))
        .collect();
    let (moe_layers, layouts): (Vec<_>, Vec<_>) = layers.into_iter().unzip();
    let storage = match layouts.iter().flatten().any(Part::is_stacked) {
        _ if *is_gguf => Storage::Gguf,
        true => Storage::Stacked,
        false => Storage::Numbered,
    };
    let size_of = |is_one: &dyn Fn(&str) -> bool| {
        experts::total(tensors.iter().filter(|tensor| is_one(&tensor.name)))
    };
    let is_lookup = experts::lookup_table_filter(tensors);
    let lookup_bytes = experts::total(tensors.iter().filter(|tensor| is_lookup(tensor)));
    let (embeddings, head) = (size_of(&naming::is_embedding), size_of(&naming::is_head));

    // GGUF's metadata does not say which layers are dense.
    let absent =
        hints.moe_layers.iter().filter(|layer| !is_gguf && !layer_totals.contains_key(layer));
    let absent = Some(listed(absent)).filter(|layers| !layers.is_empty()).map(|layers| Warning {
        code: WarningCode::TensorsMissing,
        detail: format!(
            "the sizes are of a part of the model: the files have no tensor of these layers of its \
            configuration: {layers}"
        ),
    });
    let uncached = || uncached.iter().map(|&index| &tensors[index]);
    let names: BTreeSet<_> = uncached().map(|tensor| naming::pattern(&tensor.name)).collect();
    let uncached = (!names.is_empty()).then(|| Warning {
        code: WarningCode::UncachedExperts,
        detail: format!(
            "{} of tensors look like routed experts, but are not cached, so an engine that uses \
            them keeps them all in memory: {}",
            Size(experts::total(uncached())),
            listed(names)
        ),
    });
    let profile = ModelProfile {
        moe_layers,
        num_experts: count,
        top_k,
        num_layers,
        mtp_layers: mtp.layers,
        total_bytes: experts::total(tensors.iter()),
        expert_bytes: layouts.iter().map(|parts| experts::size(parts)).collect(),
        slot_bytes: layouts.iter().flatten().map(experts::slot_end).max().unwrap_or(0),
        layer_bytes,
        mtp_bytes: mtp.bytes,
        mtp_expert_bytes: mtp.expert_bytes,
        kv_layers: hints.kv_layers.clone(),
        max_context_tokens: hints.max_context_tokens,
        storage,
        estimated: false,
        embedding_bytes: embeddings.saturating_add(size_of(&naming::is_table) - lookup_bytes),
        head_bytes: if head > 0 { head } else { embeddings },
        lookup_bytes,
        widths: is_gguf.then(|| widths(tensors, layouts.first()?)).flatten(),
        identity_experts: hints.identity_experts,
        model_type: hints.model_type.clone(),
        quantization: hints.quantization,
        is_for_mlx: hints.quantization == Some(Quantization::Mlx)
            || tensors.iter().any(|tensor| naming::is_of_mlx(&tensor.name)),
        warnings: hints.warnings.iter().cloned().chain(absent).chain(uncached).collect(),
    };
    profile.check()?;
    Ok((profile, layouts))
}

/// From the shapes of an expert's `parts` and of the embeddings, as GGUF names them.
fn widths(tensors: &[Tensor], parts: &[Part]) -> Option<Widths> {
    let down = parts.iter().find(|part| part.name.contains("down") && part.shape.len() == 2)?;
    let embeddings = tensors.iter().find(|tensor| naming::is_embedding(&tensor.name))?;
    let length = |shape: &[usize], axis: usize| u32::try_from(*shape.get(axis)?).ok();
    Some(Widths {
        hidden: length(&down.shape, 0)?,
        expert: length(&down.shape, 1)?,
        vocabulary: length(&embeddings.shape, 0)?,
    })
}
