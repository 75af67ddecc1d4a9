//! Plans for an engine that says how much it holds: under a cap, and as numbers of slots.

use super::hardware::percent;
use super::{Content, Hardware, ModelShape, Plan, PlanError, Request, Tier};
use crate::config::AutomaticPlannerPolicy;
use crate::model::ModelProfile;

/// The job whose budget, where the model computes, is just `cap`, and all for weights.
pub(super) fn capped(
    profile: &ModelProfile,
    request: &Request,
    cap: u64,
) -> (ModelProfile, Request) {
    let Hardware { device_free_bytes, host_free_bytes, unified, .. } = request.hardware;
    let hardware = if device_free_bytes == Some(0) {
        Hardware { device_free_bytes, host_free_bytes: Some(cap), ..Hardware::default() }
    } else {
        // The cap takes no headroom, but the host still does.
        let kept = 100 - request.policy.memory_headroom_percent;
        let host_free_bytes = host_free_bytes.map(|free| percent(free, kept));
        Hardware {
            device_free_bytes: Some(cap.max(1)),
            host_free_bytes,
            unified,
            ..Hardware::default()
        }
    };
    let policy = AutomaticPlannerPolicy { memory_headroom_percent: 0, ..request.policy };
    let request = Request { hardware, policy, memory: None, ..request.clone() };
    (ModelProfile { kv_layers: Vec::new(), ..profile.clone() }, request)
}

/// The `error` of a [`capped`] job, in terms of the cap if that is what falls short.
pub(super) fn blame_cap(mut error: PlanError, request: &Request, cap: u64) -> PlanError {
    if let PlanError::TooLittleMemory { message, device_bytes, host_bytes } = &mut error {
        let has_device = request.hardware.device_free_bytes != Some(0);
        if let missing @ 1.. = *if has_device { device_bytes } else { host_bytes } {
            *message = crate::size::too_small("memory", cap.max(1) + missing);
        }
    }
    error
}

impl Plan {
    /// Where the model computes.
    pub fn compute_tier(&self) -> Tier {
        if self.device_budget_bytes > 0 { Tier::Device } else { Tier::Host }
    }

    /// The size of some `content` where the model computes.
    fn bytes_of(&self, content: Content) -> u64 {
        let own = self
            .allocations
            .iter()
            .filter(|part| (part.tier, part.content) == (self.compute_tier(), content));
        own.map(|part| part.bytes).fold(0, u64::saturating_add)
    }

    /// The bytes used and the budget, where the model computes.
    fn totals(&self) -> (u64, u64) {
        match self.compute_tier() {
            Tier::Device => (self.device_bytes, self.device_budget_bytes),
            Tier::Host => (self.host_bytes, self.host_budget_bytes),
        }
    }

    /// The cap on weights under which planning arrives at this plan again.
    pub fn memory_cap(&self) -> u64 {
        let ((used, budget), kv_bytes) = (self.totals(), self.bytes_of(Content::KvCache));
        let weights = used.saturating_sub(kv_bytes);
        if !self.streams_layers {
            return weights;
        }
        // Beside streamed layers, experts get only their share of the cap.
        let share = u64::from(AutomaticPlannerPolicy::default().expert_cache_share_percent);
        let for_share = self.bytes_of(Content::Experts).saturating_mul(100) / share;
        weights.max(for_share.min(budget.saturating_sub(kv_bytes)))
    }

    /// The slots where the model computes, and those of a host tier below that, for an engine that
    /// follows this plan with weights of the `held` sizes. If those are larger than planned, as a
    /// wider dtype makes them, the experts get less. A GPU always has a host tier to be fed from.
    pub fn slots_for(&self, held: &ModelProfile, is_on_gpu: bool) -> Result<(u64, u64), PlanError> {
        if let Some(runtime) = self.runtime {
            return Err(PlanError::OtherRuntime(runtime));
        }
        let [planned, actual] =
            [self.shape, ModelShape::of(held)].map(|s| (s.num_moe_layers, s.num_experts, s.top_k));
        if planned != actual {
            return Err(PlanError::OtherModel { planned, actual });
        }
        let all = (held.moe_layers.len() * held.num_experts) as u64;
        let (fast, host) = match (self.layout.expert_cache, self.compute_tier()) {
            (None, _) => (all.saturating_mul(held.slot_bytes), 0),
            (Some(cache), Tier::Host) => (cache.host_bytes, 0),
            (Some(cache), Tier::Device) => (cache.device_bytes, cache.host_bytes),
        };
        let window = Some(self.layout.layer_window).filter(|&layers| layers > 0);
        let others = held.outside_bytes() + held.window_bytes(window.unwrap_or(usize::MAX));
        let (used, budget) = self.totals();
        let allowed = [
            budget.saturating_sub(used),
            self.bytes_of(Content::Weights),
            self.bytes_of(Content::Mtp),
        ];
        let overdraft = others.saturating_sub(allowed.into_iter().fold(0, u64::saturating_add));
        // By bytes, as a plan from an estimate may have a slot's size wrong. A plan without slots
        // has room for one expert in passing.
        let slots = |bytes: u64| (bytes / held.slot_bytes.max(1)).clamp(1, all);
        Ok((
            slots(fast.saturating_sub(overdraft)),
            if host > 0 || is_on_gpu { slots(host) } else { 0 },
        ))
    }
}
