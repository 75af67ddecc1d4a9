//! Local search: small edits that bring every GPU's load down to its node's cap.

use super::packing::Packing;
use super::replicas;
use super::swaps::{self, Aim, SwapFinder};

/// A relay is slow to find, so it is only sought for a GPU this far above its cap.
const RELAY_EXCESS: f64 = 0.001;
/// Likewise for [`shake`], which is slower still, and how often that tries.
const SHAKE_EXCESS: f64 = 0.003;
const SHAKES: usize = 8;

/// Changes the experts' numbers of replicas where a node has a GPU above its cap. `visit` sees the
/// layout after each edit. [`replicas::find`] explains `ratio`.
pub(super) fn adjust_replicas(
    packing: &mut Packing<'_>,
    caps: &[i32],
    ratio: f64,
    visit: &mut dyn FnMut(&Packing<'_>),
) {
    for (node, &cap) in caps.iter().enumerate() {
        for _ in packing.cluster.slots_of_node(node) {
            if packing.peak_of_node(node) <= cap {
                break;
            }
            let Some((slot, expert)) = replicas::find(packing, node, cap, ratio) else { break };
            packing.reassign(slot, expert);
            visit(packing);
        }
    }
}

/// Relieves the GPU that is furthest above its cap, until each node is within its cap or its busiest
/// GPU cannot be helped. `visit` sees the layout after each step.
pub(super) fn descend(
    packing: &mut Packing<'_>,
    caps: &[i32],
    visit: &mut dyn FnMut(&Packing<'_>),
) {
    let mut finder = SwapFinder::new();
    let per_node = packing.cluster.gpus_per_node();
    let mut excess: Vec<_> = (0..caps.len()).map(|n| packing.peak_of_node(n) - caps[n]).collect();
    for _ in 0..2 * packing.cluster.slots {
        let node = (0..caps.len()).min_by_key(|&node| -excess[node]).filter(|&n| excess[n] > 0);
        let Some(node) = node else { return };
        let (cap, peak) = (caps[node], caps[node] + excess[node]);
        let mut gpus = node * per_node..(node + 1) * per_node;
        let Some(gpu) = gpus.find(|&gpu| packing.loads[gpu] == peak) else { return };
        let aim = if packing.previous.is_some() { Aim::FewMoves { cap } } else { Aim::Level };
        if let Some((a, b)) = finder.find(packing, gpu, aim) {
            packing.swap(a, b);
        } else if let Some(swaps) = swaps::find_double(packing, gpu).or_else(|| {
            let is_far = f64::from(excess[node]) > RELAY_EXCESS * f64::from(peak);
            is_far.then(|| finder.find_relay(packing, gpu)).flatten()
        }) {
            for (a, b) in swaps {
                packing.swap(a, b);
            }
        } else {
            excess[node] = 0;
            continue;
        }
        excess[node] = packing.peak_of_node(node) - cap;
        visit(packing);
    }
}

/// For a busiest GPU that is stuck well above its cap: gives one of its experts another replica at
/// the cost of some other expert, descends again, and keeps the result if its peak is lower.
pub(super) fn shake<'a>(mut best: Packing<'a>, caps: &[i32]) -> Packing<'a> {
    let cluster = best.cluster;
    for attempt in 0..SHAKES {
        let peak = best.peak();
        let Some(gpu) = best.loads.iter().position(|&load| load == peak) else { break };
        let cap = caps[gpu / cluster.gpus_per_node()];
        let own = cluster.slots_of_gpu(gpu);
        if f64::from(peak - cap) <= SHAKE_EXCESS * f64::from(peak)
            || best.shares[own.clone()].iter().any(|&share| share > cap)
        {
            break;
        }
        let expert = best.row[own.start + attempt % own.len()];
        let is_spare = |&slot: &usize| {
            best.replicas[best.row[slot]] > 1 && !best.holds(best.gpu_of(slot), expert)
        };
        let grown =
            |&slot: &usize| best.weights[best.row[slot]] / (best.replicas[best.row[slot]] - 1);
        let mut spare: Vec<_> = best.slots_near(gpu).filter(is_spare).collect();
        spare.sort_by_key(grown);
        if let Some(&slot) = spare.get(attempt / own.len()) {
            let mut trial = best.clone();
            trial.reassign(slot, expert);
            descend(&mut trial, caps, &mut |_| {});
            if trial.peak() < peak {
                best = trial;
            }
        }
    }
    best
}
