//! Works out how many bytes each weight matrix takes, from a configuration's `quantization_config`.

use std::cell::Cell;

use serde_json::Value;

use super::families::EXPERTS_OUTSIDE_MLP;
use super::modules::{ExpertsPlace, Module, Target};
use super::section::{Config, SeenKeys};
use super::unknown_keys;
use crate::model::{Fault, Quantization, fail};

const SECTIONS: &[&str] = &["quantization", "quantization_config", "compression_config"];
const SKIP_LISTS: &[&str] = &[
    "modules_to_not_convert",
    "ignore",
    "ignored_layers",
    "exclude_modules",
    "llm_int8_skip_modules",
];
/// Keys that do not change the weights' size. They configure calibration, kernels, activations or
/// the KV cache, which is always counted unquantised.
const HARMLESS_KEYS: &str = "
    _load_in_4bit _load_in_8bit activation_scheme autoround_version backend batch_size
    bnb_4bit_compute_dtype bnb_4bit_quant_storage bnb_4bit_quant_type checkpoint_format damp_percent
    desc_act dequantize do_fuse fmt global_compression_ratio has_zero_point iters kv_cache_quant_algo
    kv_cache_scheme llm_int8_enable_fp32_cpu_offload llm_int8_has_fp16_weight llm_int8_threshold
    lm_head meta model_file_base_name model_name_or_path nsamples pack_dtype packing_format
    pre_quant_scale producer quantization_status scale_fmt seqlen static_groups sym
    true_sequential version zero_point";

#[derive(Clone, Copy)]
struct Format {
    /// Bits per value, including its share of the scales and zero points.
    bits: f64,
    kind: Quantization,
}

const MXFP4: Format = Format { bits: 4.0 + 8.0 / 32.0, kind: Quantization::Mxfp4 };
const NVFP4: Format = Format { bits: 4.0 + 8.0 / 16.0, kind: Quantization::Nvfp4 };
const MXFP8: Format = Format { bits: 8.0 + 8.0 / 32.0, kind: Quantization::Mxfp8 };

struct Rule {
    targets: Vec<Target>,
    /// `None` leaves the modules unquantised.
    format: Option<Format>,
    /// For a compressed-tensors group: the warning to give if it matches no module. Cleared at its
    /// first match.
    unused_group: Cell<Option<String>>,
}

#[derive(Default)]
pub(super) struct Rules {
    plain_bits: f64,
    is_quantized: bool,
    experts_place: ExpertsPlace,
    /// Modules that stay unquantised, whatever the `ordered` rules say.
    skipped: Vec<Target>,
    ordered: Vec<Rule>,
    not_understood: Vec<String>,
}

impl Rules {
    pub fn of(config: Config<'_>) -> Result<Self, Fault> {
        let mut rules = Self { plain_bits: 8.0 * config.value_bytes(), ..Self::default() };
        if config.is_set("enable_moe_block") || config.is_family(EXPERTS_OUTSIDE_MLP) {
            rules.experts_place = ExpertsPlace::BesideBlock;
        }
        config.accept(SECTIONS);
        let seen_keys = SeenKeys::default();
        let section = SECTIONS.iter().find_map(|key| config.inherited(key));
        let own = section.map(|section| Config { section, seen_keys: &seen_keys, ..config });
        let own = own.map(|own| own.nested("quantization").unwrap_or(own));
        // Some models give their experts a format of their own, in either section.
        for (section, key) in [Some(config), own].into_iter().flatten().flat_map(|section| {
            ["expert_dtype", "routed_experts_quant_method", "store_dtype"].map(|key| (section, key))
        }) {
            match section.text(key).as_str() {
                "fp4" | "mxfp4" => rules.add(vec![Target::RoutedExperts], Some(MXFP4)),
                "nvfp4" => rules.add(vec![Target::RoutedExperts], Some(NVFP4)),
                "fp8" if own.is_some() => {}
                "" => {}
                other => rules.not_understood.push(format!("{key} {other:?}")),
            }
        }
        if let Some(own) = own {
            rules.read(own)?;
        }
        rules.is_quantized = own.is_some() || !rules.ordered.is_empty();
        Ok(rules)
    }

    /// The size in bytes of this many `values` in the module `name`, such as
    /// `model.layers.3.self_attn.q_proj`.
    pub fn bytes(&self, name: &str, values: f64) -> f64 {
        values * self.format(name).map_or(self.plain_bits, |format| format.bits) / 8.0
    }

    /// The model's quantisation format: that of the first quantised matrix named in `experts`.
    pub fn kind(&self, mut experts: impl Iterator<Item = String>) -> Option<Quantization> {
        let own = experts.find_map(|name| self.format(&name)).map(|format| format.kind);
        own.or(self.is_quantized.then_some(Quantization::OtherWeightsOnly))
    }

