//! Command-line flags, and the numbers that go in them.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

use crate::planner::{Plan, Request, Tier};
use crate::size::GIB;

/// Flags in order, each with its value if it takes one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Flags(Vec<(String, Option<String>)>);

impl Flags {
    pub(super) fn set(&mut self, flag: &str, value: impl Display) -> &mut Self {
        self.0.push((flag.into(), Some(value.to_string())));
        self
    }

    pub(super) fn switch(&mut self, flag: &str) -> &mut Self {
        self.0.push((flag.into(), None));
        self
    }

    /// Only the `flag` for the revision of a model on the Hub, if one was asked for.
    pub(super) fn for_revision(flag: &str, request: &Request) -> Self {
        let revision = request.hub.as_ref().and_then(|hub| hub.revision.clone());
        Self(revision.map(|revision| (flag.into(), Some(revision))).into_iter().collect())
    }

    /// The `first` flags, then those of these that they do not name.
    pub(super) fn after(mut self, first: &Self) -> Self {
        self.0.retain(|(flag, _)| first.0.iter().all(|(other, _)| other != flag));
        Self([first.0.clone(), self.0].concat())
    }

    pub(super) fn words(self) -> Vec<String> {
        self.0.into_iter().flat_map(|(flag, value)| [Some(flag), value]).flatten().collect()
    }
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
