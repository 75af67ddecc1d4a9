//! [`RunRecord`]: the measured speed of a plan, which the planner can learn from.

use serde::{Deserialize, Serialize};

use super::{Plan, Versioned};

/// How fast a plan ran.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunRecord {
    /// The plan that was followed.
    pub plan: Plan,
    /// Tokens that were decoded, without the prompt's.
    pub generated_tokens: u64,
    /// The time that they took.
    pub decode_seconds: f64,
}

impl Versioned for RunRecord {
    const KIND: &'static str = "run record";
    const VERSION: u64 = 1;

    fn fault(&self) -> Option<&'static str> {
        let is_timed = self.decode_seconds > 0.0 && self.decode_seconds.is_finite();
        self.plan.fault().or((!is_timed).then_some("decode_seconds must be above zero"))
    }
}
