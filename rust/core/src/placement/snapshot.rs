//! A pool's state as plain data. Saved pools hold this as JSON, so its names and meanings are a
//! file format: a new field needs a default, and any other change needs a migration.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};

use super::table::{Key, Table};
use super::{LayerStats, OnMiss, PlacementError, PolicyKind, Slots};

/// All that a [`Pool`](super::Pool) needs to carry on. An expert is `layer * num_experts + id`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Snapshot {
    pub(super) num_layers: usize,
    pub(super) num_experts: usize,
    pub(super) slots: Slots,
    pub(super) policy: PolicyKind,
    pub(super) on_miss: OnMiss,
    pub(super) max_loads: Option<usize>,
    pub(super) refresh_interval: usize,
    pub(super) in_flight: usize,
    pub(super) pinned: Vec<Key>,
    /// The slots that hold an expert or are in flight.
    pub(super) in_use: Vec<SlotInUse>,
    /// By layer.
    pub(super) decode_calls: Vec<u64>,
    pub(super) stats: Vec<LayerStats>,
    pub(super) learned: Learned,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct SlotInUse {
    /// The layer, or 0 if the layers share their slots.
    pub region: usize,
    pub slot: usize,
    pub expert: Option<Key>,
    pub prefetched: bool,
    /// The slot may be reused by the call that is this many after the latest.
    pub busy_for: u16,
}

/// What a policy has seen and learned. Any policy can start from any other's.
///
/// `steps` and the true order of `recency` are *history*: they show what single tokens routed, and so their text.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Learned {
    /// Experts that were ever routed, least recent first. Without history, least used first.
    pub recency: Vec<Key>,
    /// By expert, or empty: the calls that routed it.
    pub uses: Vec<u64>,
    /// The latest steps, oldest first. Without history, none.
    pub steps: Vec<Vec<Token>>,
    /// By layer, or empty.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub usage: Vec<SavedUsage>,
    /// The weight of each of the forecast's features, or empty.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub weights: Vec<f32>,
    /// The recent average, for decode calls.
    pub misses_per_call: Option<f32>,
    /// By layer, or empty if no call gave the router's input.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub probes: Vec<SavedProbe>,
}

/// How much a layer's experts are used in the long run.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct SavedUsage {
    /// The calls that the averages are over, up to the number at which old ones begin to fade.
    pub calls: u16,
    /// By expert: 0 if every call routes it, and 4 more for each halving of that share.
    pub rarity: Vec<u8>,
}

/// A linear map from a layer's folded and standardised router input to a hint for each expert.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct SavedProbe {
    /// The inputs that it has seen.
    pub count: u64,
    /// These and `variances` are by input.
    pub means: Vec<f32>,
    pub variances: Vec<f32>,
    /// `[experts / 16, inputs, 16]`, in 128ths.
    pub weights: Vec<i16>,
    /// Those three in their order, little-endian and in Base64, if they are empty. This way a file's
    /// size does not depend on how much was learned.
    #[serde(default)]
    pub packed: String,
}

impl SavedProbe {
    pub fn pack(
        count: u64,
        means: &[f32],
        variances: &[f32],
        weights: impl Iterator<Item = i16>,
    ) -> Self {
        let floats = means.iter().chain(variances).flat_map(|value| value.to_le_bytes());
        let bytes: Vec<_> = floats.chain(weights.flat_map(i16::to_le_bytes)).collect();
        Self { count, packed: BASE64_STANDARD.encode(bytes), ..Self::default() }
    }

    /// With its values in the three lists, which are of other lengths if it has other `inputs`.
    pub fn unpacked(&self, inputs: usize) -> Result<Self, PlacementError> {
        if self.packed.is_empty() {
            return Ok(self.clone());
        }
        let bytes = BASE64_STANDARD
            .decode(&self.packed)
            .map_err(|_| PlacementError::Inconsistent("probes"))?;
        let mut floats = bytes.as_chunks().0.iter().map(|&value| f32::from_le_bytes(value));
        let weights =
            bytes.as_chunks().0.iter().skip(4 * inputs).map(|&value| i16::from_le_bytes(value));
        Ok(Self {
            count: self.count,
            means: floats.by_ref().take(inputs).collect(),
            variances: floats.take(inputs).collect(),
            weights: weights.collect(),
            packed: String::new(),
        })
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Token {
    pub request: i64,
    pub prefill: bool,
    /// By layer: the ids that it routed.
    pub experts: Vec<Vec<i32>>,
}

impl Learned {
    pub(super) fn check(&self, table: &Table) -> Result<(), PlacementError> {
        let is_id = |&id: &i32| usize::try_from(id).is_ok_and(|id| id < table.experts);
        let fits = |token: &Token| {
            token.experts.len() == table.layers && token.experts.iter().flatten().all(is_id)
        };
        require(self.recency.iter().all(|&key| (key as usize) < table.key_count()), "recency")?;
        require([0, table.key_count()].contains(&self.uses.len()), "uses")?;
        require(self.uses.iter().all(|&uses| uses <= MAX_COUNT), "uses")?;
        require([0, table.layers].contains(&self.usage.len()), "usage")?;
        require(self.usage.iter().all(|layer| layer.rarity.len() == table.experts), "usage")?;
        require(self.steps.iter().flatten().all(fits), "steps")
    }
}

/// No pool counts this far, and one that starts here will not overflow.
pub(super) const MAX_COUNT: u64 = u64::MAX >> 1;

pub(super) fn require(holds: bool, field: &'static str) -> Result<(), PlacementError> {
    if holds { Ok(()) } else { Err(PlacementError::Inconsistent(field)) }
}
