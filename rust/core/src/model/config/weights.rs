//! The size of each part of a language model, from its configuration.

use serde_json::Value;

use super::families::{DENSE_BESIDE_EXPERTS, ONE_SHARED_EXPERT, TIED, UNGATED};
use super::mixer::Mixer;
use super::quantization::Rules;
use super::section::{Config, WIDTH};
use crate::model::Fault;

const EXPERT_WIDTH: &[&str] = &[
    "moe_intermediate_size",
    "expert_intermediate_size",
    "expert_ffn_hidden_size",
    "intermediate_size",
    "ffn_hidden_size",
];
const DENSE_WIDTH: &[&str] = &[
    "intermediate_size_mlp",
    "dense_intermediate_size",
    "first_dense_intermediate_size",
    "mlp_only_intermediate_size",
    "prefix_dense_intermediate_size",
];
/// Keys for the experts' input width, in models where it is narrower than the hidden size.
const EXPERT_HIDDEN: &[&str] = &["moe_latent_size", "moe_hidden_size", "routed_expert_hidden_size"];
const SHARED_WIDTH: &[&str] = &[
    "shared_expert_intermediate_size",
    "moe_shared_expert_intermediate_size",
    "shared_intermediate_size",
    "share_expert_dim",
    "shared_experts_intermediate_size",
];
const SHARED_COUNT: &[&str] =
    &["n_shared_experts", "num_shared_experts", "num_shared_expert", "moe_num_shared_experts"];
const FIRST_MOE_LAYER: &[&str] =
    &["first_k_dense_replace", "num_dense_layers", "num_dense_blocks", "moe_layer_start_index"];

/// Whether a `layer` has routed experts.
pub(super) fn is_moe(config: Config<'_>, layer: usize) -> bool {
    let count = |keys| config.number(keys).map(|number| number as usize);
    let offset = config.get("expert_layer_offset").and_then(Value::as_u64).unwrap_or(0);
    let step = count(&["decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval"]);
    let period = count(&["moe_layer_freq", "expert_layer_period"]);
    let span =
        count(FIRST_MOE_LAYER).unwrap_or(0)..=count(&["moe_layer_end_index"]).unwrap_or(layer);
    let (listed, excluded) =
        (config.lists("moe_layers", layer), config.lists("mlp_only_layers", layer));
    if has_single_part_layers(config) {
        return config.layer_type(layer) == Some("moe");
    }
    if let Some(mark) = config.entry(&["mlp_layer_types", "moe_layer_freq"], layer) {
        return *mark != "dense" && *mark != 0;
    }
    listed.unwrap_or_else(|| {
        span.contains(&layer)
            && (layer + 1).is_multiple_of(step.unwrap_or(1))
            && (layer % period.unwrap_or(1)) as u64 == offset
            && excluded != Some(true)
    })
}

/// Each Nemotron layer has either a token mixer or a feed-forward block, never both.
fn has_single_part_layers(config: Config<'_>) -> bool {
    config.is_family(&["nemotron"])
}

/// The name of one matrix of a `layer`'s first expert.
pub(super) fn expert_matrix(layer: usize) -> String {
    format!("model.layers.{layer}.mlp.experts.0.up_proj")
}

/// Sizes the parts of a language model. All methods return bytes.
pub(super) struct Weights<'a> {
    pub config: Config<'a>,
    pub hidden: f64,
    pub num_experts: f64,
    pub rules: &'a Rules,
}

