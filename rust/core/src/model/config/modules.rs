//! Matches the module patterns of a quantisation configuration against module names.
//!
//! The estimate names every model's modules as Qwen does: `model.layers.3.mlp.experts.0.up_proj`. A
//! configuration's rules use its own family's names, so this module translates between the two.

use regex_lite::Regex;

/// Other families' names for a layer's feed-forward block, `mlp`.
const BLOCKS: [&str; 5] = ["block_sparse_moe", "feed_forward", "mixer", "ffn", "moe"];
/// Other families' names within that block, each with the usual name.
const PARTS: [(&str, &str); 10] = [
    (".experts.switch_glu.", ".experts.0."),
    (".shared_mlp.", ".mlp.shared_experts."),
    (".w1.", ".gate_proj."),
    (".w3.", ".up_proj."),
    (".w2.", ".down_proj."),
    (".switch_mlp.", ".experts.0."),
    (".experts.gate_proj.", ".experts.0.gate_proj."),
    (".experts.up_proj.", ".experts.0.up_proj."),
    (".experts.down_proj.", ".experts.0.down_proj."),
    (".shared_expert.", ".shared_experts."),
];

/// Where a family's layers have their routed experts.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum ExpertsPlace {
    /// In the feed-forward block, whatever its name.
    #[default]
    InBlock,
    /// In `experts` or `moe`, beside a dense block. Only that one is called `mlp`.
    BesideBlock,
}

/// A module, under each name that it may have.
pub(super) struct Module {
    /// The usual name, with a dot on each side.
    dotted: String,
    aliases: Vec<String>,
}

impl Module {
    pub fn new(name: &str, place: ExpertsPlace) -> Self {
        let mut dotted = format!(".{name}.");
        let (usual_block, blocks) = match place {
            ExpertsPlace::InBlock => (".mlp.", &BLOCKS[..]),
            ExpertsPlace::BesideBlock => {
                dotted = dotted.replace(".mlp.experts.", ".experts.");
                (".experts.", &["moe.experts", "moe"][..])
            }
        };
        let parts = PARTS.iter().map(|(other, usual)| dotted.replace(usual, other));
        let mut aliases: Vec<_> = parts.chain([dotted.clone()]).collect();
        for block in blocks {
            let renamed = aliases[..=PARTS.len()].iter();
            let renamed = renamed.map(|name| name.replace(usual_block, &format!(".{block}.")));
            aliases.extend(renamed.collect::<Vec<_>>());
        }
        aliases.retain(|name| place == ExpertsPlace::InBlock || !name.contains(".switch_mlp."));
        aliases.sort_unstable();
        aliases.dedup();
        Self { dotted, aliases }
    }

    pub fn is_in_a_layer(&self) -> bool {
        self.dotted.contains(".layers.")
    }

    pub fn is_routed_expert(&self) -> bool {
        self.dotted.contains(".experts.")
    }
}

/// The modules that a rule applies to. Variants go from the most specific to the least.
pub(super) enum Target {
    /// Whole segments of a name, with a dot on each side.
    Named(String),
    Matching(Regex),
    RoutedExperts,
    Layers,
    /// Embeddings and the output head too.
    Everything,
}

impl Target {
    /// Parses a module name, a name with `*` wildcards, `re:` and a regular expression, or a class
    /// name. Returns `None` for an unknown class, or an expression that `regex_lite` does not
    /// support.
    pub fn parse(rule: &str, place: ExpertsPlace) -> Option<Self> {
        if let Some(source) = rule.strip_prefix("re:") {
            return Self::regex(source);
        }
        if rule.starts_with(char::is_uppercase) && !rule.contains('.') {
            return match rule {
                "Linear" => Some(Self::Layers),
                "Embedding" => Some(Self::Named(".embed_tokens.".into())),
                _ if rule.ends_with("Experts") || rule.ends_with("MoE") => {
                    Some(Self::RoutedExperts)
                }
                _ => None,
            };
        }
        // Families differ in what comes before `layers`.
        let is_of_a_tower = ["vis", "audio", "mtp"].iter().any(|word| rule.contains(word));
        let start = rule.find("layers.").filter(|_| !is_of_a_tower).unwrap_or(0);
        let rule = rule[start..].trim_matches('.');
        if rule.contains('*') {
            let source = regex_lite::escape(rule).replace(r"\*", ".*");
            return Self::regex(&format!(r"(^|\.){source}(\.|$)"));
        }
        let dotted = format!(".{rule}.");
        let dotted = match place {
            ExpertsPlace::InBlock => BLOCKS
                .iter()
                .fold(dotted, |name, block| name.replace(&format!(".{block}."), ".mlp.")),
            ExpertsPlace::BesideBlock => {
                dotted.replace(".moe.experts.", ".moe.").replace(".moe.", ".experts.")
            }
        };
        Some(Self::Named(
            PARTS.iter().fold(dotted, |name, (other, usual)| name.replace(other, usual)),
        ))
    }

    pub fn regex(source: &str) -> Option<Self> {
        Regex::new(source).ok().map(Self::Matching)
    }

    /// If two rules match a module, the one with the lower rank applies.
    pub fn rank(&self) -> u8 {
        match self {
            Self::Named(_) => 0,
            Self::Matching(_) => 1,
            Self::RoutedExperts => 2,
            Self::Layers | Self::Everything => 3,
        }
    }

    pub fn covers(&self, module: &Module) -> bool {
        match self {
            Self::Named(segments) => match segments.strip_suffix(".experts.gate_up_proj.") {
                Some(start) => {
                    module.dotted.contains(&format!("{start}.experts."))
                        && !module.dotted.contains("down_proj")
                }
                None => module.dotted.contains(segments),
            },
            Self::Matching(regex) => {
                module.aliases.iter().any(|name| regex.is_match(name.trim_matches('.')))
            }
            Self::RoutedExperts => module.is_routed_expert(),
            Self::Layers => module.is_in_a_layer(),
            Self::Everything => true,
        }
    }
}
