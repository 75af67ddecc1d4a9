//! For engines that are built on moeplace's cache: one pool for all layers in each tier. Each layout
//! has the largest cache that it is due and that fits, or else the smallest that it can run with.

use std::iter::successors;

use super::Engine;
use crate::config::WorkerType;
use crate::planner::{ExpertCache, Job, Layout, Plan, Residency, Tier, Usage};
use crate::size::Size;

/// With all weights but the experts where the model computes.
pub(super) fn preferred(engine: &dyn Engine, job: &Job<'_>, base: Layout) -> Layout {
    sized(engine, job, base, Sizing::Preferred)
}

/// For experts that fit in the two tiers only if the host need not have a copy of them all: as few of
/// the last layers as will do keep theirs on the device for good. With a policy, the host has all.
pub(super) fn split(engine: &dyn Engine, job: &Job<'_>, base: Layout) -> Option<Layout> {
    let request = job.request;
    if base.residency != Residency::LayerwiseHost || request.policy.is_some() || !request.fill_spare
    {
        return None;
    }
    let rest = Usage::beside_cache(
        job,
        &Layout { expert_cache: Some(ExpertCache::default()), ..base },
        engine.kv_bytes(job, base.draft_tokens),
    );
    let room = |tier| rest.room(job.budgets, tier) / job.slot_bytes();
    let (layers, experts) = (job.profile.moe_layers.len() as u64, job.profile.num_experts as u64);
    let in_host = (room(Tier::Host) / experts).min(layers);
    let least = (layers - in_host) * experts + job.profile.top_k as u64;
    let mut cache = ExpertCache::default();
    for (tier, slots) in
        [(Tier::Device, room(Tier::Device).max(least)), (Tier::Host, in_host * experts)]
    {
        cache.set(tier, job.bytes_of(slots), slots);
    }
    let resident_layers = (layers - in_host) as usize;
    (1..layers).contains(&in_host).then_some(Layout {
        expert_cache: Some(cache),
        resident_layers,
        ..base
    })
}

/// With a window through which the other weights stream, best first.
pub(super) fn streamed(engine: &dyn Engine, job: &Job<'_>, base: Layout) -> Vec<Layout> {
    let mut layouts = Vec::new();
    for layers_on_disk in [false, true] {
        let is_possible = if layers_on_disk {
            base.residency == Residency::DenseDiskStream
        } else {
            job.budgets.has_two_tiers()
        };
        // One more layer is on its way from the disk. A window that does not fit is halved.
        let wanted = job.policy.device_layer_window.saturating_add(layers_on_disk.into());
        let widest = is_possible.then_some(wanted.min(job.profile.num_layers));
        for window in successors(widest, |&window| (window > 1).then_some(window / 2)) {
            let streamed = Layout { layer_window: window, layers_on_disk, ..base };
            let layout = if window < job.profile.num_layers { streamed } else { base };
            layouts.push(sized(engine, job, layout, Sizing::Squeezed));
        }
    }
    layouts
}

/// With the cap under which the engine arrives at the same plan.
pub(super) fn generate_command(plan: &Plan) -> Vec<String> {
    let (model, memory) =
        (plan.model.as_deref().unwrap_or("MODEL"), Size(plan.memory_cap()).typed());
    ["moeplace", "generate", model, "--memory", &memory, "--prompt", "Hi"].map(String::from).into()
}

#[derive(Clone, Copy, PartialEq)]
enum Sizing {
    /// The other weights stay resident only if that leaves the experts their due.
    Preferred,
    /// The experts make do with what there is.
    Squeezed,
}

fn sized(engine: &dyn Engine, job: &Job<'_>, layout: Layout, sizing: Sizing) -> Layout {
    let layout = Layout { expert_cache: Some(ExpertCache::default()), ..layout };
    let rest = Usage::beside_cache(job, &layout, engine.kv_bytes(job, layout.draft_tokens));
    let slot = job.slot_bytes();
    let (all, fills) = (job.all_slots(layout.draft_tokens), job.request.fill_spare);
    let takes_spare =
        fills && (sizing == Sizing::Preferred || job.request.worker == WorkerType::Decode);
    let mut cache = ExpertCache::default();
    for tier in job.budgets.caching_tiers() {
        let (room, computes) = (rest.room(job.budgets, tier), tier == job.budgets.compute_tier());
        let due = if takes_spare { room - room % slot } else { job.share(tier) };
        let due = match (fills, computes) {
            (false, _) => due,
            (true, true) => due.min(job.bytes_of(job.useful_slots(layout.draft_tokens))),
            (true, false) if layout.residency == Residency::LayerwiseHost => job.bytes_of(all),
            (true, false) => due.min(job.bytes_of(all)),
        };
        let bytes = match sizing {
            Sizing::Preferred if computes && fills => {
                due.max(job.bytes_of(job.profile.top_k as u64))
            }
            Sizing::Preferred if computes => due,
            // Without a slot, experts pass through a staging buffer of that size.
            _ if due.min(room) < slot => due.min(room.saturating_sub(slot)),
            _ => due.min(room),
        };
        cache.set(tier, bytes, (bytes / slot).min(all));
    }
    Layout { expert_cache: Some(cache), ..layout }
}
