//! What a model's configuration says that its tensors do not.

use serde_json::Value;

const TOP_K: &[&str] = &[
    "num_experts_per_tok",
    "num_experts_per_token",
    "experts_per_token",
    "top_k_experts",
    "num_selected_experts",
    "moe_top_k",
    "moe_topk",
    "moe_k",
];
const NUM_EXPERTS: &[&str] =
    &["n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts"];

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Hints {
    pub top_k: Option<usize>,
    pub num_experts: Option<usize>,
    /// Layers numbered from this one up are MTP layers.
    pub main_layers: Option<usize>,
}

impl Hints {
    /// Reads a `config.json`. A multimodal model's has these keys in a nested object.
    pub fn from_config(config: &Value) -> Self {
        let section = section_with_top_k(config).unwrap_or(config);
        Self {
            top_k: number(section, TOP_K),
            num_experts: number(section, NUM_EXPERTS),
            main_layers: number(section, &["num_hidden_layers"]),
        }
    }
}

fn section_with_top_k(config: &Value) -> Option<&Value> {
    if number(config, TOP_K).is_some() {
        return Some(config);
    }
    let preferred = ["text_config", "thinker_config"].iter().filter_map(|key| config.get(key));
    preferred.chain(config.as_object()?.values()).find_map(section_with_top_k)
}

/// The first of `keys` with a positive number. Some configurations repeat it for each layer.
fn number(section: &Value, keys: &[&str]) -> Option<usize> {
    keys.iter().find_map(|key| {
        let number = match section.get(key)? {
            Value::Array(each) => each.iter().filter_map(Value::as_u64).max(),
            one => one.as_u64(),
        };
        usize::try_from(number?).ok().filter(|&number| number > 0)
    })
}
