//! Plans for an engine that says how much it holds: under a cap, and as numbers of slots.

use super::{Content, EngineName, Job, ModelShape, Plan, PlanError, Tier};
use crate::config::AutomaticPlannerPolicy;
use crate::model::ModelProfile;

/// An `error` in terms of the request's cap on weights, if that is what falls short.
pub(super) fn blame_cap(mut error: PlanError, job: &Job<'_>) -> PlanError {
    if let PlanError::TooLittleMemory { message, device_bytes, host_bytes } = &mut error
        && let Some(cap) = job.request.memory
    {
        let has_device = job.budgets.compute_tier() == Tier::Device;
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

    /// Where cached experts are computed with.
    pub fn cache_tier(&self) -> Tier {
        let is_on_cpu =
            self.engine == Some(EngineName::Llama) && self.layout.expert_cache.is_some();
        if is_on_cpu { Tier::Host } else { self.compute_tier() }
    }

    /// All weights in host memory, with the buffers that they are read through.
    pub fn host_weight_bytes(&self) -> u64 {
        let weights = self
            .allocations
            .iter()
            .filter(|part| part.tier == Tier::Host && part.content != Content::KvCache);
        weights.map(|part| part.bytes).fold(0, u64::saturating_add)
    }

    /// Refuses a model that is not the one that this plan is for.
    pub(super) fn check_model(&self, profile: &ModelProfile) -> Result<(), PlanError> {
        let [planned, actual] = [self.shape, ModelShape::of(profile)]
            .map(|s| (s.num_moe_layers, s.num_experts, s.top_k));
        if planned == actual { Ok(()) } else { Err(PlanError::OtherModel { planned, actual }) }
    }

    /// The size of some `content` where the model computes.
    pub(super) fn bytes_of(&self, content: Content) -> u64 {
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
        if self.engine_name() != EngineName::Transformers {
            return Err(PlanError::OtherEngine(self.engine_name()));
        }
        self.check_model(held)?;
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
