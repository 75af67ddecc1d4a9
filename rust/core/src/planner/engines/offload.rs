//! Static offload, for engines that keep their first layers' weights in pinned host memory.

use super::Engine;
use crate::planner::{Content, Job, Layout, Offload, Reason, Tier, Usage};
use crate::size::Size;

/// The layout that offloads the fewest layers needed to fit the device, in multiples of `unit`
/// bytes.
pub(super) fn minimal(
    engine: &dyn Engine,
    job: &Job<'_>,
    base: Layout,
    experts_only: bool,
    unit: u64,
) -> Layout {
    let mut offload = Offload { layers: 0, experts_only, bytes: 0 };
    let before = engine.usage(job, &Layout { offload: Some(offload), ..base });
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

/// Moves what is offloaded from the device's part of a `usage` to the host's.
pub(super) fn apply(usage: &mut Usage, job: &Job<'_>, offload: Offload) {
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
    usage.move_to_host(Content::Weights, offload.bytes - experts);
    usage.move_to_host(Content::Experts, experts);
    usage.add(Tier::Host, Content::Rounding, pinned.saturating_sub(offload.bytes));
}

/// A warning that says what a layout offloads, and `why`.
pub(super) fn note(layout: &Layout, why: &str) -> Option<Reason> {
    let Offload { layers, experts_only, bytes } = layout.offload?;
    let (what, size) = (if experts_only { "experts" } else { "weights" }, Size(bytes));
    let detail =
        format!("{why}, so the {what} of the first {layers} layers ({size}) stay in host memory");
    Some(Reason::warning("static_offload_selected", detail))
}
