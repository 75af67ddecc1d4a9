//! Sizes the weights and the cache of a layer's token mixer: attention, or a recurrent block
//! (linear attention, Mamba, a convolution) in its place.

use serde_json::Value;

use super::families::GATED_ATTENTION;
use super::section::{Config, HEADS, HIDDEN, Keys, NUM_EXPERTS};
use crate::model::{Fault, KvLayer};

/// Recurrent states are kept in float32.
const STATE_BYTES: f64 = 4.0;

/// A weight matrix: its name within the layer, its output width and its input width.
pub(super) type Matrix = (&'static str, f64, f64);

#[derive(Default)]
pub(super) struct Mixer {
    pub matrices: Vec<Matrix>,
    pub cache: KvLayer,
    /// A compressed history, beside the recent tokens in `cache`.
    pub second_cache: Option<KvLayer>,
}

enum Kind {
    Attention {
        window: Option<f64>,
    },
    Recurrent,
    /// The layer has only a feed-forward block.
    Absent,
}

impl Mixer {
    pub fn of(config: Config<'_>, layer: usize) -> Result<Self, Fault> {
        match kind(config, layer) {
            Kind::Attention { window } => Self::attention(config, layer, window),
            Kind::Recurrent => recurrent(config),
            Kind::Absent => Ok(Self::default()),
        }
    }

    pub fn attention(config: Config<'_>, layer: usize, window: Option<f64>) -> Result<Self, Fault> {
        let (mut matrices, cached) = match config.number_at(&["kv_lora_rank"], layer) {
            Some(rank) => latent_attention(config, layer, rank)?,
            None => grouped_query_attention(config, layer, window.is_some())?,
        };
        // Two cases have two attention blocks: a decoder layer, which also attends to its encoder,
        // and a LongCat layer, which has two of everything but the experts.
        let is_decoder = config.number(&["num_encoder_layers"]).is_some_and(|n| layer as f64 >= n);
        let copies = 1 + usize::from(is_decoder || config.is_family(&["longcat"]));
        matrices = matrices.repeat(copies);
        let cache = |values: f64, window: Option<f64>| KvLayer {
            token_bytes: (values * config.value_bytes()) as u64,
            window: window.map(|tokens| tokens as u64),
            state_bytes: 0,
        };
        let Some(ratio) = compression_ratio(config, layer) else {
            return Ok(Self {
                matrices,
                cache: cache(cached * copies as f64, window),
                second_cache: None,
            });
        };
        // DeepSeek-V4 uses one tensor as both keys and values. It compresses every `ratio` tokens
        // into one entry. At small ratios there are so many entries that an indexer selects among
        // them, and caches a key for each.
        let index = config.number(&["index_head_dim"]).filter(|_| ratio <= 4.0).unwrap_or(0.0);
        let recent = cache(cached / 2.0, config.number(&["sliding_window"]));
        let second_cache = (ratio > 0.0).then(|| cache((cached / 2.0 + index) / ratio, None));
        Ok(Self { matrices, cache: recent, second_cache })
    }
}

/// For a model that compresses its KV cache: the tokens per compressed entry, or 0 if this layer
/// keeps no compressed cache. `None` for other models.
fn compression_ratio(config: Config<'_>, layer: usize) -> Option<f64> {
    if let Some(rates) = config.get("compress_rates") {
        let own = config.layer_type(layer).and_then(|kind| rates[kind].as_f64());
        return Some(own.unwrap_or(0.0));
    }
    let ratios = config.get("compress_ratios").filter(|_| config.is_family(&["deepseek"]))?;
    Some(ratios[layer].as_f64().unwrap_or(0.0))
}

fn kind(config: Config<'_>, layer: usize) -> Kind {
    let span = config.number(&["sliding_window", "sliding_window_size", "attention_chunk_size"]);
    // A list of layer types overrides these keys, so they count as understood even if unread.
    config.accept(&["full_attention_interval", "layer_group_size", "linear_attn_config"]);
    config.accept(&["attn_type_list", "attn_layer_period", "attn_layer_offset", "compress_ratios"]);
    config.accept(&["no_rope_layers", "sliding_window_pattern", "use_sliding_window"]);
    if let Some(name) = config.layer_type(layer) {
        let is = |words: &[&str]| words.iter().any(|word| name.contains(word));
        return match name {
            "moe" | "mlp" => Kind::Absent,
            _ if is(&["linear", "mamba", "conv"]) => Kind::Recurrent,
            _ => Kind::Attention { window: span.filter(|_| is(&["sliding", "chunked"])) },
        };
    }
    let ends_group =
        |keys: Keys<'_>| Some((layer + 1).is_multiple_of(config.number(keys)? as usize));
    let is_marked =
        |key| Some(matches!(config.entry(&[key], layer)?, mark if *mark == 1 || *mark == true));
    let attends = ends_group(&["full_attention_interval", "layer_group_size"])
        .or_else(|| is_marked("attn_type_list"))
        .or_else(|| config.lists("full_attn_idxs", layer))
        .or_else(|| config.nested("linear_attn_config")?.lists("full_attn_layers", layer + 1))
        .or_else(|| {
            let period = config.number(&["attn_layer_period"])? as usize;
            Some(config.get("attn_layer_offset")? == layer % period)
        });
    if attends == Some(false) {
        return Kind::Recurrent;
    }
    let slides = ["hybrid_layer_pattern", "sliding_window_pattern", "no_rope_layers"]
        .into_iter()
        .find_map(is_marked)
        .or_else(|| ends_group(&["sliding_window_pattern"]).map(|is_last| !is_last))
        .unwrap_or_else(|| match config.get("use_sliding_window").and_then(Value::as_bool) {
            Some(used) => {
                used && layer as f64 >= config.number(&["max_window_layers"]).unwrap_or(0.0)
            }
            None if config.family().starts_with("llama4") => !(layer + 1).is_multiple_of(4),
            None if config.family() == "gpt_oss" => layer.is_multiple_of(2),
            None => true,
        });
    Kind::Attention { window: span.filter(|_| slides) }
}

/// Grouped-query attention: its matrices, and the number of values that it caches for a token.
fn grouped_query_attention(
    config: Config<'_>,
    layer: usize,
    slides: bool,
) -> Result<(Vec<Matrix>, f64), Fault> {
    let hidden = config.need(HIDDEN)?;
    // Some families give their sliding layers, or their other layers, sizes of their own.
    let size = |if_sliding, if_global, usual: Keys<'_>| {
        config
            .number(&[if slides { if_sliding } else { if_global }])
            .or_else(|| config.number_at(usual, layer))
    };
    let sliding_heads = config.number(&["swa_num_attention_heads", "num_sliding_attention_heads"]);
    let heads = config.number_at(&["num_attention_heads_per_layer"], layer);
    let heads = heads.or(sliding_heads.filter(|_| slides));
    let heads = heads.or(config.number_at(HEADS, layer)).map_or_else(|| config.need(HEADS), Ok)?;
    let key =
        size("swa_head_dim", "global_head_dim", &["head_dim", "attention_head_dim", "kv_channels"])
            .unwrap_or(hidden / heads);
    let value = config.number(&["v_head_dim"]).unwrap_or(key);
    let groups = size(
        "swa_num_key_value_heads",
        "num_global_key_value_heads",
        &["num_key_value_heads", "num_attention_groups"],
    )
    .unwrap_or(heads);

    // JetMoE's queries and outputs come from experts of their own.
    let heads =
        if config.family() == "jetmoe" { groups * config.need(NUM_EXPERTS)? } else { heads };
    let mut matrices = queries(config, heads * key, hidden);
    matrices.extend(output_gate(config, heads * value, hidden));
    matrices.push(("self_attn.k_proj", groups * key, hidden));
    match config.number(&["o_lora_rank"]) {
        Some(rank) => {
            let narrow = rank * config.number(&["o_groups"]).unwrap_or(1.0);
            matrices.extend([
                ("self_attn.o_a_proj", rank, heads * value),
                ("self_attn.o_b_proj", hidden, narrow),
            ]);
        }
        None => matrices.push(("self_attn.o_proj", hidden, heads * value)),
    }
    if !config.is_set("attention_k_eq_v") || slides {
        matrices.push(("self_attn.v_proj", groups * value, hidden));
    }
    // Sparse attention's index caches one key for every few tokens.
    let index = config.number(&["indexer_head_dim"]).unwrap_or(0.0)
        / config.number(&["indexer_compress_ratio"]).unwrap_or(1.0);
    config.accept(&["indexer_n_heads", "indexer_kv_heads", "indexer_budget"]);
    Ok((matrices, groups * (key + value) + index))
}

