//! From a model's sizes and a machine's free memory to a plan that fits. It does no I/O.
//!
//! An engine proposes [`Layout`]s for each [`Residency`], fastest first, and says what each costs.
//! The first that fits is the plan.

mod advice;
mod engine_name;
mod engines;
mod error;
mod explain;
mod feedback;
mod flags;
mod hardware;
mod headroom;
mod holding;
mod job;
mod misses;
mod plan;
mod record;
mod request;
mod search;
mod speed;
#[cfg(test)]
mod tests;
mod traffic;
mod usage;
mod versioned;

pub use engine_name::EngineName;
pub use error::PlanError;
pub use flags::Flags;
use hardware::Budgets;
pub use hardware::{Hardware, Tier};
use job::Job;
pub use misses::{Caches, Misses};
pub use plan::{
    Allocation, Content, ExpertCache, HubModel, Layout, Level, ModelShape, Offload, Plan, Reason,
    Residency,
};
pub use record::RunRecord;
pub use request::{Headroom, Request};
use search::{Rejected, choose, fits, with_job};
pub use speed::{Channel, Rates, Speed};
pub use traffic::Traffic;
use usage::Usage;
pub use versioned::Versioned;

use crate::config::AutomaticPlannerPolicy;
use crate::model::ModelProfile;
use crate::size::Size;

/// The port at which an SGLang prefill worker meets its decode workers.
pub const SGLANG_BOOTSTRAP_PORT: u16 = engines::BOOTSTRAP_PORT;

/// Plans the memory for a model whose `profile` has passed its check.
///
/// An engine that was asked for and cannot run the model is an error. If the model's files chose it,
/// there is still a plan for a serving loop of the user's own, but with no command.
pub fn plan(profile: &ModelProfile, request: &Request) -> Result<Plan, PlanError> {
    let engine = request.engine.map_or_else(|| EngineName::choose(request.runtime, profile), Ok)?;
    let refusal = advice::refusal(engine, profile, request);
    match refusal {
        Some(cause) if request.engine.is_some() || request.runtime.is_some() => {
            Err(PlanError::Impossible(cause))
        }
        _ => {
            let mut plan = plan_for(engine, profile, request)?;
            plan.explanation
                .extend(refusal.map(|cause| Reason::warning(plan::NOT_RUNNABLE, cause)));
            Ok(plan)
        }
    }
}

/// What a plan for the CPU leaves the experts of a host with `free_bytes`. If the engine holds
/// `other_bytes` of weights beside them, those count in place of the profile's. The engine and its
/// context are unknown, so the default policy's large headroom is kept.
pub fn cache_bytes(
    profile: &ModelProfile,
    other_bytes: Option<u64>,
    free_bytes: Option<u64>,
) -> Result<u64, PlanError> {
    let held =
        other_bytes.and_then(|bytes| profile.as_held(bytes, vec![0; profile.num_layers]).ok());
    let policy = Some(AutomaticPlannerPolicy::default());
    let request = Request { policy, ..Request::new(Hardware::cpu(free_bytes)) };
    let chosen = plan_for(EngineName::Transformers, held.as_ref().unwrap_or(profile), &request)?;
    let room =
        chosen.layout.expert_cache.map_or(chosen.host_budget_bytes, |cache| cache.host_bytes);
    Ok(room.max(profile.slot_bytes))
}

fn plan_for(
    engine: EngineName,
    profile: &ModelProfile,
    request: &Request,
) -> Result<Plan, PlanError> {
    with_job(engine, profile, request, |job| match choose(job) {
        (Some(layout), rejected) => Ok(finish(job, &layout, &rejected)),
        (None, rejected) => {
            Err(holding::blame_cap(advice::too_little(job, profile, &rejected), job))
        }
    })
}

fn finish(job: &Job<'_>, fresh: &Layout, rejected: &[Rejected]) -> Plan {
    let fastest = feedback::fastest(job);
    let layout = fastest.as_ref().map_or(*fresh, |prior| prior.layout);
    let Request { name, hub, worker, hardware, .. } = job.request;
    let usage = job.usage(&layout);
    Plan {
        model: name.clone(),
        hub: hub.clone(),
        shape: ModelShape::of(job.profile),
        runtime: job.engine.runtime(),
        engine: Some(job.engine),
        worker: *worker,
        hardware: hardware.clone(),
        context_tokens: job.context_tokens,
        request_tokens: job.context_tokens.min(job.profile.max_context_tokens.unwrap_or(u64::MAX)),
        layout,
        streams_layers: layout.streams_layers(),
        cached_layers: job.cached_layers(layout.draft_tokens),
        max_cached_shards: job.policy.max_cached_shards,
        device_budget_bytes: job.budgets.of(Tier::Device),
        host_budget_bytes: job.budgets.of(Tier::Host),
        device_bytes: usage.total(Tier::Device),
        host_bytes: usage.total(Tier::Host),
        settings: job.engine.engine().settings(job, &layout),
        explanation: explain::reasons(job, fresh, fastest.as_ref(), rejected),
        allocations: usage.into_allocations(),
    }
}
