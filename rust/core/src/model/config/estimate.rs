//! Estimates a model's sizes from its configuration alone. Norms and most biases are too small to
//! count.

use serde_json::Value;

use super::families::{self, STACKED};
use super::hints::Hints;
use super::quantization::Rules;
use super::section::{Config, HIDDEN, LAYERS, NUM_EXPERTS, SeenKeys, TOP_K};
use super::weights::Weights;
use super::{dialects, towers, unknown_keys};
use crate::model::{
    Fault, MAX_LAYERS, MIN_LOOKUP_BYTES, ModelProfile, PART_ALIGNMENT, Quantization, Storage,
    Warning, WarningCode, dense, fail, listed,
};

/// Keys for the number of multi-token prediction (MTP) layers.
const MTP_LAYERS: &[&str] =
    &["num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers"];

pub(crate) fn estimate(json: &Value) -> Result<ModelProfile, Fault> {
    let (json, seen_keys) = (dialects::in_usual_keys(json), SeenKeys::default());
    let config = Config::new(&json, &seen_keys);
    let hints = Hints::read(config);
    if hints.top_k.is_none() && hints.num_experts.is_none() && config.number(HIDDEN).is_some() {
        return Err(dense("it describes a dense model: it has no routed experts to place"));
    }
    let (num_experts, top_k) = (config.need(NUM_EXPERTS)?, config.need(TOP_K)?);
    let num_layers = config.need(LAYERS).map(|layers| layers as usize);
    let num_layers = num_layers.or_else(|fault| config.listed_layers().ok_or(fault))?;
    let mtp_layers = config.number(MTP_LAYERS).map_or(0, |layers| layers as usize);
    if num_layers.saturating_add(mtp_layers) > MAX_LAYERS {
        fail!("it claims an absurd {num_layers} layers and {mtp_layers} MTP layers");
    }
    let (hidden, rules) = (config.need(HIDDEN)?, Rules::of(config)?);
    let weights = Weights { config, hidden, num_experts, rules: &rules };

    let moe_layers = hints.moe_layers;
    if moe_layers.is_empty() {
        return Err(dense("it describes a dense model: none of its layers has routed experts"));
    }
    let layer = |layer| weights.layer(layer, moe_layers.binary_search(&layer).is_ok());
    let layer_bytes = (0..num_layers).map(layer).collect::<Result<Vec<_>, _>>()?;
    let expert_bytes = moe_layers.iter().map(|&layer| weights.expert(layer));
    let expert_bytes = expert_bytes.collect::<Result<Vec<_>, _>>()?;
    let (mtp_other, mtp_expert) = weights.mtp(num_layers)?;
    let mtp_bytes = mtp_layers as f64 * (mtp_other + num_experts * mtp_expert);
    let (embeddings, tables) = (weights.embeddings()?, weights.tables(num_layers));
    let lookup_bytes = if tables > MIN_LOOKUP_BYTES as f64 { tables } else { 0.0 };
    let head = weights.own_head()?;
    let total_bytes = embeddings
        + head.unwrap_or(0.0)
        + tables
        + towers::parameter_count(config, hidden) * config.value_bytes()
        + layer_bytes.iter().sum::<f64>()
        + num_experts * expert_bytes.iter().sum::<f64>()
        + mtp_bytes;

    let whole = |sizes: Vec<f64>| sizes.into_iter().map(|bytes| bytes as u64).collect::<Vec<_>>();
    let expert_bytes = whole(expert_bytes);
    let largest = expert_bytes.iter().copied().max().unwrap_or(0);
    let profile = ModelProfile {
        moe_layers,
        num_experts: num_experts as usize,
        top_k: top_k as usize,
        num_layers,
        mtp_layers,
        total_bytes: total_bytes.ceil() as u64,
        expert_bytes,
        slot_bytes: largest.checked_next_multiple_of(PART_ALIGNMENT).unwrap_or(largest),
        layer_bytes: whole(layer_bytes),
        mtp_bytes: mtp_bytes as u64,
        mtp_expert_bytes: vec![mtp_expert as u64; mtp_layers],
        kv_layers: hints.kv_layers,
        max_context_tokens: hints.max_context_tokens,
        storage: if config.is_family(STACKED) { Storage::Stacked } else { Storage::Numbered },
        estimated: true,
        embedding_bytes: (embeddings + tables - lookup_bytes) as u64,
        head_bytes: head.unwrap_or(embeddings) as u64,
        lookup_bytes: lookup_bytes as u64,
        widths: None,
        identity_experts: hints.identity_experts,
        model_type: hints.model_type,
        quantization: hints.quantization,
        is_for_mlx: hints.quantization == Some(Quantization::Mlx),
        warnings: warnings(config, &rules),
    };
    profile.check()?;
    Ok(profile)
}

/// Warnings about the keys and rules that the estimate ignored, and about what it assumed.
fn warnings(config: Config<'_>, rules: &Rules) -> Vec<Warning> {
    let (model_type, dtype) = (config.family(), config.dtype());
    let mut keys = unknown_keys::unread(config);
    keys.retain(|key| unknown_keys::may_change_a_size(key) && !towers::is_tower(config, key));
    keys.extend((!["bfloat16", "float16", "float32"].contains(&dtype)).then_some("dtype"));
    let rules = rules.not_understood();
    let is_checked = model_type.is_empty() || families::is_checked(model_type);
    let causes = [
        (!keys.is_empty()).then(|| {
            (WarningCode::UnknownKeys, format!("these keys are not understood: {}", listed(keys)))
        }),
        (!rules.is_empty()).then(|| {
            let cause = format!("these quantisation rules are not understood: {}", listed(rules));
            (WarningCode::UnknownQuantization, cause)
        }),
        (!is_checked).then(|| {
            let cause = format!(
                "the model type {model_type:.80} is not known, so usual layers are assumed"
            );
            (WarningCode::UnknownModelType, cause)
        }),
    ];
    let warn = |(code, cause)| Warning { code, detail: format!("the sizes may be wrong: {cause}") };
    causes.into_iter().flatten().map(warn).collect()
}
