//! How much of the free memory a plan leaves alone.

use super::hardware::percent;
use super::{Budgets, Headroom, Request, Tier};
use crate::config::AutomaticPlannerPolicy;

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

/// What a `request` leaves an engine, whose `need` is by tier and by whether the model computes there.
pub(super) fn budgets(request: &Request, need: impl Fn(Tier, bool) -> Need) -> Budgets {
    let (hardware, policy) = (&request.hardware, request.policy.unwrap_or_default());
    let budget = |tier, computes, fallback| match (request.memory, hardware.free_bytes(tier)) {
        (Some(cap), _) if computes => cap.max(1),
        (_, Some(free)) => less_headroom(request, need(tier, computes), computes, free),
        (_, None) => fallback,
    };
    let host_fallback = policy.host_memory_fallback_bytes;
    match hardware.device_free_bytes {
        Some(0) => Budgets::Host(budget(Tier::Host, true, host_fallback)),
        _ if hardware.unified => Budgets::Unified(budget(Tier::Device, true, host_fallback)),
        _ => Budgets::Separate {
            device: budget(Tier::Device, true, policy.device_memory_fallback_bytes),
            host: budget(Tier::Host, false, host_fallback),
        },
    }
}

fn less_headroom(request: &Request, need: Need, computes: bool, free: u64) -> u64 {
    let less = |kept: u8| percent(free, 100 - kept.min(100));
    let budget = match (request.headroom, request.policy) {
        (Some(Headroom::Percent(kept)), _) => less(kept),
        (Some(Headroom::Bytes(kept)), _) if computes => free.saturating_sub(kept),
        (_, Some(policy)) => less(policy.memory_headroom_percent),
        // The needs are those of large models. A small machine still gets a plan, with a warning.
        (_, None) => {
            let least = less(AutomaticPlannerPolicy::default().memory_headroom_percent);
            free.saturating_sub(need.of(free)).max(least)
        }
    };
    // A budget of zero would say that there is no such tier.
    budget.max(1)
}
