//! From a model's sizes and a machine's free memory to a plan that fits. It does no I/O.
//!
//! An engine proposes [`Layout`]s for each [`Residency`], fastest first, and says what each costs.
//! The first that fits is the plan.

mod advice;
mod engines;
mod error;
mod explain;
mod feedback;
mod hardware;
mod headroom;
mod holding;
mod job;
mod misses;
mod plan;
mod record;
mod speed;
mod usage;
mod versioned;

pub use engines::{EngineName, Flags};
pub use error::PlanError;
use hardware::Budgets;
pub use hardware::{Hardware, Tier};
pub use headroom::Headroom;
use job::Job;
pub use job::{HubModel, Request};
pub use misses::{Caches, Misses};
pub use plan::{
    Allocation, Content, ExpertCache, Layout, Level, ModelShape, Offload, Plan, Reason, Residency,
};
pub use record::RunRecord;
pub use speed::{Channel, Rates, Speed, Traffic};
use usage::Usage;
pub use versioned::Versioned;

use crate::config::{AutomaticPlannerPolicy, WireEnum};
use crate::model::ModelProfile;
use crate::size::Size;

/// The port at which an SGLang prefill worker meets its decode workers.
pub const SGLANG_BOOTSTRAP_PORT: u16 = engines::BOOTSTRAP_PORT;

/// A residency that was passed over: the cost of its layout that came closest, or why it has none.
type Rejected = (Residency, Result<Usage, &'static str>);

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
                .extend(refusal.map(|cause| Reason::warning(engines::NOT_RUNNABLE, cause)));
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

fn fits(engine: EngineName, profile: &ModelProfile, request: &Request) -> bool {
    with_job(engine, profile, request, |job| choose(job).0.is_some())
}

/// Does some `work` with the model and the machine as `engine` sees them.
fn with_job<T>(
    engine: EngineName,
    profile: &ModelProfile,
    request: &Request,
    work: impl FnOnce(&Job<'_>) -> T,
) -> T {
    let request =
        Request { hardware: engine.engine().usable(&request.hardware), ..request.clone() };
    let converted = engine.engine().converted(profile, &request.hardware);
    work(&Job::new(engine, converted.as_ref().unwrap_or(profile), &request))
}

fn choose(job: &Job<'_>) -> (Option<Layout>, Vec<Rejected>) {
    let mut rejected = Vec::new();
    for &residency in Residency::MEMBERS {
        // Drafting is given up before a slower tier is used, so that more memory is never worse.
        let layouts: Result<Vec<_>, _> =
            job.draft_choices().map(|draft| layouts(job, residency, draft)).collect();
        let mut closest = layouts.as_ref().map(|_| None).map_err(|&cause| cause);
        for layout in layouts.into_iter().flatten().flatten() {
            let usage = job.usage(&layout);
            if usage.fits(job.budgets) {
                return (Some(layout), rejected);
            }
            let others = closest.ok().flatten().into_iter();
            closest = Ok(others.chain([usage]).min_by_key(|usage| usage.excess(job.budgets)));
        }
        rejected.push((residency, closest.map(Option::unwrap_or_default)));
    }
    (None, rejected)
}

fn layouts(
    job: &Job<'_>,
    residency: Residency,
    draft_tokens: usize,
) -> Result<Vec<Layout>, &'static str> {
    let base = Layout { residency, draft_tokens, ..Layout::default() };
    match (residency, job.budgets) {
        (Residency::FullyResident, _) => Ok(vec![base]),
        (Residency::LayerwiseHost, Budgets::Host(_)) => Err("there is no GPU to offload from"),
        (Residency::LayerwiseHost, Budgets::Unified(_)) => {
            Err("in unified memory, offloading frees nothing")
        }
        _ => job.engine.engine().layouts(job, base),
    }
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
