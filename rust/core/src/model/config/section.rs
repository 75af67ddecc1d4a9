//! Looks up values in a configuration under each name that model families use for them, and records
//! which keys were looked up.

use std::cell::RefCell;
use std::collections::HashSet;

use serde_json::Value;

use crate::model::{Fault, MAX_LAYERS};

pub(super) const TOP_K: &[&str] = &[
    "num_experts_per_tok",
    "num_experts_per_token",
    "experts_per_token",
    "top_k_experts",
    "num_selected_experts",
    "moe_top_k",
    "moe_topk",
    "moe_k",
];
pub(super) const NUM_EXPERTS: &[&str] =
    &["n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts"];
pub(super) const LAYERS: &[&str] = &["num_hidden_layers", "num_layers", "n_layers"];
pub(super) const HIDDEN: &[&str] = &["hidden_size", "d_model"];
pub(super) const HEADS: &[&str] = &["num_attention_heads", "n_heads", "num_heads"];
pub(super) const WIDTH: &[&str] = &["intermediate_size", "ffn_hidden_size"];

/// Alternative keys for one setting, in order of preference.
pub(super) type Keys<'a> = &'a [&'static str];

/// Every key that was looked up. A configuration's other keys count as not understood.
pub(super) type SeenKeys = RefCell<HashSet<&'static str>>;

/// One section of a configuration, with a reference to its top level.
#[derive(Clone, Copy)]
pub(super) struct Config<'a> {
    pub section: &'a Value,
    pub root: &'a Value,
    pub seen_keys: &'a SeenKeys,
}

impl<'a> Config<'a> {
    /// The language model's section. A multimodal model nests it.
    pub fn new(root: &'a Value, seen_keys: &'a SeenKeys) -> Self {
        let whole = Self { section: root, root, seen_keys };
        whole.section_with_top_k().or_else(|| whole.nested("text_config")).unwrap_or(whole)
    }

    fn section_with_top_k(self) -> Option<Self> {
        if self.number(TOP_K).is_some() {
            return Some(self);
        }
        let preferred =
            ["text_config", "thinker_config"].into_iter().filter_map(|key| self.get(key));
        let mut sections = preferred.chain(self.section.as_object()?.values());
        sections.find_map(|section| Self { section, ..self }.section_with_top_k())
    }

    pub fn get(self, key: &'static str) -> Option<&'a Value> {
        self.accept(&[key]);
        self.section.get(key).filter(|value| !value.is_null())
    }

    /// Marks these `keys` as understood, without reading them.
    pub fn accept(self, keys: Keys<'_>) {
        self.seen_keys.borrow_mut().extend(keys);
    }

    /// The string at `key` in lower case, or an empty one if there is none.
    pub fn text(self, key: &'static str) -> String {
        self.get(key).and_then(Value::as_str).unwrap_or_default().to_lowercase()
    }

    /// The value of `key` in this section, or else at the top level.
    pub fn inherited(self, key: &'static str) -> Option<&'a Value> {
        self.get(key).or_else(|| Self { section: self.root, ..self }.get(key))
    }

    pub fn nested(self, key: &'static str) -> Option<Self> {
        Some(Self { section: self.get(key).filter(|value| value.is_object())?, ..self })
    }

    /// The value of the first of `keys` that is a positive whole number. If it is a list with a
    /// value for each layer, the largest.
    pub fn number(self, keys: Keys<'_>) -> Option<f64> {
        self.accept(keys);
        keys.iter().find_map(|key| match self.get(key)? {
            Value::Array(each) => each.iter().filter_map(positive).reduce(f64::max),
            one => positive(one),
        })
    }

    /// Like [`Self::number`], but the value for one `layer`.
    pub fn number_at(self, keys: Keys<'_>, layer: usize) -> Option<f64> {
        let own = |key: &&'static str| match self.get(key)? {
            Value::Array(each) => positive(each.get(layer)?),
            one => positive(one),
        };
        self.accept(keys);
        self.overrides(layer).and_then(|own| own.number(keys)).or_else(|| keys.iter().find_map(own))
    }

    pub fn overrides(self, layer: usize) -> Option<Self> {
        let layers = self.get("per_layer_config")?.as_object()?;
        let (_, section) = layers.iter().find(|(number, _)| number.parse() == Ok(layer))?;
        Some(Self { section, ..self })
    }

    /// Like [`Self::number`], but a missing or invalid value is an error.
    pub fn need(self, keys: Keys<'_>) -> Result<f64, Fault> {
        let advice = "give the folder of its weights or its id on the Hub instead";
        let fault = || match keys.iter().find_map(|key| Some((key, self.get(key)?))) {
            Some((key, value)) => {
                format!("its {key} is {:.40}, not a positive whole number", value.to_string())
            }
            None => format!("it has no {}; {advice}", keys[0]),
        };
        self.number(keys).ok_or_else(|| fault().into())
    }

    pub fn is_set(self, key: &'static str) -> bool {
        self.get(key) == Some(&Value::Bool(true))
    }

    /// A `layer`'s entry in the first of `keys` that is a list with one for each layer.
    pub fn entry(self, keys: Keys<'_>, layer: usize) -> Option<&'a Value> {
        self.accept(keys);
        keys.iter().find_map(|key| self.get(key)?.as_array()?.get(layer))
    }

    /// If `key` is a list of layer numbers, whether `layer` is among them.
    pub fn lists(self, key: &'static str, layer: usize) -> Option<bool> {
        Some(self.get(key)?.as_array()?.iter().any(|listed| *listed == layer))
    }

    /// What a hybrid model calls a `layer`, such as `sliding_attention` or `mamba`.
    pub fn layer_type(self, layer: usize) -> Option<&'a str> {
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

    /// The number of layers, counted from the list of layer types if there is one.
    pub fn listed_layers(self) -> Option<usize> {
        Some((0..MAX_LAYERS).take_while(|&layer| self.layer_type(layer).is_some()).count())
            .filter(|&layers| layers > 0)
    }

    pub fn family(self) -> &'a str {
        self.inherited("model_type").and_then(Value::as_str).unwrap_or_default()
    }

    /// Whether the model's type starts with one of these `names`.
    pub fn is_family(self, names: &[&str]) -> bool {
        names.iter().any(|name| self.family().starts_with(name))
    }

    /// The type of values that are not quantised, such as `bfloat16`.
    pub fn dtype(self) -> &'a str {
        self.accept(&["dtype", "torch_dtype"]);
        let given = ["dtype", "torch_dtype"].iter().find_map(|key| self.inherited(key)?.as_str());
        given.map_or("bfloat16", |name| name.trim_start_matches("torch."))
    }

    /// The size in bytes of a value that is not quantised.
    pub fn value_bytes(self) -> f64 {
        if self.dtype() == "float32" { 4.0 } else { 2.0 }
    }
}

pub(super) fn positive(value: &Value) -> Option<f64> {
    value.as_f64().filter(|&number| number >= 1.0 && number.fract() == 0.0)
}
