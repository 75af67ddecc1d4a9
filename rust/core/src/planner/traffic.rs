//! What decoding a token reads, and how efficiently an engine reads it.

use serde::Serialize;

use super::{Misses, Plan, Tier};
use crate::model::ModelProfile;

/// Bytes through each channel, for one token.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[allow(missing_docs, reason = "they are the channels")]
pub struct Traffic {
    pub device: f64,
    pub host: f64,
    pub link: f64,
    pub disk: f64,
}

impl Traffic {
    /// For an engine that computes in one place, to which it copies whatever is elsewhere.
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

/// How near an engine comes to a machine's rates.
#[derive(Clone, Copy)]
pub(super) struct Pace {
    /// The share of the memory's rate at which its kernels go through weights.
    pub efficiency: f64,
    /// What a layer takes whatever its size.
    pub layer_seconds: f64,
    /// The share of the time for copies and reads that computing with resident experts can hide.
    pub overlap: f64,
    /// It may be faster or slower by this factor.
    pub spread: f64,
}

impl Pace {
    /// Of an engine that replays CUDA graphs. It was not compared with real runs.
    pub const GPU_SERVER: Self =
        Self { efficiency: 0.7, layer_seconds: 60e-6, overlap: 0.0, spread: 2.0 };
}
