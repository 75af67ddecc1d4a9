//! A model's sizes from its configuration alone. Norms and most biases are too small to count.

use serde_json::Value;

use super::hints::Hints;
use super::mixer::Mixer;
use super::quantization::Quantization;
use super::section::{Config, HIDDEN, LAYERS, NUM_EXPERTS, TOP_K};
use crate::model::{Fault, MOST_LAYERS, ModelProfile, PART_ALIGNMENT, Storage, fail};

const WIDTH: &[&str] = &["intermediate_size", "ffn_hidden_size"];
const EXPERT_WIDTH: &[&str] = &[
    "moe_intermediate_size",
    "expert_intermediate_size",
    "expert_ffn_hidden_size",
    "intermediate_size",
];
const DENSE_WIDTH: &[&str] = &[
    "intermediate_size_mlp",
    "dense_intermediate_size",
    "first_dense_intermediate_size",
    "mlp_only_intermediate_size",
];
/// Some experts work in a narrower space than the rest of the model.
const EXPERT_HIDDEN: &[&str] = &["moe_latent_size", "moe_hidden_size"];
const SHARED_WIDTH: &[&str] = &[
    "shared_expert_intermediate_size",
    "moe_shared_expert_intermediate_size",
    "shared_intermediate_size",
    "share_expert_dim",
];
const SHARED_COUNT: &[&str] =
    &["n_shared_experts", "num_shared_experts", "num_shared_expert", "moe_num_shared_experts"];
/// Families whose published checkpoints hold all experts of a layer in one tensor.
const STACKED: &[&str] = &["gpt_oss", "llama4", "granitemoe", "qwen3_5", "qwen3_vl", "gemma4"];

pub(crate) fn estimate(json: &Value) -> Result<ModelProfile, Fault> {
    let (config, hints) = (Config::new(json), Hints::from_config(json));
    if hints.top_k.is_none() && hints.num_experts.is_none() && config.number(HIDDEN).is_some() {
        fail!("it describes a dense model: it has no routed experts to place");
    }
    let (num_experts, top_k) = (config.need(NUM_EXPERTS)?, config.need(TOP_K)?);
    let num_layers = config.need(LAYERS).map(|layers| layers as usize);
    let num_layers = num_layers.or_else(|fault| config.listed_layers().ok_or(fault))?;
    let mtp_layers = config.number(&["num_nextn_predict_layers", "mtp_num_hidden_layers"]);
    let mtp_layers = mtp_layers.map_or(0, |layers| layers as usize);
    if num_layers.saturating_add(mtp_layers) > MOST_LAYERS {
        fail!("it claims an absurd {num_layers} layers and {mtp_layers} MTP layers");
    }
    let hidden = config.need(HIDDEN)?;
    let model = Model { config, hidden, num_experts, quantization: Quantization::of(config)? };

    let (mut moe_layers, mut expert_bytes, mut layer_bytes) = (Vec::new(), Vec::new(), Vec::new());
    for layer in 0..num_layers {
        let is_moe = model.is_moe(layer);
        layer_bytes.push(model.layer(layer, &Mixer::of(config, layer)?, is_moe)?);
        if is_moe {
            moe_layers.push(layer);
            expert_bytes.push(model.expert(layer)?);
        }
    }
    if moe_layers.is_empty() {
        fail!("it describes a dense model: none of its layers has routed experts");
    }
    let (mtp_other, mtp_expert) = model.mtp(num_layers)?;
    let mtp_bytes = mtp_layers as f64 * (mtp_other + num_experts * mtp_expert);
    let total_bytes = model.embeddings()?
        + vision_tower(config, hidden)
        + layer_bytes.iter().sum::<f64>()
        + num_experts * expert_bytes.iter().sum::<f64>()
        + mtp_bytes;

    let whole = |sizes: Vec<f64>| sizes.into_iter().map(|bytes| bytes as u64).collect::<Vec<_>>();
    let expert_bytes = whole(expert_bytes);
    let largest = expert_bytes.iter().copied().max().unwrap_or(0);
    let is_stacked = STACKED.iter().any(|family| config.family().starts_with(family));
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
        storage: if is_stacked { Storage::Stacked } else { Storage::Numbered },
        estimated: true,
    };
    profile.check()?;
    Ok(profile)
}

struct Model<'a> {
    config: Config<'a>,
    hidden: f64,
    num_experts: f64,
    quantization: Quantization,
}

