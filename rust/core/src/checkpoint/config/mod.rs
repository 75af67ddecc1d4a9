//! What a model's `config.json` says, whatever its family calls each thing.
//!
//! Sizes are `f64`: it is exact far beyond any real model, takes fractions of a byte, and does not
//! overflow on nonsense.

mod estimate;
mod mixer;
mod quantization;

use serde_json::Value;

use super::error::Fault;
use super::profile::{KvLayer, MOST_LAYERS};
pub(super) use estimate::estimate;
use mixer::Mixer;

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
const LAYERS: &[&str] = &["num_hidden_layers"];
const HIDDEN: &[&str] = &["hidden_size", "d_model"];

/// What a model's configuration says that its tensors do not.
#[derive(Clone, Debug, Default)]
pub(super) struct Hints {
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

/// One section of a configuration, with the whole beside it.
#[derive(Clone, Copy)]
struct Config<'a> {
    section: &'a Value,
    root: &'a Value,
}

impl<'a> Config<'a> {
    /// The language model's section. A multimodal model nests it.
    fn new(root: &'a Value) -> Self {
        let whole = Self { section: root, root };
        whole.section_with_top_k().or_else(|| whole.nested("text_config")).unwrap_or(whole)
    }

    fn section_with_top_k(self) -> Option<Self> {
        if self.number(TOP_K).is_some() {
            return Some(self);
        }
        let preferred = ["text_config", "thinker_config"].iter().filter_map(|key| self.get(key));
        let mut sections = preferred.chain(self.section.as_object()?.values());
        sections.find_map(|section| Self { section, ..self }.section_with_top_k())
    }

    fn get(self, key: &str) -> Option<&'a Value> {
        self.section.get(key).filter(|value| !value.is_null())
    }

    /// The same, or else what the top level says.
    fn inherited(self, key: &str) -> Option<&'a Value> {
        self.get(key).or_else(|| Self { section: self.root, ..self }.get(key))
    }

    fn nested(self, key: &str) -> Option<Self> {
        Some(Self { section: self.get(key).filter(|value| value.is_object())?, ..self })
    }

    /// The first of `keys` with a positive whole number. Of one for each layer, the largest.
    fn number(self, keys: &[&str]) -> Option<f64> {
        keys.iter().find_map(|key| match self.get(key)? {
            Value::Array(each) => each.iter().filter_map(positive).reduce(f64::max),
            one => positive(one),
        })
    }

    /// The same, for one `layer`.
    fn number_at(self, keys: &[&str], layer: usize) -> Option<f64> {
        let own = |key: &&str| match self.get(key)? {
            Value::Array(each) => positive(each.get(layer)?),
            one => positive(one),
        };
        self.overrides(layer).and_then(|own| own.number(keys)).or_else(|| keys.iter().find_map(own))
    }

    fn overrides(self, layer: usize) -> Option<Self> {
        let layers = self.get("per_layer_config")?.as_object()?;
        let (_, section) = layers.iter().find(|(number, _)| number.parse() == Ok(layer))?;
        Some(Self { section, ..self })
    }

    fn need(self, keys: &[&str]) -> Result<f64, Fault> {
        let advice = "give the folder of its weights or its id on the Hub instead";
        let fault = || match keys.iter().find_map(|key| Some((key, self.get(key)?))) {
            Some((key, value)) => {
                format!("its {key} is {:.40}, not a positive whole number", value.to_string())
            }
            None => format!("it has no {}; {advice}", keys[0]),
        };
        self.number(keys).ok_or_else(|| fault().into())
    }

    fn is_set(self, key: &str) -> bool {
        self.get(key) == Some(&Value::Bool(true))
    }

    /// A `layer`'s entry in the first of `keys` that is a list with one for each layer.
    fn entry(self, keys: &[&str], layer: usize) -> Option<&'a Value> {
        keys.iter().find_map(|key| self.get(key)?.as_array()?.get(layer))
    }

    /// If `key` is a list of layer numbers, whether `layer` is among them.
    fn lists(self, key: &str, layer: usize) -> Option<bool> {
        Some(self.get(key)?.as_array()?.iter().any(|listed| *listed == layer))
    }

    /// What a hybrid model calls a `layer`, such as `sliding_attention` or `mamba`.
    fn layer_type(self, layer: usize) -> Option<&'a str> {
        let letter = || self.get("hybrid_override_pattern")?.as_str()?.as_bytes().get(layer);
        let spelled = |letter: &u8| match letter {
            b'M' => "mamba",
            b'E' => "moe",
            b'-' => "mlp",
            _ => "attention",
        };
        let listed = self.entry(&["layer_types", "layers_block_type"], layer);
        listed.and_then(Value::as_str).or_else(|| letter().map(spelled))
    }

    fn listed_layers(self) -> Option<usize> {
        Some((0..MOST_LAYERS).take_while(|&layer| self.layer_type(layer).is_some()).count())
            .filter(|&layers| layers > 0)
    }

    fn family(self) -> &'a str {
        self.inherited("model_type").and_then(Value::as_str).unwrap_or_default()
    }

    /// The size of a value that is not quantised.
    fn value_bytes(self) -> f64 {
        let dtype = ["dtype", "torch_dtype"].iter().find_map(|key| self.inherited(key)?.as_str());
        if dtype.is_some_and(|dtype| dtype.ends_with("float32")) { 4.0 } else { 2.0 }
    }
}

fn positive(value: &Value) -> Option<f64> {
    value.as_f64().filter(|&number| number >= 1.0 && number.fract() == 0.0)
}
