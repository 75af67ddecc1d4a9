//! Estimates the size of a multimodal model's towers: its image and audio encoders, and its speech
//! decoders.

use std::cell::RefCell;
use std::ptr;

use serde_json::Value;

use super::section::{Config, HIDDEN, NUM_EXPERTS};
use crate::model::MAX_LAYERS;

const DEPTH: &[&str] = &["depth", "num_hidden_layers", "encoder_layers", "n_layers"];
const WIDTH: &[&str] = &["intermediate_size", "ffn_hidden_size", "encoder_ffn_dim", "mlp_dim"];

/// The number of parameters in all towers. `language` is the language model's section, and
/// `text_width` its hidden size.
pub(super) fn parameter_count(language: Config<'_>, text_width: f64) -> f64 {
    // Track the towers' keys separately, so that they do not mark the language model's as
    // understood.
    let seen_keys = RefCell::default();
    nested_parameter_count(
        Config { section: language.root, seen_keys: &seen_keys, ..language },
        language,
        text_width,
    )
}

/// Whether a section's `key` holds a model that [`parameter_count`] counts.
pub(super) fn is_tower(config: Config<'_>, key: &str) -> bool {
    key.ends_with("_config") && DEPTH.iter().any(|depth| config.section[key][depth].is_number())
}

fn nested_parameter_count(parent: Config<'_>, language: Config<'_>, text_width: f64) -> f64 {
    let sections = parent.section.as_object().into_iter().flatten();
    let others = sections.filter(|(key, section)| {
        key.ends_with("_config") && section.is_object() && !ptr::eq(*section, language.section)
    });
    let size = |(_, section): (_, &Value)| {
        let tower = Config { section, ..parent };
        let own = match tower.family() {
            "inkling_vision" => patch_merger(tower, text_width),
            _ => transformer(tower, text_width),
        };
        own.unwrap_or(0.0) + nested_parameter_count(tower, language, text_width)
    };
    others.map(size).sum()
}

/// The parameters of a transformer tower: its layers, and its projection to the `text_width`.
fn transformer(tower: Config<'_>, text_width: f64) -> Option<f64> {
    let (hidden, depth) = (tower.number(HIDDEN)?, tower.number(DEPTH)? as usize);
    let ratio = tower.get("mlp_ratio").and_then(Value::as_f64).unwrap_or(4.0);
    let width = tower.number(WIDTH).unwrap_or(ratio * hidden);
    let is_gated = tower.text("hidden_act") == "silu" || tower.is_family(&["gemma4", "pixtral"]);
    let feed_forward = |layer| {
        let experts = tower.number_at(NUM_EXPERTS, layer);
        let is_dense = tower.entry(&["mlp_layer_types"], layer).is_some_and(|kind| kind == "dense");
        match experts.zip(tower.number(&["moe_intermediate_size"])) {
            Some((experts, width)) if !is_dense => experts * width,
            _ => width,
        }
    };
    let widths: f64 = (0..depth.min(MAX_LAYERS)).map(feed_forward).sum();
    let layers = hidden * (4.0 * hidden * depth as f64 + if is_gated { 3.0 } else { 2.0 } * widths);

    let shrunk = || Some(1.0 / tower.inherited("downsample_ratio")?.as_f64()?.max(0.1));
    let merged =
        hidden * tower.number(&["spatial_merge_size"]).or_else(shrunk).unwrap_or(1.0).powi(2);
    let stages =
        tower.get("deepstack_visual_indexes").and_then(Value::as_array).map_or(0, Vec::len);
    Some(layers + (1 + stages) as f64 * merged * (merged + text_width))
}

/// The parameters of Inkling's image encoder: a chain of matrices, each of which merges more of a
/// patch's pixels.
fn patch_merger(tower: Config<'_>, text_width: f64) -> Option<f64> {
    let (side, frames) = (tower.number(&["patch_size"])?, tower.number(&["temporal_patch_size"])?);
    let (colours, depth) = (tower.number(&["num_channels"])?, tower.number(DEPTH)?.min(1024.0));
    // A scale is a number of pixels and a number of channels. From one scale to the next, the side
    // grows by a prime factor of the patch size.
    let (mut scales, mut edge) = (vec![(1.0, colours)], 1.0);
    for factor in [7.0, 5.0, 3.0, 2.0] {
        while side.min(1024.0) % (edge * factor) == 0.0 {
            edge *= factor;
            scales.push((edge * edge, (edge * edge * colours / 64.0).ceil() * 64.0));
        }
    }
    let pixels = side * side * frames;
    scales.push((pixels, pixels * colours * 64.0));
    // The layers use the scales that are closest to evenly spaced on a logarithmic axis.
    let scale_at = |layer: f64| {
        let off = |own: f64| (own.ln() - (pixels * colours).ln() * layer / depth).abs();
        scales.iter().copied().min_by(|a, b| off(a.0).total_cmp(&off(b.0)))
    };
    let matrix = |layer: usize| {
        let (from, to) = (scale_at(layer as f64)?, scale_at(layer as f64 + 1.0)?);
        Some(from.1 * to.0 / from.0 * if layer + 1 == depth as usize { text_width } else { to.1 })
    };
    (0..depth as usize).map(matrix).sum()
}
