//! Giving spare slots to the experts that now need them.

use super::packing::Packing;

/// A slot of `node` that should become one more replica of the expert with the heaviest share, and
/// that expert.
///
/// The slot's own expert must be left with lighter shares than that one. The change is made if it
/// lowers the load above `cap`, or if those shares would be lighter by more than `ratio`: heavy
/// shares are hard to pack, and make a GPU's load swing. The least load above `cap` wins.
pub(super) fn find(
    packing: &Packing<'_>,
    node: usize,
    cap: i32,
    ratio: f64,
) -> Option<(usize, usize)> {
    let Packing { cluster, weights, replicas, row, shares, host_loads, .. } = packing;
    let slots = cluster.slots_of_node(node);
    let may_grow = |&slot: &usize| (replicas[row[slot]] as usize) < cluster.gpus_per_node();
    let heaviest = slots.clone().filter(may_grow).min_by_key(|&slot| -shares[slot])?;
    let (expert, share) = (row[heaviest], shares[heaviest]);
    let new_share = weights[expert] / (replicas[expert] + 1);
    // How the load above the cap changes when `slot` carries `share` instead.
    let change = |slot: usize, share: i32| {
        let load = host_loads[slot];
        i64::from((load - shares[slot] + share).max(cap) - load.max(cap))
    };

    let mut by_expert = vec![0; cluster.experts];
    let mut donors = Vec::new();
    for slot in slots {
        let held = row[slot];
        if held == expert {
            by_expert[held] += change(slot, new_share);
        } else if replicas[held] > 1 {
            let grown = weights[held] / (replicas[held] - 1);
            if grown < share {
                by_expert[held] += change(slot, grown);
                donors.push((slot, grown));
            }
        }
    }
    let costs = donors.into_iter().filter_map(|(slot, grown)| {
        let elsewhere = by_expert[expert] + by_expert[row[slot]] - change(slot, grown);
        let cost = elsewhere + change(slot, new_share);
        let is_wanted = cost < 0 || f64::from(share) > ratio * f64::from(grown);
        (is_wanted && !packing.holds(packing.gpu_of(slot), expert)).then_some((cost, slot))
    });
    costs.min().map(|(_, slot)| (slot, expert))
}
