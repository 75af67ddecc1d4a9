//! Choosing the node of each group of experts. A list of them, by group, is called `homes`.

use super::cluster::Cluster;

pub(super) fn group_weights(cluster: &Cluster, weights: &[i32]) -> Vec<i32> {
    weights.chunks_exact(cluster.group_size()).map(|group| group.iter().sum()).collect()
}

pub(super) fn node_loads(cluster: &Cluster, group_weights: &[i32], homes: &[usize]) -> Vec<i32> {
    let mut loads = vec![0; cluster.nodes];
    for (weight, &node) in group_weights.iter().zip(homes) {
        loads[node] += weight;
    }
    loads
}

/// Whether each group is on one node, and each node has the same number of them.
pub(super) fn are_whole(cluster: &Cluster, row: &[usize]) -> bool {
    let presence = presence(cluster, row);
    displaced(cluster, &presence, &nearest_homes(cluster, &presence)) == 0
}

/// `[groups, nodes]`: how many slots of each node hold an expert of each group.
pub(super) fn presence(cluster: &Cluster, row: &[usize]) -> Vec<usize> {
    if cluster.nodes == 1 {
        return vec![cluster.slots];
    }
    let mut presence = vec![0; cluster.groups * cluster.nodes];
    let group_size = cluster.group_size();
    for node in 0..cluster.nodes {
        for expert in &row[cluster.slots_of_node(node)] {
            presence[expert / group_size * cluster.nodes + node] += 1;
        }
    }
    presence
}

/// How many slots must change, at least, for the groups to be at `homes`.
pub(super) fn displaced(cluster: &Cluster, presence: &[usize], homes: &[usize]) -> usize {
    let at_home =
        homes.iter().enumerate().map(|(group, node)| presence[group * cluster.nodes + node]);
    cluster.slots - at_home.sum::<usize>()
}

/// Where the groups are, or mostly are.
pub(super) fn nearest_homes(cluster: &Cluster, presence: &[usize]) -> Vec<usize> {
    assign(presence, cluster.nodes)
}

/// `homes` with the nodes renumbered, so that few groups have to move.
pub(super) fn renumbered(cluster: &Cluster, presence: &[usize], homes: &[usize]) -> Vec<usize> {
    let nodes = cluster.nodes;
    let mut overlap = vec![0; nodes * nodes];
    for (at, count) in presence.iter().enumerate() {
        overlap[homes[at / nodes] * nodes + at % nodes] += count;
    }
    let numbers = assign(&overlap, nodes);
    homes.iter().map(|&node| numbers[node]).collect()
}

/// A node for each item, the same number on each. The greatest of `overlap`, which is
/// `[items, nodes]`, are matched first.
fn assign(overlap: &[usize], nodes: usize) -> Vec<usize> {
    let items = overlap.len() / nodes;
    let mut order: Vec<_> = (0..overlap.len()).collect();
    order.sort_by_key(|&at| std::cmp::Reverse(overlap[at]));
    let (mut chosen, mut room) = (vec![usize::MAX; items], vec![items / nodes; nodes]);
    for (item, node) in order.into_iter().map(|at| (at / nodes, at % nodes)) {
        if chosen[item] == usize::MAX && room[node] > 0 {
            chosen[item] = node;
            room[node] -= 1;
        }
    }
    chosen
}

/// `homes` after the exchange of two groups that most relieves the busiest node, if any does.
pub(super) fn exchanged(cluster: &Cluster, weights: &[i32], homes: &[usize]) -> Option<Vec<usize>> {
    let loads = node_loads(cluster, weights, homes);
    let busiest = (0..cluster.nodes).min_by_key(|&node| -loads[node])?;
    let relief = |&(a, b): &(usize, usize)| {
        let shift = weights[a] - weights[b];
        shift.min(loads[busiest] - loads[homes[b]] - shift)
    };
    let leaving = (0..cluster.groups).filter(|&group| homes[group] == busiest);
    let pairs = leaving.flat_map(|a| (0..cluster.groups).map(move |b| (a, b)));
    let (a, b) = pairs.filter(|pair| relief(pair) > 0).min_by_key(|pair| -relief(pair))?;
    let mut homes = homes.to_vec();
    homes.swap(a, b);
    Some(homes)
}
