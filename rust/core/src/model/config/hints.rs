//! What a configuration adds to a model's tensors.

use serde_json::Value;

use super::mixer::Mixer;
use super::section::{Config, LAYERS, NUM_EXPERTS, TOP_K};
use crate::model::{KvLayer, MOST_LAYERS};

/// What a model's configuration says that its tensors do not.
#[derive(Clone, Debug, Default)]
pub(crate) struct Hints {
    pub top_k: Option<usize>,
    pub num_experts: Option<usize>,
    /// Layers numbered from this one up are MTP layers.
    pub main_layers: Option<usize>,
    /// Empty if the configuration does not describe attention.
    pub kv_layers: Vec<KvLayer>,
    pub max_context_tokens: Option<u64>,
}

impl Hints {
    pub fn from_config(json: &Value) -> Self {
        let config = Config::new(json);
        let count = |keys| config.number(keys).map(|number| number as usize);
        let kv_layer = |layer| Mixer::of(config, layer).map(|mixer| mixer.cache);
        let layers = count(LAYERS).or_else(|| config.listed_layers());
        let kv_layers = (0..layers.unwrap_or(0).min(MOST_LAYERS)).map(kv_layer);
        Self {
            top_k: count(TOP_K),
            num_experts: count(NUM_EXPERTS),
            main_layers: count(LAYERS),
            kv_layers: kv_layers.collect::<Result<_, _>>().unwrap_or_default(),
            max_context_tokens: count(&["max_position_embeddings", "model_max_length"])
                .map(|tokens| tokens as u64),
        }
    }
}
