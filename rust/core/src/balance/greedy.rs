//! Greedy packing. From empty slots it gives the layout of EPLB.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;

use super::cluster::Cluster;

/// In a row of slots, one that holds no expert.
const VACANT: usize = usize::MAX;

/// A load and an index in one integer, which sorts by the load first and is quick to compare.
fn key(load: i32, index: usize) -> u64 {
    (load as u64) << 32 | index as u64
}

/// Like [`key`], with the greatest load first.
fn descending_key(load: i32, index: usize) -> u64 {
    key(i32::MAX - load, index)
}

fn index_of(key: u64) -> usize {
    key as u32 as usize
}

/// Gives out `extra` more replicas, each to the one of `experts` whose replicas carry the most.
fn replicate(weights: &[i32], experts: &[usize], replicas: &mut [i32], extra: usize) {
    let entry =
        |expert: usize, count: i32| Reverse(descending_key(weights[expert] / count, expert));
    let mut heap: BinaryHeap<_> = experts.iter().map(|&e| entry(e, replicas[e])).collect();
    for _ in 0..extra {
        if let Some(mut top) = heap.peek_mut() {
            let expert = index_of(top.0);
            replicas[expert] += 1;
            *top = entry(expert, replicas[expert]);
        }
    }
}

/// Puts `items` in the vacant places of `row`, which is bins of `bin_size` places: the heaviest
/// first, each in the lightest bin that has room.
fn pack(row: &mut [usize], bin_size: usize, items: &[usize], load_of: impl Fn(usize) -> i32) {
    let mut items: Vec<_> = items.iter().map(|&item| descending_key(load_of(item), item)).collect();
    items.sort_unstable();
    let next_vacancy =
        |row: &[usize], from: usize, end: usize| (from..end).find(|&at| row[at] == VACANT);
    let mut bins = BinaryHeap::new();
    for start in (0..row.len()).step_by(bin_size) {
        if let Some(vacancy) = next_vacancy(row, start, start + bin_size) {
            let held = row[start..start + bin_size].iter().filter(|&&item| item != VACANT);
            bins.push(Reverse(key(held.map(|&item| load_of(item)).sum(), vacancy)));
        }
    }
    for item in items.into_iter().map(index_of) {
        let Some(mut lightest) = bins.peek_mut() else { break };
        let (load, place) = ((lightest.0 >> 32) as i32, index_of(lightest.0));
        row[place] = item;
        match next_vacancy(row, place + 1, (place + 1).next_multiple_of(bin_size)) {
            Some(vacancy) => *lightest = Reverse(key(load + load_of(item), vacancy)),
            None => drop(PeekMut::pop(lightest)),
        }
    }
}

/// A node for each group, the same number on each.
pub(super) fn homes(cluster: &Cluster, group_weights: &[i32]) -> Vec<usize> {
    let per_node = cluster.groups / cluster.nodes;
    let mut row = vec![VACANT; cluster.groups];
    let groups: Vec<_> = (0..cluster.groups).collect();
    pack(&mut row, per_node, &groups, |group| group_weights[group]);
    let mut homes = vec![0; cluster.groups];
    for (place, group) in row.into_iter().enumerate() {
        homes[group] = place / per_node;
    }
    homes
}

/// A row of slots with each group on the node that `homes` gives it. As much of `previous` stays as
/// can. A GPU may get two replicas of one expert.
pub(super) fn fill(
    cluster: &Cluster,
    weights: &[i32],
    homes: &[usize],
    previous: Option<&[usize]>,
) -> Vec<usize> {
    let mut row = previous.map_or_else(|| vec![VACANT; cluster.slots], <[usize]>::to_vec);
    let mut replicas = vec![0; cluster.experts];
    for node in 0..cluster.nodes {
        let slots = &mut row[cluster.slots_of_node(node)];
        let experts = cluster.experts_of_node(homes, node);
        let mut is_native = vec![false; cluster.experts];
        for &expert in &experts {
            is_native[expert] = true;
        }
        let mut vacancies = 0;
        for expert in slots.iter_mut() {
            if *expert != VACANT && is_native[*expert] {
                replicas[*expert] += 1;
            } else {
                *expert = VACANT;
                vacancies += 1;
            }
        }
        if vacancies == 0 && experts.iter().all(|&expert| replicas[expert] > 0) {
            continue;
        }
        let missing = experts.iter().filter(|&&expert| replicas[expert] == 0).count();
        for _ in vacancies..missing {
            let spare = slots.iter_mut().filter(|e| **e != VACANT && replicas[**e] > 1);
            if let Some(expert) = spare.min_by_key(|e| weights[**e] / (replicas[**e] - 1)) {
                replicas[*expert] -= 1;
                *expert = VACANT;
            }
        }

        let kept = replicas.clone();
        for &expert in &experts {
            replicas[expert] = replicas[expert].max(1);
        }
        replicate(weights, &experts, &mut replicas, vacancies.saturating_sub(missing));
        let mut arrivals = Vec::with_capacity(slots.len());
        for &expert in &experts {
            arrivals.extend((kept[expert]..replicas[expert]).map(|_| expert));
        }
        pack(slots, cluster.slots_per_gpu, &arrivals, |expert| weights[expert] / replicas[expert]);
    }
    row
}

/// For a cluster whose GPUs have room for a whole node's experts: every GPU of a node gets the same.
pub(super) fn mirror(cluster: &Cluster, homes: &[usize]) -> Vec<usize> {
    let mut row = Vec::with_capacity(cluster.slots);
    for node in 0..cluster.nodes {
        let experts = cluster.experts_of_node(homes, node);
        for _ in 0..cluster.gpus_per_node() {
            row.extend(experts.iter().cycle().take(cluster.slots_per_gpu));
        }
    }
    row
}