/// The same for multi-head latent attention (MLA), which caches one compressed vector and one
/// rotary key for all heads.
fn latent_attention(
    config: Config<'_>,
    layer: usize,
    rank: f64,
) -> Result<(Vec<Matrix>, f64), Fault> {
    let hidden = config.need(HIDDEN)?;
    let heads = config.number_at(HEADS, layer).map_or_else(|| config.need(HEADS), Ok)?;
    let size = |key| config.number_at(&[key], layer).unwrap_or(0.0);
    let (rotary, plain, value) =
        (size("qk_rope_head_dim"), size("qk_nope_head_dim"), size("v_head_dim"));
    // Sparse attention chooses its tokens with an index, which caches a key of its own.
    let index = size("index_head_dim");
    let mut matrices = queries(config, heads * (plain + rotary), hidden);
    matrices.extend([
        ("self_attn.kv_a_proj_with_mqa", rank + rotary, hidden),
        ("self_attn.kv_b_proj", heads * (plain + value), rank),
        ("self_attn.o_proj", hidden, heads * value),
        ("self_attn.indexer.wq_b", size("index_n_heads") * index, size("q_lora_rank")),
    ]);
    matrices.extend(output_gate(config, heads * value, hidden));
    Ok((matrices, rank + rotary + index))
}

