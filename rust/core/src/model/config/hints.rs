//! Extracts the facts about a model that its tensors do not show, such as top-k and the KV cache's
//! size.

use serde_json::Value;

use super::mixer::Mixer;
use super::quantization::Rules;
use super::section::{Config, LAYERS, NUM_EXPERTS, SeenKeys, TOP_K};
use super::{dialects, unknown_keys, weights};
use crate::model::{KvLayer, MAX_LAYERS, Quantization, Warning, WarningCode, listed};

/// What a model's configuration says that its tensors do not.
#[derive(Clone, Debug, Default)]
pub(crate) struct Hints {
    pub top_k: Option<usize>,
    pub num_experts: Option<usize>,
    pub identity_experts: usize,
    /// The number of ordinary layers. Any with a higher index are multi-token prediction (MTP)
    /// layers.
    pub main_layers: Option<usize>,
    /// The layers that should have experts. Empty if the configuration does not say.
    pub moe_layers: Vec<usize>,
    /// Empty if the configuration does not describe attention.
    pub kv_layers: Vec<KvLayer>,
    pub max_context_tokens: Option<u64>,
    pub model_type: Option<String>,
    pub quantization: Option<Quantization>,
    pub warnings: Vec<Warning>,
}

impl Hints {
    /// The hints for a model whose tensors are available. Only its KV cache is estimated, so only
    /// unknown keys that may affect that give a warning.
    pub fn from_config(json: &Value) -> Self {
        let (json, seen_keys) = (dialects::in_usual_keys(json), SeenKeys::default());
        let config = Config::new(&json, &seen_keys);
        let mut hints = Self::read(config);
        let mut unknown = unknown_keys::unread(config);
        unknown.retain(|key| {
            !hints.kv_layers.is_empty() && unknown_keys::may_change_the_kv_cache(key)
        });
        if !unknown.is_empty() {
            let keys = listed(unknown);
            let detail =
                format!("the KV cache's size may be wrong: these keys are not understood: {keys}");
            hints.warnings.push(Warning { code: WarningCode::UnknownKeys, detail });
        }
        hints
    }

    pub(super) fn read(config: Config<'_>) -> Self {
        let count = |keys| config.number(keys).map(|number| number as usize);
        let layers =
            0..count(LAYERS).or_else(|| config.listed_layers()).unwrap_or(0).min(MAX_LAYERS);
        let mixers: Result<Vec<_>, _> = layers.clone().map(|n| Mixer::of(config, n)).collect();
        let mixers = mixers.unwrap_or_default();
        let second_caches = mixers.iter().filter_map(|mixer| mixer.second_cache);
        let moe_layers: Vec<_> = layers.filter(|&layer| weights::is_moe(config, layer)).collect();
        let limit = count(&["max_position_embeddings", "model_max_length", "max_seq_len"]);
        Self {
            top_k: count(TOP_K),
            num_experts: count(NUM_EXPERTS),
            identity_experts: count(&["zero_expert_num"]).unwrap_or(0),
            main_layers: count(LAYERS),
            kv_layers: mixers.iter().map(|mixer| mixer.cache).chain(second_caches).collect(),
            max_context_tokens: limit.map(|tokens| tokens as u64),
            model_type: config.root["model_type"].as_str().map(String::from),
            quantization: match Rules::of(config) {
                Ok(rules) => rules.kind(moe_layers.iter().map(|&n| weights::expert_matrix(n))),
                Err(_) => Some(Quantization::Unknown),
            },
            moe_layers,
            warnings: Vec::new(),
        }
    }
}
