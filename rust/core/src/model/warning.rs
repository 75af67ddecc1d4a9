//! Warnings that a profile's sizes may be wrong.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

use crate::config::wire_enum;

wire_enum! {
    /// Why a profile may be wrong.
    WarningCode as "warning" {
        /// The configuration has keys that may change a size, and whose meaning is not known.
        UnknownKeys = "unknown_config_keys",
        /// Some rules of its quantisation could not be applied.
        UnknownQuantization = "unknown_quantization_rules",
        /// The estimate has not been checked against a real model of this type.
        UnknownModelType = "unknown_model_type",
        /// A GGUF file has types that only a fork of llama.cpp knows.
        UnknownTensorTypes = "unknown_tensor_types",
        /// The files lack tensors that the index or the configuration promises.
        TensorsMissing = "tensors_missing",
        /// The safetensors index does not describe the files beside it.
        StaleIndex = "stale_index",
        /// Some tensors look like routed experts, but no cache holds them.
        UncachedExperts = "uncached_experts",
    }
}

/// A warning about a profile. Every plan for the model repeats it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Warning {
    /// A stable code, for programs.
    pub code: WarningCode,
    /// A message, for people.
    pub detail: String,
}

/// Formats `items` for a message: the first twelve, and how many more there are.
pub(crate) fn listed(items: impl IntoIterator<Item = impl Display>) -> String {
    let mut items = items.into_iter();
    let shown: Vec<_> = items.by_ref().take(12).map(|item| format!("{item:.80}")).collect();
    match items.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
