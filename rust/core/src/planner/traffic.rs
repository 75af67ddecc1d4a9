//! The inputs of the speed estimate: the bytes that decoding a token reads, and how efficiently an
//! engine reads them.

use serde::Serialize;

use super::{Misses, Plan, Tier};
use crate::model::ModelProfile;

/// The bytes that one token reads from GPU memory, from host memory, over the link between them,
/// and from disk.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[allow(missing_docs, reason = "they are the channels")]
pub struct Traffic {
    pub device: f64,
    pub host: f64,
    pub link: f64,
    pub disk: f64,
}

impl Traffic {
    /// The traffic of an engine that computes on one tier, and copies all other weights to it.
    pub(super) fn with_copies(plan: &Plan, profile: &ModelProfile, misses: Misses) -> Self {
        let (layout, all) = (&plan.layout, profile.token_bytes() as f64);
        let cached = profile.token_bytes_in(0..plan.caches(profile).layers) as f64;
        let moved_layers = match layout.offload {
            _ if layout.layer_window > 0 => profile.num_layers,
            Some(offload) if !offload.experts_only => offload.layers,
            _ => 0,
        };
        let moved = profile.layer_bytes.iter().take(moved_layers).sum::<u64>() as f64;
        let disk = cached * misses.disk + if layout.layers_on_disk { moved } else { 0.0 };
        match plan.compute_tier() {
            Tier::Host => Self { host: all, disk, ..Self::default() },
            Tier::Device if plan.hardware.unified => Self { device: all, disk, ..Self::default() },
            Tier::Device => {
                Self { device: all, host: 0.0, link: cached * misses.first + moved, disk }
            }
        }
    }

    pub(super) fn by_channel(self) -> [f64; 4] {
        [self.device, self.host, self.link, self.disk]
    }
}

/// An engine's efficiency: how close it comes to the machine's bandwidths.
#[derive(Clone, Copy)]
pub(super) struct Performance {
    /// The fraction of the memory bandwidth that its kernels reach.
    pub efficiency: f64,
    /// The fixed overhead of each layer.
    pub layer_seconds: f64,
    /// The fraction of copy and read time that is hidden by computing resident experts meanwhile.
    pub overlap: f64,
    /// The uncertainty: the real speed may be higher or lower by this factor.
    pub spread: f64,
}

impl Performance {
    /// Assumed for engines that replay CUDA graphs. It has not been compared with real runs.
    pub const GPU_SERVER: Self =
        Self { efficiency: 0.7, layer_seconds: 60e-6, overlap: 0.0, spread: 2.0 };
}