    /// The keys and rules that were not applied. Call it once every module has been sized.
    pub fn not_understood(&self) -> Vec<String> {
        let unused = self.ordered.iter().filter_map(|rule| rule.unused_group.take());
        self.not_understood.iter().cloned().chain(unused).collect()
    }

    fn format(&self, name: &str) -> Option<Format> {
        let module = (!self.ordered.is_empty()).then(|| Module::new(name, self.experts_place))?;
        let rank = |rule: &Rule| {
            rule.targets.iter().filter(|target| target.covers(&module)).map(Target::rank).min()
        };
        let ranked = self.ordered.iter().filter_map(|rule| Some((rank(rule)?, rule)));
        let (_, rule) = ranked.min_by_key(|&(rank, _)| rank)?;
        rule.unused_group.take();
        rule.format.filter(|_| !self.skipped.iter().any(|target| target.covers(&module)))
    }

    fn add(&mut self, targets: Vec<Target>, format: Option<Format>) {
        self.ordered.push(Rule { targets, format, unused_group: Cell::new(None) });
    }

    /// Parses the module patterns in `rules`. Those that cannot be parsed are recorded as not
    /// understood.
    fn targets<'a>(&mut self, rules: impl IntoIterator<Item = &'a str>) -> Vec<Target> {
        let mut parse = |rule| {
            let target = Target::parse(rule, self.experts_place);
            self.not_understood.extend(target.is_none().then(|| format!("{rule:?}")));
            target
        };
        rules.into_iter().filter_map(&mut parse).collect()
    }

    fn read(&mut self, own: Config<'_>) -> Result<(), Fault> {
        own.accept(SKIP_LISTS);
        self.skipped = self.targets(SKIP_LISTS.iter().flat_map(|key| texts(own.get(key))));
        let general = format_of(own, own);
        let has_groups = self.read_groups(own)?;
        let has_own_formats = self.read_single_modules(own)?;
        match general {
            _ if has_groups => {}
            None if has_own_formats => {}
            None => return Err(unknown_method(own)),
            Some(format) => {
                let listed = texts(own.get("modules_in_block_to_quantize"));
                let mut targets = match format.kind {
                    _ if !listed.is_empty() => self.targets(listed),
                    Quantization::Mlx => vec![Target::Everything],
                    _ if own.text("quant_method") == "mxfp4" => vec![Target::RoutedExperts],
                    _ => vec![Target::Layers],
                };
                targets.extend(self.targets(own.is_set("lm_head").then_some("lm_head")));
                self.add(targets, Some(format));
            }
        }
        let is_harmless = |key: &&str| HARMLESS_KEYS.split_whitespace().any(|known| known == *key);
        let is_module = |key: &&str| key.contains('.');
        let unread = unknown_keys::unread(own).into_iter();
        let unknown = unread.filter(|key| !is_harmless(key) && !is_module(key));
        self.not_understood.extend(unknown.map(String::from));
        Ok(())
    }

    /// compressed-tensors and ModelOpt have groups of modules, each with a format.
    fn read_groups(&mut self, own: Config<'_>) -> Result<bool, Fault> {
        let groups = own.get("config_groups").and_then(Value::as_object);
        for (name, section) in groups.into_iter().flatten() {
            let group = Config { section, ..own };
            let format = match group.nested("weights") {
                Some(weights) => Some(group_format(weights, group, own)?),
                None => None,
            };
            let targets = match group.get("targets") {
                None => vec![Target::Layers],
                listed => self.targets(texts(listed)),
            };
            let unused_group = Cell::new(Some(format!("{name}, whose targets match no module")));
            self.ordered.push(Rule { targets, format, unused_group });
        }
        Ok(groups.is_some_and(|groups| !groups.is_empty()))
    }

    /// ModelOpt, AutoRound, GPTQ and MLX can each give a module settings of its own.
    fn read_single_modules(&mut self, own: Config<'_>) -> Result<bool, Fault> {
        let entries = |section: Option<&'_ Value>| {
            section.and_then(Value::as_object).cloned().into_iter().flatten()
        };
        let named = ["quantized_layers", "extra_config"].into_iter();
        let named = named.flat_map(|key| entries(own.get(key)));
        let of_mlx = entries(Some(own.section)).filter(|(key, _)| key.contains('.'));
        let before = self.ordered.len();
        for (name, section) in named.chain(of_mlx).chain(entries(own.get("dynamic")).map(gptq_rule))
        {
            let module = Config { section: &section, ..own };
            let format = match module.number(&["bits"]) {
                _ if section == false => None,
                Some(16.0..) => None,
                _ => Some(format_of(module, own).ok_or_else(|| unknown_method(module))?),
            };
            let targets = self.targets([name.as_str()]);
            self.add(targets, format);
        }
        Ok(self.ordered.len() > before)
    }
}

