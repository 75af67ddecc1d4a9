//! A plan's reasons, and the message when there is no plan.

use super::feedback::Prior;
use super::{
    Budgets, ExpertCache, Job, Layout, Level, PlanError, Reason, Residency, Size, Tier, Usage,
    engines,
};
use crate::config::{RuntimeType, WireEnum, WorkerType};

/// A rung that was passed over, and the cost of the layout that came closest, if it has any.
pub(super) type Rejected = (Residency, Option<Usage>);

struct Reasons<'a> {
    job: &'a Job<'a>,
    layout: &'a Layout,
    entries: Vec<Reason>,
}

/// Explains the `fresh` layout, or the `prior` one that is taken instead.
pub(super) fn reasons(
    job: &Job<'_>,
    fresh: &Layout,
    prior: Option<&Prior>,
    rejected: &[Rejected],
) -> Vec<Reason> {
    let layout = prior.map_or(fresh, |prior| &prior.layout);
    let mut reasons = Reasons { job, layout, entries: Vec::new() };
    reasons.inputs();
    for entry in rejected {
        let code = match entry.0 {
            Residency::FullyResident => "fully_resident_not_admitted",
            _ => "layerwise_not_admitted",
        };
        reasons.add(Level::Rejection, code, format!("not {}: {}", entry.0, obstacle(job, entry)));
    }
    if let Some(Prior { runs, tokens_per_second, .. }) = prior {
        let detail = format!(
            "this is the fastest earlier plan that still fits: a median of {tokens_per_second:.1} \
            tokens/s, from {runs} of the runs"
        );
        reasons.decide("prior_telemetry_selected", detail);
        if (fresh.residency as u8) < (layout.residency as u8) {
            let detail = format!("{} fits too; plan without prior runs to try it", fresh.residency);
            reasons.warn("better_rung_fits", detail);
        }
    }
    reasons.weights();
    if let Some(cache) = layout.expert_cache {
        reasons.cache(cache);
    }
    reasons.drafting();
    reasons.entries
}

impl Reasons<'_> {
    fn add(&mut self, level: Level, code: &str, detail: impl Into<String>) {
        self.entries.push(Reason { level, code: code.into(), detail: detail.into() });
    }

    fn decide(&mut self, code: &str, detail: impl Into<String>) {
        self.add(Level::Decision, code, detail);
    }

    fn warn(&mut self, code: &str, detail: impl Into<String>) {
        self.add(Level::Warning, code, detail);
    }

    fn inputs(&mut self) {
        let Job { profile, request, budgets, .. } = *self.job;
        let scope = match budgets {
            Budgets::Host(_) => "there is no accelerator, so the CPU computes",
            Budgets::Unified(_) => "one accelerator, which shares one budget with the host",
            Budgets::Separate { .. } => "one accelerator; any others are not used",
        };
        self.decide("single_device_scope", scope);
        let (device, host) = (request.hardware.device_free_bytes, request.hardware.host_free_bytes);
        let unknown = match budgets {
            Budgets::Unified(_) => [false, device.or(host).is_none()],
            _ => [device.is_none(), host.is_none()],
        };
        for (&tier, _) in Tier::MEMBERS.iter().zip(unknown).filter(|&(_, is_unknown)| is_unknown) {
            let budget = Size(budgets.of(tier));
            let detail =
                format!("free {tier} memory is unknown, so the policy's {budget} is assumed");
            self.warn("memory_unknown", detail);
        }
        if profile.estimated {
            self.warn("sizes_estimated", "the sizes are estimated from the model's configuration");
        }
        if profile.kv_layers.is_empty() {
            self.warn(
                "kv_cache_not_counted",
                "the profile describes no KV cache, so none is counted",
            );
        }
    }

    fn weights(&mut self) {
        let Layout { residency, layer_window: window, layers_on_disk, offload, .. } = *self.layout;
        if residency == Residency::FullyResident {
            self.decide("fully_resident_selected", "everything fits, so nothing moves");
        }
        if window > 0 {
            let source = if layers_on_disk { "disk" } else { "host memory" };
            let detail = format!(
                "the other weights do not fit beside the experts, so every pass streams the layers \
                from {source}, {window} at a time"
            );
            self.decide("layers_streamed", detail);
            let wanted = self.job.request.policy.device_layer_window;
            if window < wanted {
                self.warn(
                    "layer_window_reduced",
                    format!("a window of {wanted} layers does not fit"),
                );
            }
        }
        if let Some(offload) = offload {
            let what = if offload.experts_only { "the experts of" } else { "the weights of" };
            let why = match self.job.request.runtime {
                Some(RuntimeType::Sglang) => "sglang cannot page these experts in this memory",
                _ => "vllm has no expert cache",
            };
            let (layers, size) = (offload.layers, Size(offload.bytes));
            let detail =
                format!("{why}, so {what} the first {layers} layers ({size}) stay in host memory");
            self.warn("static_offload_selected", detail);
        }
    }

    fn cache(&mut self, cache: ExpertCache) {
        let Self { job, layout, .. } = *self;
        let (all, top_k) = (job.all_slots(layout.draft_tokens), job.profile.top_k as u64);
        let held =
            job.budgets.caching_tiers().map(|tier| format!("{} on the {tier}", cache.of(tier).1));
        let held = held.collect::<Vec<_>>().join(" and ");
        self.decide(
            "expert_cache_selected",
            format!("of {all} experts, there are slots for {held}"),
        );
        if job.request.worker == WorkerType::Prefill && job.request.fill_spare {
            let detail =
                "a prompt touches nearly every expert, so they are streamed rather than cached";
            self.decide("prefill_streams_experts", detail);
        }
        let (_, slots) = cache.of(job.budgets.compute_tier());
        if slots < top_k {
            let detail = format!(
                "{slots} slots are fewer than the {top_k} experts of one token, so every expert is \
                loaded at every use: free more memory, or raise expert_cache_share_percent"
            );
            self.warn("expert_cache_below_top_k", detail);
        }
        if layout.residency != Residency::DenseDiskStream {
            return;
        }
        if job.budgets.has_two_tiers()
            && cache.host_slots < cache.device_slots.max(1).saturating_mul(2)
        {
            let detail = "the host's pool has less than twice the device's slots, so it mostly holds the \
                same experts and saves few disk reads";
            self.warn("host_pool_duplicates_device", detail);
        }
        if job.request.runtime == Some(RuntimeType::Sglang) {
            let size = Size(job.profile.routed_bytes());
            self.warn(
                "disk_copy_needed",
                format!("sglang writes its own copy of the experts to disk: {size}"),
            );
        }
    }

    fn drafting(&mut self) {
        let Self { job, layout, .. } = *self;
        if layout.draft_tokens > 0 {
            let detail =
                format!("the MTP layers are loaded, to draft up to {} tokens", layout.draft_tokens);
            self.decide("embedded_mtp_selected", detail);
        } else if job.wanted_draft_tokens() > 0 {
            let why = match (job.request.runtime, layout.expert_cache) {
                (Some(RuntimeType::Sglang), Some(_)) => "sglang does not draft with paged experts",
                _ => "the MTP layers are left out to save memory",
            };
            self.warn("embedded_mtp_not_admitted", format!("nothing is drafted: {why}"));
        }
    }
}

