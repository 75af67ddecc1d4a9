//! What each engine can do with memory. `docs/planning.md` names the versions.

use super::job::History;
use super::{Budgets, ExpertCache, Job, Layout, Offload, PlanError, Residency, Tier, Usage};
use crate::config::RuntimeType;
use crate::model::Storage;

const GIB: u64 = 1 << 30;
/// The most slots in a layer, on SGLang's disk tier.
const MOST_TIERED_SLOTS: u64 = 1024;

pub(super) fn check_possible(
    runtime: Option<RuntimeType>,
    budgets: Budgets,
) -> Result<(), PlanError> {
    Err(PlanError::Impossible(match (runtime, budgets) {
        (Some(RuntimeType::External), _) => {
            "the external runtime is an API elsewhere, so it has no local memory to plan"
        }
        (Some(RuntimeType::Trtllm), Budgets::Host(_)) => {
            "trtllm needs a GPU, and this hardware has none: give the device's memory, or another runtime"
        }
        _ => return Ok(()),
    }))
}

/// Why a `rung` has no layouts.
pub(super) fn limit(job: &Job<'_>, rung: Residency) -> &'static str {
    match (job.budgets, job.request.runtime, rung) {
        (Budgets::Host(_), _, Residency::LayerwiseHost) => {
            "there is no accelerator to offload from"
        }
        (Budgets::Unified(_), _, Residency::LayerwiseHost) => {
            "in unified memory, offloading frees nothing"
        }
        (_, Some(RuntimeType::Trtllm), Residency::LayerwiseHost) => "trtllm has no expert offload",
        (_, Some(RuntimeType::Trtllm), _) => "trtllm has no disk tier",
        (_, Some(RuntimeType::Vllm), _) => "vllm has no disk tier",
        (Budgets::Host(_) | Budgets::Unified(_), ..) => {
            "sglang's disk tier needs a GPU with its own memory"
        }
        _ => "sglang's disk tier needs safetensors with a tensor for each expert",
    }
}

/// What a runtime keeps of a context.
pub(super) fn history(runtime: Option<RuntimeType>) -> History {
    // Engines round up to whole blocks and keep one spare. Their sliding-window layers hold a chunk
    // of prompt too, and their prefix caches keep several recurrent states for a request.
    let paged = |slack_tokens| History { spare_tokens: 256, slack_tokens, states: 4 };
    match runtime {
        None => History { spare_tokens: 0, slack_tokens: 0, states: 1 },
        Some(RuntimeType::Vllm) => paged(8192),
        Some(_) => paged(u64::MAX),
    }
}

/// vLLM has no expert cache: it keeps the first layers' parameters in host memory.
pub(super) fn vllm(job: &Job<'_>, base: Layout) -> Vec<Layout> {
    if base.residency != Residency::LayerwiseHost {
        return Vec::new();
    }
    vec![offloaded(job, base, true, 1), offloaded(job, base, false, 1)]
}

/// SGLang pages experts through equal slots in each layer. Without room for top-k of those, it can
/// still offload whole layers, by the GiB.
pub(super) fn sglang(job: &Job<'_>, base: Layout) -> Vec<Layout> {
    let (storage, is_host) = (job.profile.storage, base.residency == Residency::LayerwiseHost);
    let can_page = job.budgets.has_two_tiers()
        && (storage == Storage::Numbered || (storage == Storage::Stacked && is_host));
    // Paging is worth more than drafting, which it refuses.
    let paging = can_page.then(|| paged(job, Layout { draft_tokens: 0, ..base }));
    paging.into_iter().chain(is_host.then(|| offloaded(job, base, false, GIB))).collect()
}

/// Offloads as few layers as will do, in multiples of `unit` bytes.
fn offloaded(job: &Job<'_>, base: Layout, experts_only: bool, unit: u64) -> Layout {
    let mut offload = Offload { layers: 0, experts_only, bytes: 0 };
    let before = Usage::of(job, &Layout { offload: Some(offload), ..base });
    let wanted = before.missing(job.budgets, Tier::Device).div_ceil(unit).saturating_mul(unit);
    for (routed, rest) in job.layers() {
        if offload.bytes >= wanted {
            break;
        }
        offload.layers += 1;
        offload.bytes += routed + if experts_only { 0 } else { rest };
    }
    if unit > 1 {
        offload.bytes = offload.bytes.min(wanted);
    }
    Layout { offload: Some(offload), ..base }
}

fn paged(job: &Job<'_>, base: Layout) -> Layout {
    let mut cache = ExpertCache::default();
    let rest = Usage::beside_cache(job, &Layout { expert_cache: Some(cache), ..base });
    let due = |tier| {
        let room = rest.room(job.budgets, tier);
        if job.request.fill_spare { room } else { room.min(job.share(tier)) }
    };
    let layers = job.profile.moe_layers.len() as u64;
    let (top_k, experts) = (job.profile.top_k as u64, job.profile.num_experts as u64);

    let mut most = experts;
    if base.residency == Residency::LayerwiseHost {
        cache.set(Tier::Host, job.bytes_of(layers * experts), layers * experts);
    } else {
        // It divides the host's memory among all layers, dense ones too.
        let round = job.bytes_of(job.profile.num_layers as u64);
        let rows = (due(Tier::Host) / round).clamp(top_k, experts);
        cache.set(Tier::Host, rows.saturating_mul(round), rows * layers);
        most = rows.min(MOST_TIERED_SLOTS);
    }
    if job.request.fill_spare {
        most = most.min(job.useful_slots(0).div_ceil(layers));
    }
    let slots = layers * (due(Tier::Device) / job.bytes_of(layers)).min(most).max(top_k);
    let least = if job.request.fill_spare { 0 } else { due(Tier::Device) };
    cache.set(Tier::Device, job.bytes_of(slots).max(least), slots);
    Layout { expert_cache: Some(cache), ..base }
}
