//! Layouts for moeplace's own back end, and for any engine that is built the same way: one pool for
//! all layers in each tier, and a window for the other weights when they do not fit.

use std::iter::successors;

use super::{ExpertCache, Job, Layout, Residency, Usage};
use crate::config::WorkerType;

/// The layouts of `base`'s rung, best first. Each has the largest cache that it is due and that
/// fits, or else the smallest that it can run with.
pub(super) fn layouts(job: &Job<'_>, base: Layout) -> Vec<Layout> {
    let base = Layout { expert_cache: Some(ExpertCache::default()), ..base };
    let mut layouts = vec![sized(job, base, Sizing::Preferred)];
    for layers_on_disk in [false, true] {
        let is_possible = if layers_on_disk {
            base.residency == Residency::DenseDiskStream
        } else {
            job.budgets.has_two_tiers()
        };
        // One more layer is on its way from the disk. A window that does not fit is halved.
        let wanted = job.request.policy.device_layer_window.saturating_add(layers_on_disk.into());
        let widest = is_possible.then_some(wanted.min(job.profile.num_layers));
        layouts.extend(successors(widest, |&window| (window > 1).then_some(window / 2)).map(
            |window| {
                let streamed = Layout { layer_window: window, layers_on_disk, ..base };
                sized(
                    job,
                    if window < job.profile.num_layers { streamed } else { base },
                    Sizing::Squeezed,
                )
            },
        ));
    }
    layouts
}

#[derive(Clone, Copy, PartialEq)]
enum Sizing {
    /// The other weights stay resident only if that leaves the experts their due.
    Preferred,
    /// The experts make do with what there is.
    Squeezed,
}

fn sized(job: &Job<'_>, layout: Layout, sizing: Sizing) -> Layout {
    let (rest, slot) = (Usage::beside_cache(job, &layout), job.slot_bytes());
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
