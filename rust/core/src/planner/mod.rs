//! From a model's sizes and a machine's free memory to a plan that fits. It does no I/O.
//!
//! `backend` and `engines` propose [`Layout`]s for each rung of the ladder, best first. `usage`
//! alone says what a layout costs, and the first that fits is the plan.

mod backend;
mod engines;
mod error;
mod explain;
mod feedback;
mod hardware;
mod holding;
mod job;
mod plan;
mod record;
mod usage;
mod versioned;

use crate::size::Size;
pub use error::PlanError;
use explain::Rejected;
use hardware::Budgets;
pub use hardware::{Hardware, Tier};
use job::Job;
pub use job::Request;
pub use plan::{
    Allocation, Content, ExpertCache, Layout, Level, ModelShape, Offload, Plan, Reason, Residency,
};
pub use record::RunRecord;
use usage::Usage;
pub use versioned::Versioned;

use crate::config::{RuntimeType, WireEnum};
use crate::model::ModelProfile;

/// Plans the memory for a model whose `profile` has passed its check.
pub fn plan(profile: &ModelProfile, request: &Request) -> Result<Plan, PlanError> {
    if let Some(cap) = request.memory {
        let (profile, request) = holding::capped(profile, request, cap);
        return plan(&profile, &request).map_err(|error| holding::blame_cap(error, &request, cap));
    }
    let job = Job::new(profile, request, engines::history(request.runtime));
    engines::check_possible(request.runtime, job.budgets)?;
    let mut rejected = Vec::new();
    for &rung in Residency::MEMBERS {
        // Drafting is given up sooner than a rung, so that more memory never gives a worse one.
        let layouts = job.draft_choices().flat_map(|draft| layouts(&job, rung, draft));
        let mut closest: Option<Usage> = None;
        for layout in layouts {
            let usage = Usage::of(&job, &layout);
            if usage.fits(job.budgets) {
                return Ok(finish(&job, &layout, &rejected));
            }
            closest =
                closest.into_iter().chain([usage]).min_by_key(|usage| usage.excess(job.budgets));
        }
        rejected.push((rung, closest));
    }
    Err(explain::too_little(&job, &rejected))
}

/// What a plan for the CPU leaves the experts of a host with `free_bytes`. If the engine holds
/// `other_bytes` of weights beside them, those count in place of the profile's.
pub fn cache_bytes(
    profile: &ModelProfile,
    other_bytes: Option<u64>,
    free_bytes: Option<u64>,
) -> Result<u64, PlanError> {
    let held =
        other_bytes.and_then(|bytes| profile.as_held(bytes, vec![0; profile.num_layers]).ok());
    let hardware =
        Hardware { device_free_bytes: Some(0), host_free_bytes: free_bytes, ..Hardware::default() };
    let chosen = plan(held.as_ref().unwrap_or(profile), &Request::new(hardware))?;
    let room =
        chosen.layout.expert_cache.map_or(chosen.host_budget_bytes, |cache| cache.host_bytes);
    Ok(room.max(profile.slot_bytes))
}

fn layouts(job: &Job<'_>, rung: Residency, draft_tokens: usize) -> Vec<Layout> {
    let resident = Layout { draft_tokens, ..Layout::default() };
    let base = Layout { residency: rung, ..resident };
    match (rung, job.request.runtime) {
        (Residency::FullyResident, _) => vec![resident],
        (Residency::LayerwiseHost, _) if !job.budgets.has_two_tiers() => Vec::new(),
        (_, None) => backend::layouts(job, base),
        (_, Some(RuntimeType::Sglang)) => engines::sglang(job, base),
        (_, Some(RuntimeType::Vllm)) => engines::vllm(job, base),
        (_, Some(RuntimeType::Trtllm | RuntimeType::External)) => Vec::new(),
    }
}

fn finish(job: &Job<'_>, fresh: &Layout, rejected: &[Rejected]) -> Plan {
    let fastest = feedback::fastest(job);
    let layout = fastest.as_ref().map_or(*fresh, |prior| prior.layout);
    let Request { name, runtime, worker, hardware, policy, .. } = job.request;
    let usage = Usage::of(job, &layout);
    Plan {
        model: name.clone(),
        shape: ModelShape::of(job.profile),
        runtime: *runtime,
        worker: *worker,
        hardware: hardware.clone(),
        context_tokens: job.context_tokens,
        request_tokens: job.context_tokens.min(job.profile.max_context_tokens.unwrap_or(u64::MAX)),
        layout,
        streams_layers: layout.streams_layers(),
        cached_layers: job.cached_layers(layout.draft_tokens),
        max_cached_shards: policy.max_cached_shards,
        device_budget_bytes: job.budgets.of(Tier::Device),
        host_budget_bytes: job.budgets.of(Tier::Host),
        device_bytes: usage.total(Tier::Device),
        host_bytes: usage.total(Tier::Host),
        explanation: explain::reasons(job, fresh, fastest.as_ref(), rejected),
        allocations: usage.into_allocations(),
    }
}
