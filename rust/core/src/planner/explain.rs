//! Writes a plan's explanation: its decisions, its warnings, and the residencies that it rejected.

use super::feedback::Prior;
use super::plan::NO_DRAFTS;
use super::{
    Budgets, ExpertCache, Job, Layout, Level, Reason, Rejected, Residency, Size, Tier, Usage,
};
use crate::config::{WireEnum, WorkerType};

struct Reasons<'a> {
    job: &'a Job<'a>,
    layout: &'a Layout,
    entries: Vec<Reason>,
}

/// Explains the chosen layout: the `prior` one from earlier runs if there is one, or else the
/// `fresh` one that the search found.
pub(super) fn reasons(
    job: &Job<'_>,
    fresh: &Layout,
    prior: Option<&Prior>,
    rejected: &[Rejected],
) -> Vec<Reason> {
    let layout = prior.map_or(fresh, |prior| &prior.layout);
    let mut reasons = Reasons { job, layout, entries: Vec::new() };
    reasons.inputs();
    reasons.headroom();
    for entry in rejected {
        let code = match entry.0 {
            Residency::FullyResident => "fully_resident_not_admitted",
            _ => "layerwise_not_admitted",
        };
        let detail = format!("not {}: {}", entry.0, obstacle(job, entry));
        reasons.entries.push(Reason::new(Level::Rejection, code, detail));
    }
    if let Some(Prior { runs, tokens_per_second, .. }) = prior {
        let detail = format!(
            "this is the fastest earlier plan that still fits: a median of {tokens_per_second:.1} \
            tokens/s, from {runs} of the runs"
        );
        reasons.decide("prior_telemetry_selected", detail);
        if (fresh.residency as u8) < (layout.residency as u8) {
            let detail = "a plan that uses only faster tiers also fits; leave out the earlier runs to try it";
            reasons.warn("better_rung_fits", detail);
        }
    }
    reasons.weights();
    if let Some(cache) = layout.expert_cache {
        reasons.cache(cache);
    }
    reasons.entries.extend(job.engine.engine().notes(job, layout));
    reasons.drafting();
    reasons.entries
}