/// Converts an entry of GPTQ's `dynamic` section. Its key is a regular expression, and the prefix
/// `-:` leaves the matching modules unquantised.
fn gptq_rule((rule, settings): (String, Value)) -> (String, Value) {
    match rule.strip_prefix("-:") {
        Some(source) => (format!("re:{source}"), false.into()),
        None => (format!("re:{}", rule.trim_start_matches("+:")), settings),
    }
}

/// All text in a list, or in a list of lists.
fn texts(value: Option<&Value>) -> Vec<&str> {
    match value {
        Some(Value::Array(items)) => items.iter().flat_map(|item| texts(Some(item))).collect(),
        other => other.and_then(Value::as_str).into_iter().collect(),
    }
}

fn method(section: Config<'_>) -> String {
    let keys = ["quant_method", "quant_algo", "format", "mode", "data_type"];
    keys.map(|key| section.text(key)).join(" ").replace("mx_fp", "mxfp")
}

fn unknown_method(section: Config<'_>) -> Fault {
    format!(
        "the size of its quantisation, {:?}, cannot be estimated; give the folder of its weights \
        or its id on the Hub instead",
        method(section).trim()
    )
    .into()
}

/// The format that a `module`'s settings describe. Missing settings come from the `whole` section.
fn format_of(module: Config<'_>, whole: Config<'_>) -> Option<Format> {
    let number = |keys| module.number(keys).or_else(|| whole.number(keys));
    let bits = number(&["bits", "num_bits", "w_bit"]).filter(|&bits| bits <= 32.0);
    let group = number(&["group_size", "q_group_size"]).unwrap_or(f64::INFINITY);
    let block = number(&["weight_block_size"]);
    // Only MLX's configurations name no method. In them, a module with its own settings has integer
    // values unless it says otherwise.
    let is_mlx = whole.get("quant_method").or(whole.get("quant_algo")).is_none()
        && whole.get("format").is_none();
    let own = method(module);
    let method = if own.trim().is_empty() && !is_mlx { method(whole) } else { own };
    let is = |name| method.contains(name);
    let (bits, kind) = match bits {
        _ if is_mlx && (is("mxfp") || is("nvfp4")) => (bits? + 8.0 / group, Quantization::Mlx),
        Some(bits) if is_mlx => (bits + 32.0 / group, Quantization::Mlx),
        _ if is("mxfp4") => return Some(MXFP4),
        _ if is("nvfp4") => return Some(NVFP4),
        _ if is("mxfp8") => return Some(MXFP8),
        Some(bits) => (bits + (16.0 + bits) / group, Quantization::Integer),
        None if is("w4a") || is("int4") => (4.0 + 16.0 / group, Quantization::Unknown),
        None if whole.is_set("load_in_4bit") => {
            let scale_bits = if whole.is_set("bnb_4bit_use_double_quant") { 8.0 } else { 32.0 };
            (4.0 + scale_bits / 64.0, Quantization::Bitsandbytes)
        }
        None if whole.is_set("load_in_8bit") => (8.0, Quantization::Bitsandbytes),
        None if is("fp8") || is("int8") => {
            let kind = match block {
                _ if is("int8") => Quantization::Integer,
                None if !is("w8a8_fp8") => Quantization::Fp8PerTensor,
                _ => Quantization::Fp8,
            };
            (8.0 + block.map_or(0.0, |side| 32.0 / (side * side)), kind)
        }
        None => return None,
    };
    whole.accept(&["load_in_8bit", "bnb_4bit_use_double_quant"]);
    Some(Format { bits, kind })
}

/// The format of a `group`'s `weights`.
fn group_format(
    weights: Config<'_>,
    group: Config<'_>,
    whole: Config<'_>,
) -> Result<Format, Fault> {
    let Some(bits) = weights.number(&["num_bits"]).filter(|&bits| bits <= 32.0) else {
        fail!("a group of its quantisation has no num_bits");
    };
    let size = weights.number(&["group_size"]).unwrap_or(f64::INFINITY);
    let stated = method(if group.get("format").is_some() { group } else { whole });
    let is_float = match weights.text("type").as_str() {
        "" => stated.contains("fp") || stated.contains("float"),
        kind => kind == "float",
    };
    Ok(match (bits as u32, size as u32) {
        (4, 16) if is_float => NVFP4,
        (4, _) if is_float => MXFP4,
        (8, 32) if is_float => MXFP8,
        _ if is_float => {
            let inputs = group.nested("input_activations");
            let is_static = inputs.is_some_and(|inputs| !inputs.is_set("dynamic"));
            let is_fine = ["channel", "block"].contains(&weights.text("strategy").as_str());
            let kind =
                if is_fine && !is_static { Quantization::Fp8 } else { Quantization::Fp8PerTensor };
            Format { bits, kind }
        }
        _ => {
            let zero_bits = if weights.is_set("symmetric") { 0.0 } else { bits };
            Format { bits: bits + (16.0 + zero_bits) / size, kind: Quantization::Integer }
        }
    })
}
