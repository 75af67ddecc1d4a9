//! Classifies tensors by their names, using conventions that model families share.

/// A name like `model.layers.3.mlp.up_proj.weight`, cut at its first number.
#[derive(Clone, Copy)]
pub(super) struct Numbered<'a> {
    /// `model.layers`
    pub before: &'a str,
    pub number: usize,
    /// `mlp.up_proj.weight`
    pub after: &'a str,
}

impl<'a> Numbered<'a> {
    pub fn parse(name: &'a str) -> Option<Self> {
        let mut start = 0_usize;
        for segment in name.split('.') {
            if segment.starts_with(|c: char| c.is_ascii_digit())
                && let Ok(number) = segment.parse()
            {
                let after = name.get(start + segment.len() + 1..).unwrap_or_default();
                return Some(Self { before: &name[..start.saturating_sub(1)], number, after });
            }
            start += segment.len() + 1;
        }
        None
    }
}

fn mentions(name: &str, words: &[&str]) -> bool {
    words.iter().any(|word| name.contains(word))
}

/// Whether a tensor belongs to a multi-token prediction (MTP) module.
pub(super) fn is_mtp(name: &str) -> bool {
    name.split('.')
        .any(|segment| segment.starts_with("mtp") || matches!(segment, "nextn" | "eh_proj"))
}

/// Whether a name rules out a routed expert: it is no expert at all, or is outside the
/// feed-forward block.
pub(super) fn is_not_routed(name: &str) -> bool {
    is_never_expert(name) || mentions(name, &["chexps", "attn", "attention", "conv", "ssm"])
}

/// Whether a name rules out any kind of routed expert: a shared expert, a router or a table.
pub(super) fn is_never_expert(name: &str) -> bool {
    mentions(name, &["shared", "share_", "shexp", "router", "embed", "embd", "ngram", "table"])
}

/// Whether a name mentions experts or MoE.
pub(super) fn is_moe(name: &str) -> bool {
    mentions(name, &["expert", "exps", "moe", "switch_mlp"])
}

/// Whether a tensor is named like a routed expert's weight, rather than a scale, bias or router.
pub(super) fn is_expert_weight(name: &str) -> bool {
    let is_inside = within_experts(name).is_some() || mentions(name, &["_exps", "switch_mlp"]);
    is_inside
        && !is_not_routed(name)
        && !mentions(name, &["scale", "bias", "norm", "g_idx", "lora"])
}

/// A stack of experts under the name that mlx-lm gives it.
pub(super) fn is_of_mlx(name: &str) -> bool {
    name.contains(".switch_mlp.") || within_experts(name) == Some("gate_proj.weight")
}

/// What follows the `experts` module in `name`, if it is inside one.
pub(super) fn within_experts(name: &str) -> Option<&str> {
    name.strip_prefix("experts.").or_else(|| Some(name.split_once(".experts.")?.1))
}

/// The prefix that a `weight`'s name shares with those of its scales and biases.
pub(super) fn stem(weight: &str) -> &str {
    match weight.rsplit_once('.') {
        Some((module, last)) if last.contains("weight") => &weight[..=module.len()],
        _ => weight.strip_suffix("blocks").unwrap_or(weight),
    }
}

/// `name` with each number replaced by `N`.
pub(super) fn pattern(name: &str) -> String {
    let general = |segment| if Numbered::parse(segment).is_some() { "N" } else { segment };
    name.split('.').map(general).collect::<Vec<_>>().join(".")
}

/// Whether the model can generate text without this tensor.
pub(super) fn is_optional(name: &str) -> bool {
    is_mtp(name) || is_of_a_tower(name)
}

/// Whether a tensor belongs to an image or audio encoder.
fn is_of_a_tower(name: &str) -> bool {
    Numbered::parse(name)
        .map_or(name, |layer| layer.before)
        .split('.')
        .any(|segment| ["vision", "visual", "audio"].iter().any(|word| segment.starts_with(word)))
}

/// Whether a tensor is a lookup table: indexed by token or n-gram, with rows that feed a layer
/// directly.
pub(super) fn is_table(name: &str) -> bool {
    mentions(name, &["per_layer_token_embd", "tokens_per_layer", "ngram_embed", "engram.embed"])
}

/// The input embeddings, or their scales.
pub(super) fn is_embedding(name: &str) -> bool {
    let modules = ["token_embd", "embed_tokens", "tok_embeddings", "word_embeddings", "embeddings"];
    is_outside_layers(name) && name.split('.').any(|segment| modules.contains(&segment))
}

/// The output head, or its scales.
pub(super) fn is_head(name: &str) -> bool {
    is_outside_layers(name)
        && name.split('.').any(|segment| matches!(segment, "lm_head" | "output"))
}

fn is_outside_layers(name: &str) -> bool {
    Numbered::parse(name).is_none() && !is_mtp(name) && !is_of_a_tower(name)
}

/// `name` with each run of digits replaced by `#`.
pub(super) fn without_digits(name: &str) -> String {
    let mut chars: Vec<_> =
        name.chars().map(|c| if c.is_ascii_digit() { '#' } else { c }).collect();
    chars.dedup_by(|a, b| (*a, *b) == ('#', '#'));
    chars.into_iter().collect()
}
