//! Normalises the configurations of the few model families that have their own structure, so that
//! the other modules see only the usual keys.

use serde_json::{Map, Value, json};

use super::section::positive;
use crate::model::MAX_LAYERS;

type Section = Map<String, Value>;

/// Files beside `config.json` that hold quantisation settings, each with the method that writes it.
pub(crate) const QUANTIZATION_FILES: [(&str, &str); 3] = [
    ("hf_quant_config.json", "modelopt"),
    ("quantize_config.json", "gptq"),
    ("quant_config.json", "awq"),
];

/// Merges a quantisation `method`'s settings `file` into the `config`, whose own keys take
/// precedence.
pub(crate) fn add_quantization_file(config: &mut Value, method: &str, mut file: Value) {
    let inner = file.get_mut("quantization").map(Value::take);
    let (Some(config), Value::Object(mut rules)) = (config.as_object_mut(), inner.unwrap_or(file))
    else {
        return;
    };
    rules.entry("quant_method").or_insert(method.into());
    if let Some(Value::Object(own)) = config.remove("quantization_config") {
        rules.extend(own);
    }
    config.insert("quantization_config".into(), rules.into());
}

pub(super) fn in_usual_keys(config: &Value) -> Value {
    let mut config = config.clone();
    let model_type = config["model_type"].as_str().unwrap_or_default().to_owned();
    let text = if config["text_config"].is_object() { "/text_config" } else { "" };
    if let Some(Value::Object(section)) = config.pointer_mut(text) {
        match model_type.as_str() {
            "dbrx" => dbrx(section),
            "doge" => doge(section),
            "longcat_flash" => rename(section, "num_layers", "num_hidden_layers"),
            "nllb-moe" => nllb(section),
            "switch_transformers" => switch(section),
            name if name.starts_with("ernie4_5") => ernie(section),
            _ => {}
        }
    }
    config
}

fn rename(section: &mut Section, old: &str, new: &str) {
    if let Some(value) = section.remove(old) {
        section.insert(new.into(), value);
    }
}

fn take_count(section: &mut Section, key: &str) -> usize {
    section.remove(key).as_ref().and_then(positive).map_or(0, |n| (n as usize).min(MAX_LAYERS))
}

fn dbrx(section: &mut Section) {
    for key in ["attn_config", "ffn_config"] {
        if let Some(Value::Object(mut nested)) = section.remove(key) {
            nested.remove("hidden_size");
            nested.append(section);
            *section = nested;
        }
    }
    rename(section, "kv_n_heads", "num_key_value_heads");
}

/// In Doge, each expert is a single neuron.
fn doge(section: &mut Section) {
    if section.remove("is_moe") == Some(true.into()) {
        section.insert("moe_intermediate_size".into(), 1.into());
    } else {
        section.retain(|key, _| !key.starts_with("num_experts"));
    }
}

/// Multimodal ERNIE has a second set of experts, for images.
fn ernie(section: &mut Section) {
    if let Some(Value::Array(widths)) = section.get("moe_intermediate_size").cloned() {
        let keys = ["moe_intermediate_size", "image_expert_intermediate_size"];
        section.extend(keys.into_iter().map(String::from).zip(widths));
    }
}

fn nllb(section: &mut Section) {
    let layers = ["encoder_layers", "decoder_layers"].map(|key| take_count(section, key));
    for side in ["encoder", "decoder"] {
        rename(section, &format!("{side}_ffn_dim"), "intermediate_size");
        rename(section, &format!("{side}_attention_heads"), "num_attention_heads");
    }
    encoder_decoder(section, layers, 2, |layer, step| (layer + 1) % step == 0);
}

fn switch(section: &mut Section) {
    let layers = ["num_layers", "num_decoder_layers"].map(|key| take_count(section, key));
    section.retain(|key, _| !key.starts_with("num_sparse_"));
    rename(section, "d_ff", "intermediate_size");
    rename(section, "d_kv", "head_dim");
    encoder_decoder(section, layers, 1, |layer, step| layer % step == 1 || step == 1);
}

/// Describes an encoder-decoder model as one stack, with the encoder's layers first. `is_moe` takes
/// a layer's index within its own stack, and that stack's sparse step.
fn encoder_decoder(
    section: &mut Section,
    layers: [usize; 2],
    top_k: usize,
    is_moe: fn(usize, usize) -> bool,
) {
    let steps = ["encoder_sparse_step", "decoder_sparse_step"].map(|key| take_count(section, key));
    let kinds = layers.into_iter().zip(steps).flat_map(|(count, step)| {
        (0..count).map(move |layer| if step > 0 && is_moe(layer, step) { "moe" } else { "dense" })
    });
    let keys =
        ["num_hidden_layers", "num_encoder_layers", "num_experts_per_tok", "mlp_layer_types"];
    let values = [json!(layers[0] + layers[1]), json!(layers[0]), json!(top_k), kinds.collect()];
    section.extend(keys.into_iter().map(String::from).zip(values));
}
