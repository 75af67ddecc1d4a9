//! Formats the values that go in engines' command lines.

use crate::planner::{Flags, Plan, Request, Tier};
use crate::size::GIB;

/// The model argument: a path, or the id of a repository on the Hub.
pub(super) fn model_argument(plan: &Plan) -> String {
    let repository = plan.hub.as_ref().map(|hub| &hub.repository);
    repository.or(plan.model.as_ref()).map_or("MODEL".into(), Clone::clone)
}

/// Flags that set `flag` to the model's revision on the Hub. Empty if no revision was asked for.
pub(super) fn revision(flag: &str, request: &Request) -> Flags {
    let mut flags = Flags::default();
    if let Some(revision) = request.hub.as_ref().and_then(|hub| hub.revision.as_ref()) {
        flags.set(flag, revision);
    }
    flags
}

/// `part / whole`, to three decimal places. It is clamped because engines refuse 0 and 1.
pub(super) fn fraction(part: u64, whole: u64) -> f64 {
    let rounded = format!("{:.3}", part as f64 / whole.max(1) as f64);
    rounded.parse().unwrap_or(0.0_f64).clamp(0.001, 0.99)
}

/// `bytes` in GiB, rounded by `round` to six decimal places.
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
