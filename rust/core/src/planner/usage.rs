//! What a layout costs.

use super::{Allocation, Budgets, Content, ExpertCache, Job, Layout, Offload, Residency, Tier};
use crate::config::RuntimeType;

/// The most that is set aside for direct reads: their buffers, and the padding that aligns slots.
const STAGING_BYTES: u64 = 8 << 20;

/// No two have the same tier and content.
#[derive(Default)]
pub(super) struct Usage(Vec<Allocation>);

impl Usage {
    pub fn of(job: &Job<'_>, layout: &Layout) -> Self {
        let mut usage = Self::beside_cache(job, layout);
        if let Some(cache) = layout.expert_cache {
            usage.add_cache(job, layout, cache);
        }
        usage
    }

    /// All but the expert cache, whose size then follows from the room that is left.
    pub fn beside_cache(job: &Job<'_>, layout: &Layout) -> Self {
        let (mut usage, compute) = (Self::default(), job.budgets.compute_tier());
        let (all_mtp, uncached_mtp) = job.mtp_bytes(layout.draft_tokens);
        let mut layers = job.profile.layer_bytes.iter().sum();
        let mut experts = match layout.expert_cache {
            Some(_) => 0,
            None => job.profile.routed_bytes() + all_mtp - uncached_mtp,
        };
        if layout.layer_window > 0 {
            let window = job.profile.window_bytes(layout.layer_window);
            if !layout.layers_on_disk {
                usage.add(Tier::Host, Content::Weights, layers);
            } else if job.budgets.has_two_tiers() {
                usage.add(Tier::Host, Content::Staging, window);
            }
            layers = window;
        }
        if let Some(offload) = layout.offload {
            let (moved_experts, moved_rest) = usage.add_offload(job, offload);
            experts = experts.saturating_sub(moved_experts);
            layers = layers.saturating_sub(moved_rest);
        }
        usage.add(compute, Content::Weights, job.profile.outside_bytes() + layers);
        usage.add(compute, Content::Mtp, uncached_mtp);
        usage.add(compute, Content::KvCache, job.kv_bytes(layout.draft_tokens));
        usage.add(compute, Content::Experts, experts);
        if layout.residency == Residency::DenseDiskStream {
            let one_token = job.bytes_of(job.profile.top_k as u64);
            usage.add(Tier::Host, Content::Staging, one_token.min(STAGING_BYTES));
        }
        usage
    }

    fn add_cache(&mut self, job: &Job<'_>, layout: &Layout, cache: ExpertCache) {
        for tier in job.budgets.caching_tiers() {
            let (bytes, slots) = cache.of(tier);
            // On the host's rung, the experts that its pool has no slot for are in pageable memory.
            let holds_all = (tier, layout.residency) == (Tier::Host, Residency::LayerwiseHost);
            let least =
                if holds_all { job.bytes_of(job.all_slots(layout.draft_tokens)) } else { 0 };
            self.add(tier, Content::Experts, bytes.max(least));
            if slots == 0 {
                self.add(tier, Content::Staging, job.slot_bytes());
            }
        }
    }

    /// Returns how much of the experts, and of the rest, has left the device.
    fn add_offload(&mut self, job: &Job<'_>, offload: Offload) -> (u64, u64) {
        let (mut experts, mut pinned) = (0, 0);
        for (routed, rest) in job.layers().take(offload.layers) {
            experts += routed;
            // PyTorch pins each tensor in a buffer whose size is a power of two. The experts are two
            // tensors, gate with up and down; the rest are many, so their worst case is counted.
            let down = routed / 3;
            let buffers = [routed - down, down].into_iter().filter(|&bytes| bytes > 0);
            pinned += buffers.map(u64::next_power_of_two).sum::<u64>();
            pinned += if offload.experts_only { 0 } else { 2 * rest };
        }
        let experts = experts.min(offload.bytes);
        self.add(Tier::Host, Content::Weights, offload.bytes - experts);
        self.add(Tier::Host, Content::Experts, experts);
        self.add(Tier::Host, Content::Rounding, pinned.saturating_sub(offload.bytes));
        // vLLM computes straight from pinned memory. SGLang copies each layer to the device first.
        if job.request.runtime == Some(RuntimeType::Sglang) {
            let largest = job.layers().map(|(routed, rest)| routed + rest).max();
            self.add(Tier::Device, Content::Staging, largest.unwrap_or(0));
        }
        (experts, offload.bytes - experts)
    }

    fn add(&mut self, tier: Tier, content: Content, bytes: u64) {
        match self.0.iter_mut().find(|part| (part.tier, part.content) == (tier, content)) {
            Some(part) => part.bytes = part.bytes.saturating_add(bytes),
            None if bytes > 0 => self.0.push(Allocation { tier, content, bytes }),
            None => {}
        }
    }

    pub fn total(&self, tier: Tier) -> u64 {
        let parts = self.0.iter().filter(|part| part.tier == tier);
        parts.fold(0, |sum, part| sum.saturating_add(part.bytes))
    }

    /// What counts against a `tier`'s budget. Unified memory is all charged to the device.
    pub fn charged(&self, budgets: Budgets, tier: Tier) -> u64 {
        match (budgets, tier) {
            (Budgets::Unified(_), Tier::Device) => {
                self.total(tier).saturating_add(self.total(Tier::Host))
            }
            (Budgets::Unified(_), Tier::Host) => 0,
            _ => self.total(tier),
        }
    }

    pub fn room(&self, budgets: Budgets, tier: Tier) -> u64 {
        budgets.of(tier).saturating_sub(self.charged(budgets, tier))
    }

    pub fn missing(&self, budgets: Budgets, tier: Tier) -> u64 {
        self.charged(budgets, tier).saturating_sub(budgets.of(tier))
    }

    /// What is missing in all.
    pub fn excess(&self, budgets: Budgets) -> u64 {
        self.missing(budgets, Tier::Device).saturating_add(self.missing(budgets, Tier::Host))
    }

    pub fn fits(&self, budgets: Budgets) -> bool {
        self.excess(budgets) == 0
    }

    pub fn into_allocations(mut self) -> Vec<Allocation> {
        self.0.sort_by_key(|part| (part.tier as u8, part.content as u8));
        self.0
    }
}
