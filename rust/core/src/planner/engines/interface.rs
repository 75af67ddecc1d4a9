//! What the planner asks of an engine.

use crate::model::ModelProfile;
use crate::planner::headroom::Need;
use crate::planner::traffic::{Pace, Traffic};
use crate::planner::{Flags, Hardware, Job, Layout, Misses, Plan, Reason, Request, Tier, Usage};

/// It has no default methods, so that a new engine cannot take on another's answers unnoticed.
pub(in crate::planner) trait Engine: Sync {
    /// Why it cannot run a model, whatever the memory.
    fn refusal(&self, profile: &ModelProfile, request: &Request) -> Option<String>;

    /// The part of a machine that it uses.
    fn usable(&self, hardware: &Hardware) -> Hardware;

    /// What it takes of a `tier` beside weights and the KV cache. The model `computes` there, or not.
    fn need(&self, tier: Tier, computes: bool) -> Need;

    /// The model's sizes once it is loaded, if it converts the weights.
    fn converted(&self, profile: &ModelProfile, hardware: &Hardware) -> Option<ModelProfile>;

    /// Whether MTP layers may be planned for.
    fn can_draft(&self, request: &Request) -> bool;

    /// Keys, values and recurrent states.
    fn kv_bytes(&self, job: &Job<'_>, draft_tokens: usize) -> u64;

    /// Its layouts whose slowest tier is that of `base`, best first; or why it has none. It is not
    /// asked for the layout in which everything is resident.
    fn layouts(&self, job: &Job<'_>, base: Layout) -> Result<Vec<Layout>, &'static str>;

    /// What a layout costs.
    fn usage(&self, job: &Job<'_>, layout: &Layout) -> Usage;

    /// What its users should know about a layout.
    fn notes(&self, job: &Job<'_>, layout: &Layout) -> Vec<Reason>;

    /// Flags that follow from the model, which a plan does not hold. They are stored in the plan.
    fn settings(&self, job: &Job<'_>, layout: &Layout) -> Flags;

    /// The flags that follow from a plan, or `None` if it takes no flags.
    fn flags(&self, plan: &Plan) -> Option<Flags>;

    /// The words of its command that come before the flags.
    fn command(&self, plan: &Plan) -> Vec<String>;

    /// What decoding one token reads.
    fn traffic(&self, plan: &Plan, profile: &ModelProfile, misses: Misses) -> Traffic;

    /// How near it comes to a machine's rates.
    fn pace(&self, plan: &Plan) -> Pace;
}
