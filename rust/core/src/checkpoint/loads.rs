//! Validates the experts and slots that a caller asks for, before any file is read.

use std::collections::HashSet;

use super::error::CheckpointError;
use crate::model::ModelProfile;
use crate::placement::{Isa, PlacementError, Routing, filled};

/// Why a request failed: it names something that the checkpoint or the caller's buffer lacks, or a
/// file could not be read.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message explains its variant")]
pub enum RequestError {
    #[error("layer {layer} is out of range: the checkpoint has MoE layers 0 to {}", layers - 1)]
    Layer { layer: String, layers: usize },
    #[error("expert {expert} is out of range: a layer has experts 0 to {}", experts - 1)]
    Expert { expert: i128, experts: usize },
    #[error("slot {slot} is out of range: out has {slots} slots")]
    Slot { slot: i128, slots: usize },
    #[error(
        "loads names slot {0} twice; with slots_per_layer, read each layer into its own buffer"
    )]
    SameSlot(usize),
    #[error("part_order names {0:?}, but no expert has such a part; see expert_layout")]
    Part(String),
    #[error("there are {loads} loads, but {slots} slots to read them into")]
    SlotCount { loads: usize, slots: usize },
    #[error("{needed} bytes must be read into room for {room}")]
    Room { needed: u64, room: usize },
    #[error(transparent)]
    File(#[from] CheckpointError),
    #[error(transparent)]
    Routing(#[from] PlacementError),
}

/// An MoE layer and an expert in it, both checked to be in range.
#[derive(Clone, Copy, Debug)]
pub struct ExpertId {
    pub(crate) layer: usize,
    pub(crate) expert: usize,
}

impl ExpertId {
    /// Checks that the model has this `expert` and this MoE `layer`.
    pub fn new(profile: &ModelProfile, layer: i128, expert: i128) -> Result<Self, RequestError> {
        let (layers, experts) = (profile.moe_layers.len(), profile.num_experts);
        Ok(Self {
            layer: index_below(layer, layers)
                .ok_or_else(|| RequestError::Layer { layer: layer.to_string(), layers })?,
            expert: index_below(expert, experts).ok_or(RequestError::Expert { expert, experts })?,
        })
    }

    /// The distinct experts of one layer's `routing`, in order of first appearance.
    pub fn routed(
        profile: &ModelProfile,
        layer: i128,
        routing: &Routing<'_>,
    ) -> Result<Vec<Self>, RequestError> {
        let layer = Self::new(profile, layer, 0)?.layer;
        let mut ids = filled(0, routing.count())?;
        routing.layer_shape("routing")?;
        routing.copy_checked("routing", profile.num_experts, Isa::detect(), &mut ids)?;
        let mut seen = filled(false, profile.num_experts)?;
        let experts = ids.into_iter().filter_map(|id| usize::try_from(id).ok());
        let distinct = experts.filter(|&expert| !std::mem::replace(&mut seen[expert], true));
        Ok(distinct.map(|expert| Self { layer, expert }).collect())
    }

    /// Its id within its layer.
    pub fn expert(self) -> usize {
        self.expert
    }
}

/// Validated (expert, slot) pairs: each expert and each slot exists, and no slot appears twice.
#[derive(Debug)]
pub struct Loads(Vec<(ExpertId, usize)>);

impl Loads {
    /// Checks `rows` of (layer, expert, slot) against a model and a buffer of this many `slots`.
    pub fn new(
        profile: &ModelProfile,
        rows: &Routing<'_>,
        slots: usize,
    ) -> Result<Self, RequestError> {
        if !matches!(rows.shape(), [_, 3] | [0]) {
            let expected = "(n, 3), rows of layer, expert and slot".into();
            return Err(PlacementError::Shape {
                name: "loads",
                expected,
                got: rows.shape().to_vec(),
            }
            .into());
        }
        let mut taken = HashSet::new();
        let load = |row: usize| {
            let [layer, expert, slot] = [0, 1, 2].map(|column| rows.ids().get(3 * row + column));
            let slot = index_below(slot, slots).ok_or(RequestError::Slot { slot, slots })?;
            if !taken.insert(slot) {
                return Err(RequestError::SameSlot(slot));
            }
            Ok((ExpertId::new(profile, layer, expert)?, slot))
        };
        (0..rows.count() / 3).map(load).collect::<Result<_, _>>().map(Self)
    }

    /// Each load's slot. No two are the same.
    pub fn slots(&self) -> impl Iterator<Item = usize> {
        self.0.iter().map(|&(_, slot)| slot)
    }

    pub(super) fn experts(&self) -> impl Iterator<Item = ExpertId> {
        self.0.iter().map(|&(id, _)| id)
    }
}

fn index_below(index: i128, len: usize) -> Option<usize> {
    usize::try_from(index).ok().filter(|&index| index < len)
}
