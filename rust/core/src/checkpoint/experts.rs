//! Finds the routed experts among a checkpoint's tensors, from the tensors' names and shapes.
//!
//! A layer stores its experts in one of two ways. *Numbered* experts each have their own tensors,
//! whose names hold the expert's number after the layer's. *Stacked* experts share tensors of rank
//! 3 or more, whose first axis is the expert.

use std::collections::{BTreeMap, BTreeSet};

use super::naming::{self, Numbered};
use super::tensor::Tensor;
use crate::model::{Encoding, Fault, Hints, MIN_LOOKUP_BYTES, PART_ALIGNMENT, dense, fail};
use crate::placement::MAX_EXPERTS;

/// One weight, scale or bias of each expert in a layer.
#[derive(Debug)]
pub struct Part {
    /// The end of the tensor's name, without the layer's or the expert's number.
    pub name: String,
    /// How its values are stored.
    pub encoding: Encoding,
    /// One expert's shape.
    pub shape: Vec<usize>,
    /// The part's byte offset within a slot.
    pub offset: u64,
    /// One expert's size.
    pub bytes: u64,
    /// Whether the caller asked for this part to directly follow the previous one, with no padding
    /// beyond its alignment.
    pub(crate) is_joined: bool,
    source: Source,
}

/// The tensors that hold a part, as indices into the checkpoint's tensor list.
#[derive(Debug)]
enum Source {
    Numbered(Vec<usize>),
    Stacked(usize),
}

impl Part {
    pub(super) fn is_stacked(&self) -> bool {
        matches!(self.source, Source::Stacked(_))
    }

    /// The index of the tensor that holds an `expert`'s part, and where in that tensor it starts.
    pub(super) fn locate(&self, expert: usize) -> (usize, u64) {
        match &self.source {
            Source::Numbered(tensors) => (tensors[expert], 0),
            Source::Stacked(tensor) => (*tensor, expert as u64 * self.bytes),
        }
    }
}

pub(super) struct Experts {
    pub count: usize,
    /// By the model's own layer number: the parts, in order of name.
    pub layers: BTreeMap<usize, Vec<Part>>,
    /// The total tensor size of each layer, dense or MoE. MTP layers and lookup tables are left
    /// out.
    pub layer_totals: BTreeMap<usize, u64>,
    pub mtp: Mtp,
    /// The tensors that look like routed experts, but are in none of the `layers` or MTP layers.
    pub uncached: Vec<usize>,
}

/// The multi-token prediction (MTP) layers.
pub(super) struct Mtp {
    pub layers: usize,
    /// The size of all their tensors.
    pub bytes: u64,
    /// The size of one expert, for each MTP layer that has routed experts.
    pub expert_bytes: Vec<u64>,
}

/// A layer's tensors: each one's index, and its name after the layer's number.
type Layer<'a> = Vec<(usize, &'a str)>;

