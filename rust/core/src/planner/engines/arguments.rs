//! The words and numbers that go in engines' commands.

use crate::planner::{Flags, Plan, Request, Tier};
use crate::size::GIB;

/// The model as engines take it: a path, or the id of a repository.
pub(super) fn model_word(plan: &Plan) -> String {
    let repository = plan.hub.as_ref().map(|hub| &hub.repository);
    repository.or(plan.model.as_ref()).map_or("MODEL".into(), Clone::clone)
}

/// Only the `flag` for the revision of a model on the Hub, if one was asked for.
pub(super) fn revision(flag: &str, request: &Request) -> Flags {
    let mut flags = Flags::default();
    if let Some(revision) = request.hub.as_ref().and_then(|hub| hub.revision.as_ref()) {
        flags.set(flag, revision);
    }
    flags
}

/// To three places. Engines refuse 0 and 1.
pub(super) fn fraction(part: u64, whole: u64) -> f64 {
    let rounded = format!("{:.3}", part as f64 / whole.max(1) as f64);
    rounded.parse().unwrap_or(0.0_f64).clamp(0.001, 0.99)
}

/// To six places.
pub(super) fn gibibytes(bytes: u64, round: fn(f64) -> f64) -> f64 {
    round(bytes as f64 / GIB as f64 * 1e6) / 1e6
}

/// The budget where a plan computes, and the memory that is free there.
pub(super) fn budget_and_free(plan: &Plan) -> (u64, u64) {
    let budget = match plan.compute_tier() {
        Tier::Device => plan.device_budget_bytes,
        Tier::Host => plan.host_budget_bytes,
    };
    (budget, plan.hardware.free_bytes(plan.compute_tier()).unwrap_or(budget))
}
