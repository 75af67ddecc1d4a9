//! What the planner asks of an engine.

use crate::model::ModelProfile;
use crate::planner::headroom::Overhead;
use crate::planner::traffic::{Performance, Traffic};
use crate::planner::{Flags, Hardware, Job, Layout, Misses, Plan, Reason, Request, Tier, Usage};

/// Everything that the planner needs to know about an inference engine.
///
/// There are no default methods, so that a new engine cannot inherit another's behaviour unnoticed.
pub(in crate::planner) trait Engine: Sync {
    /// Why the engine cannot run this model with any amount of memory, or `None` if it can.
    fn refusal(&self, profile: &ModelProfile, request: &Request) -> Option<String>;

    /// The part of the `hardware` that the engine can use.
    fn usable(&self, hardware: &Hardware) -> Hardware;

    /// The engine's overhead on a `tier`, beside weights and the KV cache. `computes` says whether
    /// the model computes on that tier.
    fn overhead(&self, tier: Tier, computes: bool) -> Overhead;

    /// The model's sizes once it is loaded, if the engine converts the weights.
    fn converted(&self, profile: &ModelProfile, hardware: &Hardware) -> Option<ModelProfile>;

    /// Whether a plan may use speculative decoding with multi-token prediction (MTP) layers.
    fn can_draft(&self, request: &Request) -> bool;

    /// The size of the KV cache, recurrent states included.
    fn kv_bytes(&self, job: &Job<'_>, draft_tokens: usize) -> u64;

    /// The engine's layouts for the residency of `base`, best first, or the reason that it has
    /// none. It is never called for the fully resident layout.
    fn layouts(&self, job: &Job<'_>, base: Layout) -> Result<Vec<Layout>, &'static str>;

    /// The memory that a layout needs.
    fn usage(&self, job: &Job<'_>, layout: &Layout) -> Usage;

    /// Engine-specific entries for the plan's explanation.
    fn notes(&self, job: &Job<'_>, layout: &Layout) -> Vec<Reason>;

    /// The flags that depend on details of the model or the request that a plan does not keep. They
    /// are stored in the plan, and override those of [`Self::flags`].
    fn settings(&self, job: &Job<'_>, layout: &Layout) -> Flags;

    /// The flags that can be derived from a plan, or `None` if the engine takes no flags.
    fn flags(&self, plan: &Plan) -> Option<Flags>;

    /// The start of the launch command, before the flags.
    fn command(&self, plan: &Plan) -> Vec<String>;

    /// The bytes that decoding one token reads.
    fn traffic(&self, plan: &Plan, profile: &ModelProfile, misses: Misses) -> Traffic;

    /// How close the engine comes to the machine's bandwidths.
    fn performance(&self, plan: &Plan) -> Performance;
}