impl Weights<'_> {
    /// The size of a layer, without its routed experts.
    pub fn layer(&self, layer: usize, is_moe: bool) -> Result<f64, Fault> {
        self.layer_with(layer, &Mixer::of(self.config, layer)?, is_moe)
    }

    fn layer_with(&self, layer: usize, mixer: &Mixer, is_moe: bool) -> Result<f64, Fault> {
        let config = self.config;
        let matrices = mixer.matrices.iter();
        let mixing: f64 =
            matrices.map(|&(name, rows, columns)| self.matrix(layer, name, rows * columns)).sum();
        let dense_width = config.number(DENSE_WIDTH);
        let dense = |module| {
            let width = dense_width.map_or_else(|| config.need(WIDTH), Ok)?;
            Ok::<_, Fault>(self.feed_forward(layer, module, self.hidden, width))
        };
        if !is_moe {
            let has_none =
                has_single_part_layers(config) && config.layer_type(layer) != Some("mlp");
            return Ok(mixing + if has_none { 0.0 } else { dense("mlp")? });
        }
        let count =
            config.number(SHARED_COUNT).unwrap_or(config.is_family(ONE_SHARED_EXPERT).into());
        let width = config.number(SHARED_WIDTH).unwrap_or(count * config.need(EXPERT_WIDTH)?);
        let shared = self.feed_forward(layer, "mlp.shared_experts", self.hidden, width);
        let beside =
            match config.is_set("enable_moe_block") || config.is_family(DENSE_BESIDE_EXPERTS) {
                true => dense("mlp")?,
                false if config.is_family(&["longcat"]) => dense("mlps.0")? + dense("mlps.1")?,
                false => 0.0,
            };
        let image_width = config.number(&["image_expert_intermediate_size"]).unwrap_or(0.0);
        let for_images =
            self.num_experts * self.feed_forward(layer, "mlp.experts.0", self.hidden, image_width);
        // Doge's router uses product keys: two sets of scores, each the square root of the expert
        // count.
        let scores = if config.family() == "doge" {
            2.0 * self.num_experts.sqrt()
        } else {
            self.num_experts
        };
        let latent = 2.0 * config.number(EXPERT_HIDDEN).unwrap_or(0.0);
        let router = (scores + latent) * self.hidden * config.value_bytes();
        Ok(mixing + shared + beside + for_images + router)
    }

    /// The size of one of a `layer`'s routed experts.
    pub fn expert(&self, layer: usize) -> Result<f64, Fault> {
        let config = self.config;
        let own = config.number_at(EXPERT_WIDTH, layer);
        let width = own.map_or_else(|| config.need(EXPERT_WIDTH), Ok)?;
        let hidden = config.number(EXPERT_HIDDEN).unwrap_or(self.hidden);
        let biases = if config.family() == "gpt_oss" { 2.0 * width + hidden } else { 0.0 };
        let weights = self.feed_forward(layer, "mlp.experts.0", hidden, width);
        Ok(weights + biases * config.value_bytes())
    }

    /// The size of a multi-token prediction (MTP) layer without its routed experts, and the size of
    /// one of those experts.
    pub fn mtp(&self, layer: usize) -> Result<(f64, f64), Fault> {
        let config = self.config;
        let block = self.layer_with(layer, &Mixer::attention(config, layer, None)?, true)?;
        // MTP layers in DeepSeek's style are stored with their own embeddings and output head.
        let has_copies = config.is_set("mtp_use_dedicated_embeddings")
            || config.number(&["num_nextn_predict_layers"]).is_some();
        let vocabulary = if has_copies { config.need(&["vocab_size"])? } else { 0.0 };
        let ends = 2.0 * (self.hidden + vocabulary) * self.hidden * config.value_bytes();
        Ok((block + ends, self.expert(layer)?))
    }

    pub fn embeddings(&self) -> Result<f64, Fault> {
        Ok(self.rules.bytes("model.embed_tokens", self.config.need(&["vocab_size"])? * self.hidden))
    }

    /// The size of the output head, or `None` if it is tied to the embeddings or absent.
    pub fn own_head(&self) -> Result<Option<f64>, Fault> {
        let config = self.config;
        let sections = [Config { section: config.root, ..config }, config];
        let is_tied =
            sections.iter().find_map(|section| section.get("tie_word_embeddings")?.as_bool());
        let is_classifier = config.family() == "openai_privacy_filter";
        let has_own = !is_tied.unwrap_or(config.is_family(TIED)) && !is_classifier;
        let values = config.need(&["vocab_size"])? * self.hidden;
        Ok(has_own.then(|| self.rules.bytes("lm_head", values)))
    }

    /// The size of the per-layer embedding tables, which are indexed by token in Gemma and by
    /// n-gram in Qwen.
    pub fn tables(&self, layers: usize) -> f64 {
        let config = self.config;
        let size = |key, default| config.number(&[key]).unwrap_or(default);
        let by_token = layers as f64
            * size("hidden_size_per_layer_input", 0.0)
            * size("vocab_size_per_layer_input", size("vocab_size", 0.0));
        let with_ngrams = config.get("ple_layer_ids").and_then(Value::as_array).map_or(0, Vec::len);
        let by_ngram = with_ngrams as f64
            * size("ngram_vocab_size_base", 2e7)
            * size("ple_embed_dim", self.hidden);
        (by_token + by_ngram) * config.value_bytes()
    }

    fn feed_forward(&self, layer: usize, module: &str, hidden: f64, width: f64) -> f64 {
        let config = self.config;
        let is_ungated = config.text("mlp_hidden_act") == "relu2"
            || config.is_family(UNGATED)
            || (config.family() == "doge" && module != "mlp");
        let parts = &["gate_proj", "up_proj", "down_proj"][usize::from(is_ungated)..];
        parts
            .iter()
            .map(|part| self.matrix(layer, &format!("{module}.{part}"), hidden * width))
            .sum()
    }

    fn matrix(&self, layer: usize, name: &str, values: f64) -> f64 {
        self.rules.bytes(&format!("model.layers.{layer}.{name}"), values).ceil()
    }
}
