//! Layouts for the engines that use moeplace's cache, which has one pool of slots for all layers in
//! each tier.
//!
//! A layout gets the largest cache that the request allows and that fits. If none fits, it gets the
//! smallest that it can run with.

use std::iter::successors;

use super::Engine;
use crate::config::WorkerType;
use crate::planner::{ExpertCache, Job, Layout, Plan, Residency, Tier, Usage};
use crate::size::Size;

/// The layout that keeps all non-expert weights resident on the tier that computes.
pub(super) fn preferred(engine: &dyn Engine, job: &Job<'_>, base: Layout) -> Layout {
    with_sized_cache(engine, job, base, Sizing::Preferred)
}

/// The layout for experts that fit in the device and the host together only if the host does not
/// keep a copy of them all. The last layers, as few as possible, keep their experts on the device
/// permanently. It is not offered with an explicit policy, under which the host holds every expert.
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
    let min_device_slots = (layers - in_host) * experts + job.profile.top_k as u64;
    let mut cache = ExpertCache::default();
    for (tier, slots) in
        [(Tier::Device, room(Tier::Device).max(min_device_slots)), (Tier::Host, in_host * experts)]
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

/// The layouts that stream the non-expert weights through a window of a few layers, best first.
pub(super) fn streamed(engine: &dyn Engine, job: &Job<'_>, base: Layout) -> Vec<Layout> {
    let mut layouts = Vec::new();
    for layers_on_disk in [false, true] {
        let is_possible = if layers_on_disk {
            base.residency == Residency::DenseDiskStream
        } else {
            job.budgets.has_two_tiers()
        };
        // Streaming from disk needs room for one more layer in flight. A window that does not fit
        // is halved.
        let wanted = job.policy.device_layer_window.saturating_add(layers_on_disk.into());
        let widest = is_possible.then_some(wanted.min(job.profile.num_layers));
        for window in successors(widest, |&window| (window > 1).then_some(window / 2)) {
            let streamed = Layout { layer_window: window, layers_on_disk, ..base };
            let layout = if window < job.profile.num_layers { streamed } else { base };
            layouts.push(with_sized_cache(engine, job, layout, Sizing::ShrinkToFit));
        }
    }
    layouts
}

/// A `moeplace generate` command, with the `--memory` cap that reproduces this plan.
pub(super) fn generate_command(plan: &Plan) -> Vec<String> {
    let (model, memory) =
        (plan.model.as_deref().unwrap_or("MODEL"), Size(plan.memory_cap()).as_argument());
    ["moeplace", "generate", model, "--memory", &memory, "--prompt", "Hi"].map(String::from).into()
}

#[derive(Clone, Copy, PartialEq)]
enum Sizing {
    /// The experts get at least their minimum, so the layout does not fit if resident non-expert
    /// weights leave less than that.
    Preferred,
    /// The expert cache shrinks to the room that is left.
    ShrinkToFit,
}

fn with_sized_cache(engine: &dyn Engine, job: &Job<'_>, layout: Layout, sizing: Sizing) -> Layout {
    let layout = Layout { expert_cache: Some(ExpertCache::default()), ..layout };
    let rest = Usage::beside_cache(job, &layout, engine.kv_bytes(job, layout.draft_tokens));
    let slot = job.slot_bytes();
    let (all, fills) = (job.all_slots(layout.draft_tokens), job.request.fill_spare);
    let takes_spare =
        fills && (sizing == Sizing::Preferred || job.request.worker == WorkerType::Decode);
    let mut cache = ExpertCache::default();
    for tier in job.budgets.caching_tiers() {
        let (room, computes) = (rest.room(job.budgets, tier), tier == job.budgets.compute_tier());
        let allowance = if takes_spare { room - room % slot } else { job.share(tier) };
        let allowance = match (fills, computes) {
            (false, _) => allowance,
            (true, true) => allowance.min(job.bytes_of(job.useful_slots(layout.draft_tokens))),
            (true, false) if layout.residency == Residency::LayerwiseHost => job.bytes_of(all),
            (true, false) => allowance.min(job.bytes_of(all)),
        };
        let bytes = match sizing {
            Sizing::Preferred if computes && fills => {
                allowance.max(job.bytes_of(job.profile.top_k as u64))
            }
            Sizing::Preferred if computes => allowance,
            // Without a slot, experts pass through a staging buffer of that size.
            _ if allowance.min(room) < slot => allowance.min(room.saturating_sub(slot)),
            _ => allowance.min(room),
        };
        cache.set(tier, bytes, (bytes / slot).min(all));
    }
    Layout { expert_cache: Some(cache), ..layout }
}
