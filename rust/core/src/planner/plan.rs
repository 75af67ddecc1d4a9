//! A plan, and its JSON.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::explain::Reason;
use super::{Allocation, Hardware, Tier};
use crate::checkpoint::ModelProfile;
use crate::config::{RuntimeType, WorkerType, wire_enum};

wire_enum! {
    /// The slowest tier that a plan uses: the rungs of the ladder, best first.
    #[derive(Default)]
    Residency as "residency" {
        /// Everything is where the model computes.
        #[default]
        FullyResident = "fully_resident",
        /// What is not on the device is in host memory.
        LayerwiseHost = "layerwise_host",
        /// Some weights are read from disk as they are needed.
        DenseDiskStream = "dense_disk_stream",
    }
}

/// Room for routed experts. The host's are copies: an expert on the device keeps its host slot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the names say it all")]
pub struct ExpertCache {
    pub device_bytes: u64,
    pub host_bytes: u64,
    pub device_slots: u64,
    pub host_slots: u64,
}

impl ExpertCache {
    /// A `tier`'s bytes and slots.
    pub fn of(self, tier: Tier) -> (u64, u64) {
        match tier {
            Tier::Device => (self.device_bytes, self.device_slots),
            Tier::Host => (self.host_bytes, self.host_slots),
        }
    }

    pub(super) fn set(&mut self, tier: Tier, bytes: u64, slots: u64) {
        match tier {
            Tier::Device => (self.device_bytes, self.device_slots) = (bytes, slots),
            Tier::Host => (self.host_bytes, self.host_slots) = (bytes, slots),
        }
    }
}

/// Weights that an engine keeps in host memory for good, whatever the routing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offload {
    /// They are from this many layers, starting at the first.
    pub layers: usize,
    /// Whether the rest of those layers stays on the device.
    pub experts_only: bool,
    /// Their size.
    pub bytes: u64,
}

/// The choices that make a plan. All of its figures follow from them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    /// The slowest tier used.
    pub residency: Residency,
    /// The most tokens that the MTP layers draft; 0 leaves those layers unloaded.
    pub draft_tokens: usize,
    /// How many streamed layers, without their experts, are held at once; 0 if none is streamed.
    pub layer_window: usize,
    /// Whether streamed layers come from disk, rather than from host memory.
    pub layers_on_disk: bool,
    /// Slots that follow the routing.
    pub expert_cache: Option<ExpertCache>,
    /// What an engine without such slots does instead.
    pub offload: Option<Offload>,
}

impl Layout {
    /// Whether weights other than experts move.
    pub fn streams_layers(&self) -> bool {
        self.layer_window > 0 || self.offload.is_some_and(|offload| !offload.experts_only)
    }
}

/// Enough of a profile to build a pool, and to tell models apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "they are the profile's")]
pub struct ModelShape {
    pub num_layers: usize,
    pub num_moe_layers: usize,
    pub num_experts: usize,
    pub top_k: usize,
    pub slot_bytes: u64,
}

impl ModelShape {
    pub(super) fn of(profile: &ModelProfile) -> Self {
        let ModelProfile { num_layers, num_experts, top_k, slot_bytes, .. } = *profile;
        Self {
            num_layers,
            num_moe_layers: profile.moe_layers.len(),
            num_experts,
            top_k,
            slot_bytes,
        }
    }
}

/// Where a model's weights go, and why.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "they are the request's, or their names say it all")]
pub struct Plan {
    /// The model's path or id.
    pub model: Option<String>,
    pub shape: ModelShape,
    pub runtime: Option<RuntimeType>,
    pub worker: WorkerType,
    pub hardware: Hardware,
    pub context_tokens: u64,
    /// The longest single request.
    pub request_tokens: u64,
    #[serde(flatten)]
    pub layout: Layout,
    pub streams_layers: bool,
    /// The layers of its pools: the MoE layers, then the MTP layers that draft.
    pub cached_layers: usize,
    pub max_cached_shards: usize,
    pub device_budget_bytes: u64,
    pub host_budget_bytes: u64,
    pub device_bytes: u64,
    pub host_bytes: u64,
    pub allocations: Vec<Allocation>,
    pub explanation: Vec<Reason>,
}

/// Something that users store as JSON, with a `version` beside its own fields.
pub trait Versioned: Serialize + DeserializeOwned {
    /// What it is, for messages.
    const KIND: &'static str;
    /// The version that is written. Every earlier one must stay readable.
    const VERSION: u64;

    /// What its types do not rule out.
    fn fault(&self) -> Option<&'static str>;

    /// One line of JSON.
    fn to_json(&self) -> serde_json::Result<String> {
        #[derive(Serialize)]
        struct Stored<'a, T> {
            version: u64,
            #[serde(flatten)]
            value: &'a T,
        }
        serde_json::to_string(&Stored { version: Self::VERSION, value: self })
    }

    /// Reads JSON. Unknown fields are ignored, and a missing version is the first.
    fn from_json(text: &str) -> Result<Self, String> {
        let invalid =
            |cause: &dyn ToString| format!("not a valid {}: {}", Self::KIND, cause.to_string());
        let json: serde_json::Value =
            serde_json::from_str(text).map_err(|error| invalid(&error))?;
        if let Some(version) = json["version"].as_u64().filter(|&version| version > Self::VERSION) {
            return Err(format!(
                "this {} has format version {version}: upgrade moeplace",
                Self::KIND
            ));
        }
        let value: Self =
            serde_path_to_error::deserialize(json).map_err(|error| invalid(&error))?;
        value.fault().map_or(Ok(value), |fault| Err(invalid(&fault)))
    }
}

impl Versioned for Plan {
    const KIND: &'static str = "plan";
    const VERSION: u64 = 1;

    fn fault(&self) -> Option<&'static str> {
        let cache = self.layout.expert_cache.unwrap_or_default();
        let overflows = |tier| {
            let (bytes, slots) = cache.of(tier);
            slots.saturating_mul(self.shape.slot_bytes) > bytes
        };
        (overflows(Tier::Device) || overflows(Tier::Host))
            .then_some("its expert cache has more slots than fit in its bytes")
    }
}
