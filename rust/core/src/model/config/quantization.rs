//! How many bytes a weight matrix takes, by a configuration's `quantization_config`.

use regex_lite::Regex;
use serde_json::Value;

use super::section::Config;
use crate::model::{Fault, fail};

pub(super) struct Quantization {
    /// For each value, with its share of scales and zero points.
    packed_bytes: f64,
    plain_bytes: f64,
    scope: Scope,
    /// Modules that stay as they were.
    skipped: Vec<Pattern>,
}

#[derive(Clone, Copy, PartialEq)]
enum Scope {
    Nothing,
    RoutedExperts,
    Layers,
    /// Embeddings too.
    Everything,
}

enum Pattern {
    /// Whole segments of a module's name, with a dot on each side.
    Segments(String),
    Regex(Regex),
}

impl Quantization {
    pub fn of(config: Config<'_>) -> Result<Self, Fault> {
        let plain_bytes = config.value_bytes();
        let keys = ["quantization_config", "compression_config", "quantization"];
        let Some(section) = keys.iter().find_map(|key| config.inherited(key)) else {
            let scope = Scope::Nothing;
            return Ok(Self { packed_bytes: plain_bytes, plain_bytes, scope, skipped: Vec::new() });
        };
        let own = Config { section, ..config };
        let own = own.nested("quantization").unwrap_or(own);
        let (bits, scope) = bits_and_scope(own)?;
        Ok(Self { packed_bytes: bits / 8.0, plain_bytes, scope, skipped: skipped(own) })
    }

    /// The size of `values` in the `module`, such as `model.layers.3.self_attn.q_proj`.
    pub fn bytes(&self, module: &str, values: f64) -> f64 {
        let in_scope = match self.scope {
            Scope::Nothing => false,
            Scope::RoutedExperts => module.contains(".experts."),
            Scope::Layers => module.contains(".layers."),
            Scope::Everything => true,
        };
        let dotted = format!(".{module}.");
        let skips = |pattern: &Pattern| match pattern {
            Pattern::Segments(segments) => dotted.contains(segments),
            Pattern::Regex(regex) => regex.is_match(module),
        };
        let is_packed = in_scope && !self.skipped.iter().any(skips);
        values * if is_packed { self.packed_bytes } else { self.plain_bytes }
    }
}

fn bits_and_scope(own: Config<'_>) -> Result<(f64, Scope), Fault> {
    let text = |key| own.get(key).and_then(Value::as_str).unwrap_or_default().to_lowercase();
    let method = [text("quant_method"), text("quant_algo"), text("format"), text("mode")].join(" ");
    let is = |name| method.contains(name);
    // compressed-tensors describes its weights one level down.
    let groups = own.get("config_groups").and_then(Value::as_object);
    let mut weights = groups.into_iter().flat_map(|groups| groups.values());
    let weights = weights.find_map(|section| Config { section, ..own }.nested("weights"));
    let weights = weights.unwrap_or(own);
    let bits = ["bits", "num_bits", "w_bit"].iter().find_map(|key| weights.get(key)?.as_f64());
    let group = weights.number(&["group_size", "q_group_size"]).unwrap_or(f64::INFINITY);
    // Only MLX names no method.
    let is_mlx = own.get("quant_method").is_none() && own.get("quant_algo").is_none();

    Ok(match bits.filter(|bits| (1.0..=32.0).contains(bits)) {
        _ if text("quant_method") == "mxfp4" => (4.0 + 8.0 / 32.0, Scope::RoutedExperts),
        Some(bits) if is_mlx && !is("fp4") => (bits + 32.0 / group, Scope::Everything),
        _ if is("mxfp4") => (4.0 + 8.0 / 32.0, Scope::Layers),
        _ if is("nvfp4") => (4.0 + 8.0 / 16.0, Scope::Layers),
        Some(bits) => {
            let has_zeros = weights.get("symmetric") != Some(&Value::Bool(true));
            (bits + (16.0 + if has_zeros { bits } else { 0.0 }) / group, Scope::Layers)
        }
        None if own.is_set("load_in_4bit") => {
            let scale_bits = if own.is_set("bnb_4bit_use_double_quant") { 8.0 } else { 32.0 };
            (4.0 + scale_bits / 64.0, Scope::Layers)
        }
        None if is("mxfp8") => (8.0 + 8.0 / 32.0, Scope::Layers),
        None if is("fp8") || is("int8") || own.is_set("load_in_8bit") => {
            let block = own.number(&["weight_block_size"]).unwrap_or(f64::INFINITY);
            (8.0 + 32.0 / (block * block), Scope::Layers)
        }
        None => fail!(
            "the size of its quantisation, {:?}, cannot be estimated; give the folder of its weights \
            or its id on the Hub instead",
            method.trim()
        ),
    })
}

fn skipped(own: Config<'_>) -> Vec<Pattern> {
    let keys = [
        "modules_to_not_convert",
        "ignore",
        "ignored_layers",
        "exclude_modules",
        "llm_int8_skip_modules",
    ];
    let listed = keys.iter().filter_map(|key| own.get(key)?.as_array()).flatten();
    // GPTQ marks those that it skips among its overrides.
    let overrides = own.get("dynamic").and_then(Value::as_object).into_iter().flatten();
    let marked = overrides.filter_map(|(rule, _)| regex(rule.strip_prefix("-:")?));
    listed.filter_map(|rule| pattern(rule.as_str()?)).chain(marked).collect()
}

fn pattern(rule: &str) -> Option<Pattern> {
    if let Some(source) = rule.strip_prefix("re:") {
        return regex(source);
    }
    // Families differ in what comes before `layers`, and in what they call the feed-forward part.
    let rule = rule
        .find("layers.")
        .filter(|_| !rule.contains("vis") && !rule.contains("mtp"))
        .map_or(rule, |at| &rule[at..]);
    let rule = rule.replace("block_sparse_moe", "mlp").replace("feed_forward", "mlp");
    if rule.contains('*') {
        return regex(&format!(r"(^|\.){}(\.|$)", regex_lite::escape(&rule).replace(r"\*", ".*")));
    }
    Some(Pattern::Segments(format!(".{}.", rule.trim_matches('.'))))
}

fn regex(source: &str) -> Option<Pattern> {
    Regex::new(source).ok().map(Pattern::Regex)
}
