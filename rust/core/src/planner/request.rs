//! What a user asks the planner for.

use std::num::NonZeroU64;

use serde::Deserialize;

use super::{EngineName, Hardware, HubModel, RunRecord};
use crate::config::{AutomaticPlannerPolicy, RuntimeType, WorkerType};

/// Headroom that a user asks for.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Headroom {
    /// Where the model computes.
    Bytes(u64),
    /// Of each tier's free memory.
    Percent(u8),
}

/// All that a plan depends on, apart from the model's sizes.
#[derive(Clone, Debug, Deserialize)]
pub struct Request {
    /// The model's path or id, for launch commands.
    pub name: Option<String>,
    /// Where that is, if it is on the Hub.
    pub hub: Option<HubModel>,
    /// How free memory becomes budgets, and budgets a plan. Without one, the headroom is what the
    /// engine needs, and the rest is as by default.
    pub policy: Option<AutomaticPlannerPolicy>,
    /// In place of either of those headrooms.
    pub headroom: Option<Headroom>,
    /// The machine.
    pub hardware: Hardware,
    /// `None` is moeplace's own way to run the model.
    pub runtime: Option<RuntimeType>,
    /// In place of the one that the runtime, or the model's files, choose.
    pub engine: Option<EngineName>,
    /// The worker's role.
    pub worker: WorkerType,
    /// Over all requests.
    pub context_tokens: Option<NonZeroU64>,
    /// Whether experts get all that is left, rather than the policy's share.
    pub fill_spare: bool,
    /// A cap on all weights where the model computes, in place of the memory that is free there.
    pub memory: Option<u64>,
    /// Earlier runs, of any model on any machine.
    pub prior_runs: Vec<RunRecord>,
}

impl Request {
    /// Every default, for moeplace's own way to run a model.
    pub fn new(hardware: Hardware) -> Self {
        Self {
            name: None,
            hub: None,
            policy: None,
            headroom: None,
            engine: None,
            hardware,
            runtime: None,
            worker: WorkerType::Regular,
            context_tokens: None,
            fill_spare: true,
            memory: None,
            prior_runs: Vec::new(),
        }
    }
}