impl Reasons<'_> {
    fn decide(&mut self, code: &str, detail: impl Into<String>) {
        self.entries.push(Reason::decision(code, detail));
    }

    fn warn(&mut self, code: &str, detail: impl Into<String>) {
        self.entries.push(Reason::warning(code, detail));
    }

    /// The tiers whose budgets come from their free memory, rather than from the request's cap.
    fn measured_tiers(&self) -> Vec<Tier> {
        let capped = usize::from(self.job.request.memory.is_some());
        self.job.budgets.caching_tiers().skip(capped).collect()
    }

    fn inputs(&mut self) {
        let Job { profile, request, budgets, .. } = *self.job;
        let scope = match budgets {
            Budgets::Host(_) => "there is no accelerator, so the CPU computes",
            Budgets::Unified(_) => "one accelerator, which shares one budget with the host",
            Budgets::Separate { .. } => "one accelerator; any others are not used",
        };
        self.decide("single_device_scope", scope);
        let is_unknown = |&tier: &Tier| request.hardware.free_bytes(tier).is_none();
        for tier in self.measured_tiers().into_iter().filter(is_unknown) {
            let budget = Size(budgets.of(tier));
            let detail =
                format!("free {tier} memory is unknown, so the policy's {budget} is assumed");
            self.warn("memory_unknown", detail);
        }
        if profile.estimated {
            self.warn("sizes_estimated", "the sizes are estimated from the model's configuration");
        }
        for warning in &profile.warnings {
            self.warn(warning.code.wire_name(), &warning.detail);
        }
        if profile.kv_layers.is_empty() {
            self.warn(
                "kv_cache_not_counted",
                "the profile describes no KV cache, so none is counted",
            );
        }
    }

    fn headroom(&mut self) {
        let Job { engine, request, budgets, .. } = *self.job;
        for tier in self.measured_tiers() {
            let Some(free) = request.hardware.free_bytes(tier) else { continue };
            let kept = free.saturating_sub(budgets.of(tier));
            let need = engine.engine().overhead(tier, tier == budgets.compute_tier()).of(free);
            let memory = tier_name(self.job, tier);
            if kept < need && request.policy.is_none() {
                let (kept, need) = (Size(kept), Size(need));
                let detail = format!(
                    "{kept} of {memory} memory is kept back, but {engine} can take {need} with a \
                    large model: if it runs out, raise the headroom"
                );
                self.warn("headroom_below_need", detail);
            }
        }
    }

    fn weights(&mut self) {
        let Layout { residency, layer_window: window, layers_on_disk, .. } = *self.layout;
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
            let wanted = self.job.policy.device_layer_window;
            if window < wanted {
                self.warn(
                    "layer_window_reduced",
                    format!("a window of {wanted} layers does not fit"),
                );
            }
        }
        if let layers @ 1.. = self.layout.resident_layers {
            let detail = format!("the experts of the last {layers} MoE layers stay on the device");
            self.decide("resident_layers_selected", detail);
        }
    }

    fn cache(&mut self, cache: ExpertCache) {
        let Self { job, layout, .. } = *self;
        let (all, top_k) = (job.all_slots(layout.draft_tokens), job.profile.top_k as u64);
        let held = Tier::MEMBERS
            .iter()
            .map(|&tier| (cache.of(tier).1, tier))
            .filter(|&(slots, _)| slots > 0);
        let held = held.map(|(slots, tier)| format!("{slots} on the {tier}")).collect::<Vec<_>>();
        let held = if held.is_empty() { "none".into() } else { held.join(" and ") };
        self.decide(
            "expert_cache_selected",
            format!("of {all} experts, there are slots for {held}"),
        );
        if job.request.worker == WorkerType::Prefill && job.request.fill_spare {
            let detail =
                "a prompt touches nearly every expert, so they are streamed rather than cached";
            self.decide("prefill_streams_experts", detail);
        }
        let slots = if cache.device_bytes > 0 { cache.device_slots } else { cache.host_slots };
        if slots < top_k {
            let detail = format!(
                "{slots} slots are fewer than the {top_k} experts of one token, so every expert is \
                loaded at every use: free more memory, or raise expert_cache_share_percent"
            );
            self.warn("expert_cache_below_top_k", detail);
        }
        if layout.residency == Residency::DenseDiskStream
            && job.budgets.has_two_tiers()
            && cache.host_slots < cache.device_slots.saturating_mul(2)
        {
            let detail = "the host's pool has less than twice the device's slots, so it mostly holds the \
                same experts and saves few disk reads";
            self.warn("host_pool_duplicates_device", detail);
        }
    }

    fn drafting(&mut self) {
        let Self { job, layout, .. } = *self;
        if layout.draft_tokens > 0 {
            let detail = format!(
                "the multi-token prediction (MTP) layers are loaded, to draft up to {} tokens",
                layout.draft_tokens
            );
            self.decide("embedded_mtp_selected", detail);
        } else if job.wanted_draft_tokens() > 0
            && self.entries.iter().all(|reason| reason.code != NO_DRAFTS)
        {
            let detail = "nothing is drafted: the multi-token prediction (MTP) layers are left out to save memory";
            self.warn(NO_DRAFTS, detail);
        }
    }
}

/// Why a residency was rejected.
fn obstacle(job: &Job<'_>, (_, closest): &Rejected) -> String {
    let usage = match closest {
        Ok(usage) => usage,
        Err(cause) => return (*cause).into(),
    };
    let describe = |(tier, _)| {
        let (needed, budget) = (Size(usage.charged(job.budgets, tier)), Size(job.budgets.of(tier)));
        format!("it needs {needed} of {} memory, and the budget is {budget}", tier_name(job, tier))
    };
    shortfalls(job, usage).map(describe).collect::<Vec<_>>().join("; ")
}

pub(super) fn shortfalls(job: &Job<'_>, usage: &Usage) -> impl Iterator<Item = (Tier, u64)> {
    let missing = Tier::MEMBERS.iter().map(|&tier| (tier, usage.missing(job.budgets, tier)));
    missing.filter(|&(_, bytes)| bytes > 0)
}

pub(super) fn tier_name(job: &Job<'_>, tier: Tier) -> &'static str {
    if matches!(job.budgets, Budgets::Unified(_)) { "unified" } else { tier.wire_name() }
}
