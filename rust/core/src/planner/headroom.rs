//! How much of the free memory a plan leaves alone.

use serde::Deserialize;

use super::engines::Engine;
use super::hardware::percent;
use super::{Request, Tier};
use crate::config::AutomaticPlannerPolicy;

/// Headroom that a user asks for.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Headroom {
    /// Where the model computes.
    Bytes(u64),
    /// Of each tier's free memory.
    Percent(u8),
}

/// What an engine takes for itself: its code, a GPU's context, and activations.
#[derive(Clone, Copy)]
pub(super) struct Need {
    bytes: u64,
    /// For what grows with the model, such as an allocator's fragments, and for drift.
    percent: u8,
}

impl Need {
    pub const fn new(bytes: u64, percent: u8) -> Self {
        Self { bytes, percent }
    }

    pub fn of(self, free: u64) -> u64 {
        self.bytes + percent(free, self.percent)
    }
}

/// What the headroom leaves of a `tier`'s `free` memory. The model `computes` there, or not.
pub(super) fn budget(
    request: &Request,
    engine: &dyn Engine,
    tier: Tier,
    computes: bool,
    free: u64,
) -> u64 {
    let less = |kept: u8| percent(free, 100 - kept.min(100));
    let budget = match (request.headroom, request.policy) {
        (Some(Headroom::Percent(kept)), _) => less(kept),
        (Some(Headroom::Bytes(kept)), _) if computes => free.saturating_sub(kept),
        (_, Some(policy)) => less(policy.memory_headroom_percent),
        // The needs are those of large models. A small machine still gets a plan, with a warning.
        (_, None) => {
            let least = less(AutomaticPlannerPolicy::default().memory_headroom_percent);
            free.saturating_sub(engine.need(tier, computes).of(free)).max(least)
        }
    };
    // A budget of zero would say that there is no such tier.
    budget.max(1)
}