impl Experts {
    pub fn find(tensors: &[Tensor], hints: &Hints) -> Result<Self, Fault> {
        let mut layers = BTreeMap::<_, Layer<'_>>::new();
        for (index, tensor) in tensors.iter().enumerate() {
            if let Some(Numbered { before, number, after }) = Numbered::parse(&tensor.name) {
                layers.entry((before, number)).or_default().push((index, after));
            }
        }
        let mut mtp_layers = Vec::new();
        let mut stacks = BTreeMap::<_, Vec<_>>::new();
        for (&(stack, number), layer) in &layers {
            if naming::is_mtp(stack) || layer.iter().any(|(_, name)| naming::is_mtp(name)) {
                mtp_layers.push(layer);
            } else {
                stacks.entry(stack).or_default().push((number, layer));
            }
        }

        // Towers and tables are numbered too, and may be larger than all layers together.
        let expert_bytes = |stack: &Vec<(usize, &Layer<'_>)>| {
            let all = || stack.iter().flat_map(|(_, layer)| layer.iter());
            let named =
                all().filter(|(_, name)| naming::is_moe(name) && !naming::is_never_expert(name));
            let named = total(named.map(|&(index, _)| &tensors[index]));
            let count = hints.num_experts.unwrap_or(0).min(MAX_EXPERTS);
            let unnamed = stack.iter().filter(|_| named == 0);
            let by_shape = unnamed.filter_map(|(_, layer)| parts(tensors, layer, count).ok());
            let by_shape: u128 = by_shape.map(|parts| u128::from(size(&parts))).sum();
            (named, by_shape, total(all().map(|&(index, _)| &tensors[index])))
        };
        let (main, extra): (Vec<_>, Vec<_>) = stacks
            .into_values()
            .max_by_key(expert_bytes)
            .into_iter()
            .flatten()
            .partition(|&(number, _)| hints.main_layers.is_none_or(|layers| number < layers));
        mtp_layers.extend(extra.into_iter().map(|(_, layer)| layer));
        let apparent = || main.iter().map(|(_, layer)| apparent_count(tensors, layer)).max();
        let count = hints.num_experts.or_else(apparent).unwrap_or(0);
        if count > MAX_EXPERTS {
            fail!("it claims an absurd {count} experts in a layer");
        }
        let (mut layers, mut layer_totals) = (BTreeMap::new(), BTreeMap::new());
        let (is_lookup, mut misfit) = (lookup_table_filter(tensors), None);
        for (number, layer) in main {
            let own = layer.iter().map(|&(index, _)| &tensors[index]);
            layer_totals.insert(number, total(own.filter(|tensor| !is_lookup(tensor))));
            let parts =
                parts(tensors, layer, count).map_err(|fault| format!("layer {number}: {fault}"))?;
            misfit = misfit.or_else(|| Some((number, left_over(tensors, layer, &parts)?)));
            if !parts.is_empty() {
                layers.insert(number, laid_out(parts));
            }
        }
        if layers.is_empty() {
            return Err(explain_none(tensors));
        }
        if let Some((number, Tensor { name, shape, .. })) = misfit {
            fail!(
                "layer {number}: tensor {name:?} of shape {shape:?} seems to hold routed experts, but \
                it is neither one expert's nor a stack of {count}"
            );
        }
        let uncached = uncached(tensors, &layers, &mtp_layers);
        let mtp = Mtp::measure(tensors, &mtp_layers, count);
        Ok(Self { count, layers, layer_totals, mtp, uncached })
    }
}

