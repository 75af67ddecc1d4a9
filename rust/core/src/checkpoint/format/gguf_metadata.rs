//! Translates a GGUF file's metadata into the keys of a `config.json`, so that one reader of
//! configurations serves both formats.

use std::collections::HashMap;

use serde_json::{Map, Value};

/// The metadata, under the names that a `config.json` has for it.
pub(super) fn as_config(numbers: &HashMap<String, Value>, architecture: &str) -> Value {
    const NAMES: &[(&str, &str)] = &[
        ("expert_used_count", "num_experts_per_tok"),
        ("expert_count", "num_experts"),
        ("context_length", "max_position_embeddings"),
        ("embedding_length", "hidden_size"),
        ("full_attention_interval", "full_attention_interval"),
        ("attention.head_count", "num_attention_heads"),
        ("attention.head_count_kv", "num_key_value_heads"),
        ("attention.key_length", "head_dim"),
        ("attention.key_length_swa", "swa_head_dim"),
        ("attention.indexer.key_length", "index_head_dim"),
        ("attention.compress_ratios", "compress_ratios"),
        ("attention.kv_lora_rank", "kv_lora_rank"),
        ("attention.sliding_window", "sliding_window"),
        ("attention.sliding_window_pattern", "sliding_window_pattern"),
        ("rope.dimension_count", "qk_rope_head_dim"),
        ("ssm.state_size", "mamba_d_state"),
        ("ssm.inner_size", "mamba_d_inner"),
        ("ssm.group_count", "mamba_n_groups"),
        ("ssm.conv_kernel", "mamba_d_conv"),
        ("kda.head_dim", "linear_head_dim"),
        ("shortconv.l_cache", "conv_L_cache"),
    ];
    let get = |key: &str| numbers.get(&format!("{architecture}.{key}"));
    let mut config: Map<_, _> = NAMES
        .iter()
        .filter_map(|&(key, name)| Some((name.to_owned(), get(key)?.clone())))
        .collect();
    let count = |key| get(key).and_then(Value::as_u64).unwrap_or(0);
    let layers = count("block_count").saturating_sub(count("nextn_predict_layers"));
    config.insert("num_hidden_layers".into(), layers.into());
    config.insert("model_type".into(), architecture.replace('-', "_").into());
    // The metadata often omits which layers use the sliding window, and leaves that to the engine's
    // code. All layers are then counted as full attention.
    let names_sliding_layers =
        ["sliding_window_pattern", "compress_ratios"].map(|key| config.contains_key(key));
    if architecture != "gpt-oss" && names_sliding_layers == [false; 2] {
        config.remove("sliding_window");
    }
    let nonzero_by_layer =
        |key| get(key).and_then(Value::as_array).map(|items| items.iter().map(|item| *item != 0));
    if let Some(recurs) = nonzero_by_layer("attention.recurrent_layers") {
        config.insert("attn_type_list".into(), recurs.map(|recurs| !recurs).collect());
    } else if let Some(attends) = nonzero_by_layer("attention.head_count_kv") {
        // In a hybrid model, a layer without KV heads is recurrent. The exception is a model whose
        // layers have only one block each, recognised by some having a feed-forward width of 0.
        // There, a layer with a feed-forward width has only that block.
        let has_feed_forward: Vec<_> =
            nonzero_by_layer("feed_forward_length").into_iter().flatten().collect();
        let kind = |(layer, attends)| match (attends, has_feed_forward.get(layer)) {
            (true, _) => "attention",
            (false, Some(true)) if has_feed_forward.contains(&false) => "moe",
            (false, _) => "mamba",
        };
        let kinds: Vec<_> = attends.enumerate().map(kind).collect();
        if kinds.iter().any(|&kind| kind != "attention") {
            config.insert("layer_types".into(), kinds.into());
        }
    }
    config.into()
}
