//! A machine's free memory, and the budgets that follow from it.

use serde::{Deserialize, Serialize};

use crate::config::{AutomaticPlannerPolicy, wire_enum};

/// The machine that a plan is for.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Hardware {
    /// Zero if there is no accelerator; `None` if it is unknown.
    pub device_free_bytes: Option<u64>,
    /// `None` if it is unknown.
    pub host_free_bytes: Option<u64>,
    /// Whether the device and the host draw on the same memory.
    pub unified: bool,
    /// All of the device's memory, for engines that take a fraction of it.
    pub device_total_bytes: Option<u64>,
    /// It keeps the runs of different accelerators apart.
    pub device_name: Option<String>,
}

wire_enum! {
    /// A kind of memory.
    Tier as "tier" {
        /// The accelerator's.
        Device = "device",
        /// The CPU's.
        Host = "host",
    }
}

/// What a plan may use, after headroom.
#[derive(Clone, Copy, Debug)]
pub(super) enum Budgets {
    /// No accelerator: the host computes.
    Host(u64),
    Unified(u64),
    Separate {
        device: u64,
        host: u64,
    },
}

impl Budgets {
    pub fn new(hardware: &Hardware, policy: &AutomaticPlannerPolicy) -> Self {
        let kept = 100 - policy.memory_headroom_percent;
        let budget =
            |free: Option<u64>, fallback| free.map_or(fallback, |free| percent(free, kept).max(1));
        let Hardware { device_free_bytes: device, host_free_bytes: host, unified, .. } = *hardware;
        let host_fallback = policy.host_memory_fallback_bytes;
        match device {
            Some(0) => Self::Host(budget(host, host_fallback)),
            _ if unified => {
                Self::Unified(budget(device.into_iter().chain(host).min(), host_fallback))
            }
            _ => Self::Separate {
                device: budget(device, policy.device_memory_fallback_bytes),
                host: budget(host, host_fallback),
            },
        }
    }

    pub fn of(self, tier: Tier) -> u64 {
        match (self, tier) {
            (Self::Host(_), Tier::Device) => 0,
            (Self::Host(bytes) | Self::Unified(bytes), _)
            | (Self::Separate { device: bytes, .. }, Tier::Device)
            | (Self::Separate { host: bytes, .. }, Tier::Host) => bytes,
        }
    }

    /// Where the model computes.
    pub fn compute_tier(self) -> Tier {
        if matches!(self, Self::Host(_)) { Tier::Host } else { Tier::Device }
    }

    /// The tiers that have an expert cache, if the plan has any.
    pub fn caching_tiers(self) -> impl Iterator<Item = Tier> {
        [self.compute_tier()].into_iter().chain(self.has_two_tiers().then_some(Tier::Host))
    }

    pub fn has_two_tiers(self) -> bool {
        matches!(self, Self::Separate { .. })
    }
}

/// Rounds down.
pub(super) fn percent(bytes: u64, percent: u8) -> u64 {
    (u128::from(bytes) * u128::from(percent) / 100) as u64
}
