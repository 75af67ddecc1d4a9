//! The planner's error type.

use super::EngineName;

/// Why no plan is possible, or why a plan cannot be used as asked.
#[derive(Debug, thiserror::Error)]
pub enum PlanError {
    /// The request is for something that the runtime cannot do with any amount of memory.
    #[error("{0}")]
    Impossible(String),
    /// A plan was asked for flags that its engine does not have.
    #[error("this plan's engine takes no flags: plan with runtime= one of sglang, vllm, trtllm")]
    NoFlags,
    /// An engine was given a plan for another one.
    #[error("the plan is for {0}; make one for this engine, with runtime=None")]
    OtherEngine(EngineName),
    /// An engine was given a plan for another model.
    #[error(
        "the plan is for another model: its MoE layers, experts and top-k are {planned:?}, not {actual:?}"
    )]
    OtherModel {
        /// The MoE layers, experts and top-k that the plan was made for.
        planned: (usize, usize, usize),
        /// Those of the model.
        actual: (usize, usize, usize),
    },
    /// Even the smallest layout is over a budget.
    #[error("{message}")]
    TooLittleMemory {
        /// What is missing where, and what to do.
        message: String,
        /// The bytes by which the device's budget, or that of unified memory, falls short.
        device_bytes: u64,
        /// The bytes by which the host's budget falls short.
        host_bytes: u64,
    },
}
