//! Chooses a layout by the measured speed of earlier runs.

use super::{Hardware, Job, Layout, ModelShape, RunRecord};

/// A layout from earlier runs, with the number of similar runs and their median speed.
pub(super) struct Prior {
    pub layout: Layout,
    pub runs: usize,
    pub tokens_per_second: f64,
}

/// Of the earlier layouts that still fit, the one with the best median speed.
pub(super) fn fastest(job: &Job<'_>) -> Option<Prior> {
    let mut groups: Vec<Vec<&RunRecord>> = Vec::new();
    for run in job.request.prior_runs.iter().filter(|run| is_comparable(job, run)) {
        match groups.iter_mut().find(|group| are_alike(&group[0].plan.layout, &run.plan.layout)) {
            Some(group) => group.push(run),
            None => groups.push(vec![run]),
        }
    }
    let summarise = |group: &Vec<&RunRecord>| {
        // Recompute the layout's memory: the context, and so the KV cache, may have changed.
        let mut layouts = group.iter().rev().map(|run| run.plan.layout);
        let layout = layouts.find(|layout| job.usage(layout).fits(job.budgets))?;
        let mut rates: Vec<_> =
            group.iter().map(|run| run.generated_tokens as f64 / run.decode_seconds).collect();
        rates.sort_by(f64::total_cmp);
        let median = rates[(rates.len() - 1) / 2].midpoint(rates[rates.len() / 2]);
        Some(Prior { layout, runs: group.len(), tokens_per_second: median })
    };
    groups
        .iter()
        .filter_map(summarise)
        .max_by(|a, b| a.tokens_per_second.total_cmp(&b.tokens_per_second))
}

/// Whether a `run` was long enough, and had the same model shape, engine, role and kind of machine.
fn is_comparable(job: &Job<'_>, run: &RunRecord) -> bool {
    let (then, now) = (&run.plan, job.request);
    let kind =
        |machine: &Hardware| (machine.device_free_bytes != Some(0)).then_some(machine.unified);
    let names = then.hardware.device_name.as_ref().zip(now.hardware.device_name.as_ref());
    run.generated_tokens >= job.policy.minimum_feedback_tokens as u64
        && (then.shape, then.engine_name(), then.worker)
            == (ModelShape::of(job.profile), job.engine, now.worker)
        && kind(&then.hardware) == kind(&now.hardware)
        && names.is_none_or(|(then, now)| then == now)
        && then.layout.draft_tokens <= job.wanted_draft_tokens()
}

/// Free memory drifts between runs, so layouts are the same if their sizes are within 2%.
fn are_alike(a: &Layout, b: &Layout) -> bool {
    let choices = |layout: &Layout| Layout { expert_cache: None, offload: None, ..*layout };
    let sizes = |layout: &Layout| {
        let cache = layout.expert_cache.unwrap_or_default();
        [cache.device_slots, cache.host_slots, layout.offload.map_or(0, |offload| offload.bytes)]
    };
    choices(a) == choices(b)
        && a.streams_layers() == b.streams_layers()
        && sizes(a).into_iter().zip(sizes(b)).all(|(a, b)| a.abs_diff(b) <= a.max(b) / 50)
}