/// What kept a rung from being chosen.
fn obstacle(job: &Job<'_>, (rung, closest): &Rejected) -> String {
    let Some(usage) = closest else { return engines::limit(job, *rung).into() };
    let describe = |(tier, _)| {
        let (needed, budget) = (Size(usage.charged(job.budgets, tier)), Size(job.budgets.of(tier)));
        format!("it needs {needed} of {} memory, and the budget is {budget}", tier_name(job, tier))
    };
    shortfalls(job, usage).map(describe).collect::<Vec<_>>().join("; ")
}

fn shortfalls(job: &Job<'_>, usage: &Usage) -> impl Iterator<Item = (Tier, u64)> {
    let missing = Tier::MEMBERS.iter().map(|&tier| (tier, usage.missing(job.budgets, tier)));
    missing.filter(|&(_, bytes)| bytes > 0)
}

fn tier_name(job: &Job<'_>, tier: Tier) -> &'static str {
    if matches!(job.budgets, Budgets::Unified(_)) { "unified" } else { tier.wire_name() }
}

/// The error when every rung was `rejected`. It speaks of the layout that came closest.
pub(super) fn too_little(job: &Job<'_>, rejected: &[Rejected]) -> PlanError {
    let (nothing, usages) =
        (Usage::default(), rejected.iter().filter_map(|(_, usage)| usage.as_ref()));
    let usage = usages.min_by_key(|usage| usage.excess(job.budgets)).unwrap_or(&nothing);
    let missing = shortfalls(job, usage).map(|(tier, bytes)| {
        let (tier, budget) = (tier_name(job, tier), Size(job.budgets.of(tier)));
        format!("{bytes} bytes ({}) are missing from the {tier} budget of {budget}", Size(bytes))
    });
    let mut parts = vec![missing.collect::<Vec<_>>().join(", and ")];
    let mut advice = vec![
        "free more memory".to_owned(),
        "lower the planner policy's memory_headroom_percent".to_owned(),
    ];
    if job.kv_bytes(0) > usage.excess(job.budgets) {
        advice.push(format!("shorten the context, whose KV cache takes {}", Size(job.kv_bytes(0))));
    }
    if job.request.runtime.is_some() {
        let closed = rejected.iter().filter(|(_, usage)| usage.is_none());
        parts.extend(closed.map(|&(rung, _)| engines::limit(job, rung).to_owned()));
        advice.push("plan without a runtime".to_owned());
    }
    PlanError::TooLittleMemory {
        message: format!("no plan fits: {}. To fit: {}", parts.join("; "), advice.join(", or ")),
        device_bytes: usage.missing(job.budgets, Tier::Device),
        host_bytes: usage.missing(job.budgets, Tier::Host),
    }
}
