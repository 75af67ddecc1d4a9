//! The settings of the automatic memory planner.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::size::GIB;

const USIZE_MAX: u64 = usize::MAX as u64;

/// Why a planner policy was refused.
#[derive(Debug, thiserror::Error)]
pub enum PolicyError {
    /// A field's value is not a whole number in its range.
    #[error("{field} must be a whole number from {} to {}, got {value}", valid.start(), valid.end())]
    Invalid {
        /// The field's name.
        field: &'static str,
        /// The values that it takes.
        valid: RangeInclusive<u64>,
        /// The value as it was given.
        value: String,
    },
    /// The text is not a JSON object.
    #[error("a planner policy must be a JSON object: {0}")]
    Json(#[from] serde_json::Error),
}

/// One field of [`AutomaticPlannerPolicy`], for code that reads or sets fields by name.
pub struct PolicyField {
    /// The name, in Rust, Python and JSON.
    pub name: &'static str,
    valid: RangeInclusive<u64>,
    read: fn(&AutomaticPlannerPolicy) -> u64,
    write: fn(&mut AutomaticPlannerPolicy, u64),
}

impl PolicyField {
    /// The field called `name`, if there is one.
    pub fn named(name: &str) -> Option<&'static Self> {
        AutomaticPlannerPolicy::FIELDS.iter().find(|field| field.name == name)
    }

    /// This field's value in `policy`.
    pub fn get(&self, policy: &AutomaticPlannerPolicy) -> u64 {
        (self.read)(policy)
    }

    /// Sets this field, if `value` is in its range.
    pub fn set(&self, policy: &mut AutomaticPlannerPolicy, value: u64) -> Result<(), PolicyError> {
        if !self.valid.contains(&value) {
            return Err(self.refuse(&value));
        }
        (self.write)(policy, value);
        Ok(())
    }

    /// The error for a `value` that this field cannot take.
    pub fn refuse(&self, value: &dyn ToString) -> PolicyError {
        let (field, valid) = (self.name, self.valid.clone());
        PolicyError::Invalid { field, valid, value: value.to_string() }
    }
}

/// Declares the policy from one list of each field's type, default and valid range.
macro_rules! planner_policy {
    ($($(#[$doc:meta])* $field:ident: $type:ty = $default:expr, $valid:expr;)+) => {
        /// How the planner turns free memory into budgets, and budgets into a plan.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[serde(try_from = "Map<String, Value>")]
        #[non_exhaustive]
        pub struct AutomaticPlannerPolicy {
            $($(#[$doc])* pub $field: $type,)+
        }

        impl Default for AutomaticPlannerPolicy {
            fn default() -> Self {
                Self { $($field: $default,)+ }
            }
        }

        impl AutomaticPlannerPolicy {
            /// Every field, in order of declaration.
            #[allow(clippy::cast_lossless, reason = "the fields' types differ")]
            pub const FIELDS: &'static [PolicyField] = &[$(PolicyField {
                name: stringify!($field),
                valid: $valid,
                read: |policy| policy.$field as u64,
                write: |policy, value| policy.$field = value as $type,
            }),+];
        }
    };
}

planner_policy! {
    /// The device budget when free device memory is unknown.
    device_memory_fallback_bytes: u64 = 4 * GIB, 1..=u64::MAX;
    /// The host budget when free host memory is unknown.
    host_memory_fallback_bytes: u64 = 16 * GIB, 1..=u64::MAX;
    /// The percentage of free memory that a plan leaves unused, for the engine and its activations.
    memory_headroom_percent: u8 = 30, 0..=99;
    /// The percentage of a budget that goes to routed experts when they do not get all spare
    /// memory.
    expert_cache_share_percent: u8 = 40, 1..=99;
    /// Layers kept on the device when layers are streamed.
    device_layer_window: usize = 1, 1..=USIZE_MAX;
    /// Checkpoint shards cached at once.
    max_cached_shards: usize = 4, 1..=USIZE_MAX;
    /// The most tokens to draft with the model's multi-token prediction (MTP) layers; 0 turns that
    /// off.
    embedded_mtp_draft_tokens: usize = 3, 0..=USIZE_MAX;
    /// The tokens that an earlier run must have generated for the planner to use its speed.
    minimum_feedback_tokens: usize = 1, 1..=USIZE_MAX;
}

impl AutomaticPlannerPolicy {
    /// Reads a policy from JSON. Also returns the names of the unknown fields, which it ignored.
    /// Missing fields take their defaults.
    pub fn from_json(text: &str) -> Result<(Self, Vec<String>), PolicyError> {
        let object: Map<String, Value> = serde_json::from_str(text)?;
        let unknown = object.keys().filter(|name| PolicyField::named(name).is_none());
        let unknown = unknown.cloned().collect();
        Ok((object.try_into()?, unknown))
    }
}

impl TryFrom<Map<String, Value>> for AutomaticPlannerPolicy {
    type Error = PolicyError;

    fn try_from(object: Map<String, Value>) -> Result<Self, PolicyError> {
        let mut policy = Self::default();
        for field in Self::FIELDS {
            if let Some(value) = object.get(field.name) {
                field.set(&mut policy, whole_number(value).ok_or_else(|| field.refuse(value))?)?;
            }
        }
        Ok(policy)
    }
}

/// JSON has one number type, so `8e9` and `30.0` are whole numbers too.
fn whole_number(value: &Value) -> Option<u64> {
    let exact = |number: &f64| number.fract() == 0.0 && (0.0..=2f64.powi(53)).contains(number);
    value.as_u64().or_else(|| value.as_f64().filter(exact).map(|number| number as u64))
}