impl Mtp {
    fn measure(tensors: &[Tensor], layers: &[&Layer<'_>], count: usize) -> Self {
        let inside: BTreeSet<_> =
            layers.iter().copied().flatten().map(|&(index, _)| index).collect();
        let own = tensors.iter().enumerate();
        let own =
            own.filter(|(index, tensor)| inside.contains(index) || naming::is_mtp(&tensor.name));
        // An MTP layer whose experts do not match the main model's count is sized as non-expert
        // weights.
        let experts = layers.iter().filter_map(|layer| parts(tensors, layer, count).ok());
        Self {
            layers: layers.len(),
            bytes: total(own.map(|(_, tensor)| tensor)),
            expert_bytes: experts.map(|parts| size(&parts)).filter(|&bytes| bytes > 0).collect(),
        }
    }
}

/// The parts of a layer's experts. Empty if the layer is dense.
fn parts(tensors: &[Tensor], layer: &Layer<'_>, count: usize) -> Result<Vec<Part>, Fault> {
    let numbered = numbered_parts(tensors, layer, count)?;
    if numbered.is_empty() { stacked_parts(tensors, layer, count) } else { Ok(numbered) }
}

/// Finds a matrix that is named like an expert weight but belongs to none of the layer's `parts`.
fn left_over<'a>(tensors: &'a [Tensor], layer: &Layer<'_>, parts: &[Part]) -> Option<&'a Tensor> {
    let is_numbered = parts.iter().any(|part| !part.is_stacked());
    let is_left = |&&(index, name): &&(usize, &str)| {
        let Tensor { shape, encoding, .. } = &tensors[index];
        let is_taken = if is_numbered {
            Numbered::parse(name).is_some()
        } else {
            parts.iter().any(|part| part.locate(0).0 == index)
        };
        !is_taken
            && naming::is_expert_weight(name)
            && (shape.len() > 1 || *encoding == Encoding::UNKNOWN)
    };
    layer.iter().find(is_left).map(|&(index, _)| &tensors[index])
}

/// Finds the experts of other modules, such as attention, an encoder or a second decoder.
fn uncached(
    tensors: &[Tensor],
    layers: &BTreeMap<usize, Vec<Part>>,
    mtp_layers: &[&Layer<'_>],
) -> Vec<usize> {
    let mut is_taken = vec![false; tensors.len()];
    let cached = layers.values().flatten().flat_map(|part| match &part.source {
        Source::Numbered(each) => &each[..],
        Source::Stacked(tensor) => std::slice::from_ref(tensor),
    });
    for &index in cached.chain(mtp_layers.iter().copied().flatten().map(|(index, _)| index)) {
        is_taken[index] = true;
    }
    let looks_routed = |Tensor { name, shape, .. }: &Tensor| {
        let is_numbered = || {
            naming::without_digits(name)
                .split('.')
                .skip_while(|word| !word.contains("expert"))
                .any(|word| word.ends_with('#'))
        };
        naming::is_moe(name)
            && !naming::is_never_expert(name)
            && !naming::is_mtp(name)
            && (shape.len() > 2 || shape.len() == 2 && is_numbered())
    };
    (0..tensors.len()).filter(|&index| !is_taken[index] && looks_routed(&tensors[index])).collect()
}

/// Returns a predicate for the large lookup tables among `tensors`. Their sizes are summed, as one
/// table may be split into many tensors.
pub(super) fn lookup_table_filter(tensors: &[Tensor]) -> impl Fn(&Tensor) -> bool + use<> {
    let is_table =
        |tensor: &Tensor| naming::is_table(&tensor.name) && !naming::is_mtp(&tensor.name);
    let are_large = total(tensors.iter().filter(|tensor| is_table(tensor))) > MIN_LOOKUP_BYTES;
    move |tensor| are_large && is_table(tensor)
}

/// Infers a layer's number of experts from its tensors, for when no configuration gives it.
fn apparent_count(tensors: &[Tensor], layer: &Layer<'_>) -> usize {
    let routed =
        layer.iter().filter(|(_, name)| naming::is_moe(name) && !naming::is_not_routed(name));
    let count =
        |&(index, name): &(usize, &str)| match (Numbered::parse(name), &tensors[index].shape[..]) {
            (Some(expert), _) => expert.number.saturating_add(1),
            (None, &[experts, _, _, ..]) => experts,
            (None, _) => 0,
        };
    routed.map(count).max().unwrap_or(0)
}

fn numbered_parts(tensors: &[Tensor], layer: &Layer<'_>, count: usize) -> Result<Vec<Part>, Fault> {
    // By list of modules, then by part: each expert's tensor.
    let mut lists = BTreeMap::<_, BTreeMap<_, BTreeMap<_, _>>>::new();
    for &(index, name) in layer {
        if let Some(Numbered { before, number, after }) = Numbered::parse(name)
            && !naming::is_not_routed(before)
        {
            lists.entry(before).or_default().entry(after).or_default().insert(number, index);
        }
    }
    // A list that has only the right length is something else if experts are named beside it.
    let has_named = lists.keys().any(|list| naming::is_moe(list))
        || layer.iter().any(|(_, name)| naming::is_expert_weight(name));
    lists.retain(|list, parts| {
        naming::is_moe(list) || !has_named && parts.values().all(|part| part.len() == count)
    });
    if lists.len() > 1 {
        fail!("it has several lists of experts: {:?}", lists.keys());
    }
    let mut parts = Vec::new();
    for (name, experts) in lists.into_values().flatten() {
        if let Some(missing) = (0..count).find(|expert| !experts.contains_key(expert)) {
            fail!("expert {missing} of {count} is missing its {name:?}");
        }
        let each: Vec<_> = experts.into_values().collect();
        let first = &tensors[each[0]];
        if let Some(&extra) = each.get(count) {
            fail!(
                "tensor {:?} is beyond the {count} experts of the configuration",
                tensors[extra].name
            );
        }
        let differs =
            |other: &&Tensor| (other.encoding, &other.shape) != (first.encoding, &first.shape);
        if let Some(other) = each.iter().map(|&index| &tensors[index]).find(differs) {
            fail!("tensors {:?} and {:?} differ in type or shape", first.name, other.name);
        }
        let (encoding, shape, bytes) = (first.encoding, first.shape.clone(), first.bytes);
        parts.push(Part {
            name: name.to_owned(),
            encoding,
            shape,
            offset: 0,
            bytes,
            is_joined: false,
            source: Source::Numbered(each),
        });
    }
    Ok(parts)
}

fn stacked_parts(tensors: &[Tensor], layer: &Layer<'_>, count: usize) -> Result<Vec<Part>, Fault> {
    let routed = || layer.iter().filter(|(_, name)| !naming::is_not_routed(name));
    let mut stems = Vec::new();
    for &(index, name) in routed() {
        match tensors[index].shape[..] {
            [experts, _, _, ..] if experts == count && count > 0 => stems.push(naming::stem(name)),
            [experts, _, _, ..] if naming::is_moe(name) && !name.contains("scale") => {
                fail!(
                    "tensor {:?} holds {experts} experts, but a layer has {count}",
                    tensors[index].name
                );
            }
            _ => {}
        }
    }
    let belongs = |&&(index, name): &&(usize, &str)| {
        let is_related =
            |stem: &&str| name.starts_with(stem) || naming::within_experts(name).is_some();
        tensors[index].shape.first() == Some(&count) && stems.iter().any(is_related)
    };
    let part = |&(index, name): &(usize, &str)| {
        let Tensor { encoding, shape, bytes, .. } = &tensors[index];
        Part {
            name: naming::within_experts(name).unwrap_or(name).to_owned(),
            encoding: *encoding,
            shape: shape[1..].to_vec(),
            offset: 0,
            bytes: bytes / count as u64,
            is_joined: false,
            source: Source::Stacked(index),
        }
    };
    Ok(routed().filter(belongs).map(part).collect())
}

pub(super) fn laid_out(mut parts: Vec<Part>) -> Vec<Part> {
    let mut end = 0_u64;
    for part in &mut parts {
        part.offset = end;
        end = slot_end(part);
    }
    parts
}

/// The size of one expert.
pub(super) fn size(parts: &[Part]) -> u64 {
    parts.iter().map(|part| part.bytes).sum()
}

pub(super) fn total<'a>(tensors: impl Iterator<Item = &'a Tensor>) -> u64 {
    tensors.fold(0, |sum, tensor| sum.saturating_add(tensor.bytes))
}

/// Where in a slot the part after this one may start.
pub(super) fn slot_end(part: &Part) -> u64 {
    (part.offset + part.bytes).next_multiple_of(PART_ALIGNMENT)
}

fn explain_none(tensors: &[Tensor]) -> Fault {
    const SHOWN: usize = 16;
    let patterns: BTreeSet<_> =
        tensors.iter().map(|tensor| naming::pattern(&tensor.name)).collect();
    let (moe, others): (Vec<_>, Vec<_>) = patterns.iter().partition(|name| naming::is_moe(name));
    let names: Vec<_> = moe.iter().chain(&others).take(SHOWN).collect();
    let cause =
        if moe.is_empty() { "it seems to be a dense model" } else { "their layout is unknown" };
    let rest = if patterns.len() > SHOWN { " and more" } else { "" };
    let message = format!(
        "no routed experts were found: {cause}. Its tensors are named like {names:?}{rest}"
    );
    if moe.is_empty() { dense(message) } else { message.into() }
}