/// The gate on attention's output, if there is one. It is usually stored in the query projection.
fn output_gate(config: Config<'_>, width: f64, hidden: f64) -> Option<Matrix> {
    let is_gated = config.is_set("attn_output_gate") || config.is_family(GATED_ATTENTION);
    is_gated.then_some(("self_attn.q_proj", width, hidden))
}

/// The projection to queries of this `width`, which may be factored in two.
fn queries(config: Config<'_>, width: f64, hidden: f64) -> Vec<Matrix> {
    match config.number(&["q_lora_rank"]) {
        Some(rank) => {
            vec![("self_attn.q_a_proj", rank, hidden), ("self_attn.q_b_proj", width, rank)]
        }
        None => vec![("self_attn.q_proj", width, hidden)],
    }
}

/// Linear attention, Mamba or a short convolution: a state whose size is fixed.
fn recurrent(config: Config<'_>) -> Result<Mixer, Fault> {
    let hidden = config.need(HIDDEN)?;
    // The widths of the input and output projections, and the number of values in the state.
    let (inputs, outputs, state) = if let Some(heads) = config.number(&["linear_num_value_heads"]) {
        let key = config.need(&["linear_key_head_dim"])?;
        let values = heads * config.need(&["linear_value_head_dim"])?;
        (
            2.0 * (config.need(&["linear_num_key_heads"])? * key + values + heads),
            values,
            key * values,
        )
    } else if let Some(state) = config.number(&["mamba_d_state", "ssm_state_size"]) {
        let by_heads =
            || Some(config.number(&["mamba_num_heads"])? * config.number(&["mamba_head_dim"])?);
        let inner = config.number(&["mamba_d_inner"]).or_else(by_heads);
        let inner = inner.unwrap_or(hidden * config.number(&["mamba_expand"]).unwrap_or(2.0));
        let groups = config.number(&["mamba_n_groups", "n_groups"]).unwrap_or(1.0);
        (2.0 * (inner + groups * state), inner, inner * state)
    } else if config.number(&["conv_L_cache"]).is_some() {
        (3.0 * hidden, hidden, 0.0)
    } else {
        let own = config.nested("linear_attn_config").unwrap_or(config);
        let heads = own
            .number(&["linear_num_heads", "num_heads"])
            .map_or_else(|| config.need(HEADS), Ok)?;
        let size = own.number(&["linear_head_dim", "head_dim"]).unwrap_or(hidden / heads);
        (4.0 * heads * size, heads * size, heads * size * size)
    };
    // A convolution keeps the last few tokens' inputs.
    let taps =
        config.number(&["linear_conv_kernel_dim", "mamba_d_conv", "conv_kernel", "conv_L_cache"]);
    let state_bytes = state * STATE_BYTES + taps.unwrap_or(4.0) * inputs * config.value_bytes();
    // Quantisation rules match module names, so use the names that this family has.
    let has = |keys| config.number(keys).is_some();
    let [first, last] = if has(&["linear_num_value_heads"]) {
        ["linear_attn.in_proj_qkvz", "linear_attn.out_proj"]
    } else if has(&["mamba_d_state"]) {
        ["mamba.in_proj", "mamba.out_proj"]
    } else if has(&["ssm_state_size"]) {
        ["mixer.in_proj", "mixer.out_proj"]
    } else if has(&["conv_L_cache"]) {
        ["conv.in_proj", "conv.out_proj"]
    } else {
        ["self_attn.q_proj", "self_attn.o_proj"]
    };
    Ok(Mixer {
        matrices: vec![(first, inputs, hidden), (last, hidden, outputs)],
        cache: KvLayer { state_bytes: state_bytes as u64, ..KvLayer::default() },
        second_cache: None,
    })
}