impl Model<'_> {
    fn is_moe(&self, layer: usize) -> bool {
        let config = self.config;
        if self.has_single_part_layers() {
            return config.layer_type(layer) == Some("moe");
        }
        if let Some(mark) = config.entry(&["mlp_layer_types", "moe_layer_freq"], layer) {
            return *mark != "dense" && *mark != 0;
        }
        let count = |keys: &[&str]| config.number(keys).map(|number| number as usize);
        let offset = config.get("expert_layer_offset").and_then(Value::as_u64).unwrap_or(0);
        let first = count(&["first_k_dense_replace", "num_dense_layers", "moe_layer_start_index"]);
        let step =
            count(&["decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval"]);
        let period = count(&["moe_layer_freq", "expert_layer_period"]);
        config.lists("moe_layers", layer).unwrap_or_else(|| {
            layer >= first.unwrap_or(0)
                && (layer + 1).is_multiple_of(step.unwrap_or(1))
                && (layer % period.unwrap_or(1)) as u64 == offset
                && config.lists("mlp_only_layers", layer) != Some(true)
        })
    }

    /// Nemotron's layers are a mixer or a feed-forward part, never both.
    fn has_single_part_layers(&self) -> bool {
        self.config.family().starts_with("nemotron")
    }

    /// A layer, without its routed experts.
    fn layer(&self, layer: usize, mixer: &Mixer, is_moe: bool) -> Result<f64, Fault> {
        let config = self.config;
        let matrices = mixer.matrices.iter();
        let mixing: f64 =
            matrices.map(|&(name, rows, columns)| self.matrix(layer, name, rows * columns)).sum();
        let dense = || {
            let own = config.number(DENSE_WIDTH);
            let width = own.map_or_else(|| config.need(WIDTH), Ok)?;
            Ok::<_, Fault>(self.feed_forward(layer, "mlp", self.hidden, width))
        };
        if !is_moe {
            let has_none = self.has_single_part_layers() && config.layer_type(layer) != Some("mlp");
            return Ok(mixing + if has_none { 0.0 } else { dense()? });
        }
        let is_llama4 = config.family().starts_with("llama4");
        let count = config.number(SHARED_COUNT).unwrap_or(f64::from(is_llama4));
        let width = config.number(SHARED_WIDTH).unwrap_or(count * config.need(EXPERT_WIDTH)?);
        let is_plural = config.number(SHARED_COUNT).is_some();
        let name = if is_plural { "mlp.shared_experts" } else { "mlp.shared_expert" };
        let shared = self.feed_forward(layer, name, self.hidden, width);
        // Gemma runs a dense part beside the experts.
        let beside = if config.is_set("enable_moe_block") { dense()? } else { 0.0 };
        let latent = 2.0 * config.number(EXPERT_HIDDEN).unwrap_or(0.0);
        let router = (self.num_experts + latent) * self.hidden * config.value_bytes();
        Ok(mixing + shared + beside + router)
    }

    fn expert(&self, layer: usize) -> Result<f64, Fault> {
        let width = self.config.need(EXPERT_WIDTH)?;
        let hidden = self.config.number(EXPERT_HIDDEN).unwrap_or(self.hidden);
        let biases = if self.config.family() == "gpt_oss" { 2.0 * width + hidden } else { 0.0 };
        let weights = self.feed_forward(layer, "mlp.experts.0", hidden, width);
        Ok(weights + biases * self.config.value_bytes())
    }

    /// An MTP layer without its routed experts, and one of those.
    fn mtp(&self, layer: usize) -> Result<(f64, f64), Fault> {
        let config = self.config;
        let block = self.layer(layer, &Mixer::attention(config, layer, None)?, true)?;
        // Those in DeepSeek's style are stored with their own embeddings and output head.
        let has_copies = config.number(&["num_nextn_predict_layers"]).is_some()
            || config.is_set("mtp_use_dedicated_embeddings");
        let vocabulary = if has_copies { config.need(&["vocab_size"])? } else { 0.0 };
        let ends = 2.0 * (self.hidden + vocabulary) * self.hidden * config.value_bytes();
        Ok((block + ends, self.expert(layer)?))
    }

    fn embeddings(&self) -> Result<f64, Fault> {
        let values = self.config.need(&["vocab_size"])? * self.hidden;
        let sections = [self.config.root, self.config.section];
        let is_tied = sections.iter().find_map(|section| section["tie_word_embeddings"].as_bool());
        let is_tied = is_tied.unwrap_or(false);
        let head = if is_tied { 0.0 } else { self.quantization.bytes("lm_head", values) };
        Ok(self.quantization.bytes("model.embed_tokens", values) + head)
    }

    fn feed_forward(&self, layer: usize, module: &str, hidden: f64, width: f64) -> f64 {
        let is_gated = self.config.get("mlp_hidden_act").is_none_or(|name| name != "relu2");
        let parts = &["gate_proj", "up_proj", "down_proj"][usize::from(!is_gated)..];
        parts
            .iter()
            .map(|part| self.matrix(layer, &format!("{module}.{part}"), hidden * width))
            .sum()
    }

    fn matrix(&self, layer: usize, name: &str, values: f64) -> f64 {
        self.quantization.bytes(&format!("model.layers.{layer}.{name}"), values).ceil()
    }
}

/// A multimodal model's image encoder, and its projection to the `text_width`. Neither is quantised.
fn vision_tower(config: Config<'_>, text_width: f64) -> f64 {
    let size = || {
        let vision = Config { section: config.root, ..config }.nested("vision_config")?;
        let (hidden, width) = (vision.number(HIDDEN)?, vision.number(WIDTH)?);
        let is_gated =
            ["gemma4", "glm", "pixtral"].iter().any(|name| vision.family().starts_with(name));
        let layer = hidden * (4.0 * hidden + if is_gated { 3.0 } else { 2.0 } * width);
        let merged = hidden * vision.number(&["spatial_merge_size"]).unwrap_or(1.0).powi(2);
        Some(
            vision.number(&["depth", "num_hidden_layers"])? * layer
                + merged * (merged + text_width),
        )
    };
    size().unwrap_or(0.0) * config.value_bytes()
}
