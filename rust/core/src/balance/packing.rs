//! One layer's layout while it is being edited.

use std::ops::Range;

use super::cluster::Cluster;

/// The fields are read freely, and changed only by this file, which keeps them in agreement.
#[derive(Clone)]
pub(super) struct Packing<'a> {
    pub cluster: &'a Cluster,
    /// By expert.
    pub weights: &'a [i32],
    /// By expert; at least 1.
    pub replicas: Vec<i32>,
    /// By slot.
    pub row: Vec<usize>,
    /// By slot: its expert's weight over its expert's replicas.
    pub shares: Vec<i32>,
    /// By GPU: the sum of its shares.
    pub loads: Vec<i32>,
    /// By GPU: the sum of the squares of its shares.
    pub squares: Vec<i64>,
    /// By slot: the load of its GPU, repeated so that a scan over slots reads it in order.
    pub host_loads: Vec<i32>,
    /// By slot: 1 if its GPU held its expert in `previous`, so that moving it costs a copy, or 0.
    pub is_settled: Vec<i32>,
    /// How many slots are not settled.
    pub moves: usize,
    /// The layout in use, by slot.
    pub previous: Option<&'a [usize]>,
    /// Each slot that was written, and the expert that it got, in order.
    pub edits: Vec<(usize, usize)>,
}

impl<'a> Packing<'a> {
    pub fn new(
        cluster: &'a Cluster,
        weights: &'a [i32],
        row: Vec<usize>,
        previous: Option<&'a [usize]>,
    ) -> Self {
        let replicas = count_replicas(&row, cluster.experts);
        let shares = row.iter().map(|&expert| weights[expert] / replicas[expert]).collect();
        let mut packing = Self {
            cluster,
            weights,
            replicas,
            row,
            shares,
            loads: vec![0; cluster.gpus],
            squares: vec![0; cluster.gpus],
            host_loads: vec![0; cluster.slots],
            is_settled: vec![1; cluster.slots],
            moves: 0,
            previous,
            edits: Vec::new(),
        };
        for gpu in 0..cluster.gpus {
            packing.add_up(gpu);
        }
        if previous.is_some() {
            (0..cluster.slots).for_each(|slot| packing.note_arrival(slot));
        }
        packing
    }

    pub fn gpu_of(&self, slot: usize) -> usize {
        // Many processors divide 32 bits several times faster than 64.
        (slot as u32 / self.cluster.slots_per_gpu as u32) as usize
    }

    /// The slots of the node that `gpu` is on.
    pub fn slots_near(&self, gpu: usize) -> Range<usize> {
        self.cluster.slots_of_node(gpu / self.cluster.gpus_per_node())
    }

    pub fn holds(&self, gpu: usize, expert: usize) -> bool {
        self.row[self.cluster.slots_of_gpu(gpu)].contains(&expert)
    }

    /// The load of the busiest GPU.
    pub fn peak(&self) -> i32 {
        self.loads.iter().copied().max().unwrap_or(0)
    }

    /// The load of the busiest GPU of `node`.
    pub fn peak_of_node(&self, node: usize) -> i32 {
        let gpus = self.cluster.gpus_per_node();
        self.loads[node * gpus..][..gpus].iter().copied().fold(0, i32::max)
    }

    /// Whether each of the two experts would be new to the other's GPU.
    pub fn may_swap(&self, a: usize, b: usize) -> bool {
        !self.holds(self.gpu_of(a), self.row[b]) && !self.holds(self.gpu_of(b), self.row[a])
    }

    pub fn swap(&mut self, a: usize, b: usize) {
        self.row.swap(a, b);
        self.shares.swap(a, b);
        for slot in [a, b] {
            self.add_up(self.gpu_of(slot));
            self.note_arrival(slot);
            self.edits.push((slot, self.row[slot]));
        }
    }

    /// What `look` makes of the layout with two slots swapped. The swap is then undone.
    pub fn as_if_swapped<R>(&mut self, a: usize, b: usize, look: impl FnOnce(&Self) -> R) -> R {
        let edits = self.edits.len();
        self.swap(a, b);
        let result = look(self);
        self.swap(a, b);
        self.edits.truncate(edits);
        result
    }

    /// Makes `slot`, whose expert has another replica, a replica of `expert`.
    pub fn reassign(&mut self, slot: usize, expert: usize) {
        let old = std::mem::replace(&mut self.row[slot], expert);
        self.replicas[old] -= 1;
        self.replicas[expert] += 1;
        self.note_arrival(slot);
        self.edits.push((slot, expert));
        for other in self.slots_near(self.gpu_of(slot)) {
            let held = self.row[other];
            if held == old || held == expert {
                self.shares[other] = self.weights[held] / self.replicas[held];
                self.add_up(self.gpu_of(other));
            }
        }
    }

    /// Leaves no GPU with two replicas of one expert. A node must have more experts than a GPU has
    /// slots.
    pub fn remove_duplicates(&mut self) {
        let mut last_gpu = vec![usize::MAX; self.cluster.experts];
        for gpu in 0..self.cluster.gpus {
            for slot in self.cluster.slots_of_gpu(gpu) {
                if last_gpu[self.row[slot]] == gpu {
                    self.replace_duplicate(gpu, slot);
                }
                last_gpu[self.row[slot]] = gpu;
            }
        }
    }

    /// Swaps it for the most similar share. If no GPU can take it, another expert gets the slot.
    fn replace_duplicate(&mut self, gpu: usize, slot: usize) {
        let partners = self.slots_near(gpu).filter(|&other| self.may_swap(slot, other));
        if let Some(other) = partners.min_by_key(|&o| self.shares[o].abs_diff(self.shares[slot])) {
            return self.swap(slot, other);
        }
        let absent = self.slots_near(gpu).filter(|&other| !self.holds(gpu, self.row[other]));
        if let Some(other) = absent.min_by_key(|&other| -self.shares[other]) {
            self.reassign(slot, self.row[other]);
        }
    }

    fn add_up(&mut self, gpu: usize) {
        let slots = self.cluster.slots_of_gpu(gpu);
        let shares = &self.shares[slots.clone()];
        self.loads[gpu] = shares.iter().sum();
        self.squares[gpu] = shares.iter().map(|&share| i64::from(share).pow(2)).sum();
        self.host_loads[slots].fill(self.loads[gpu]);
    }

    fn note_arrival(&mut self, slot: usize) {
        if let Some(previous) = self.previous {
            let expert = self.row[slot];
            let is_settled = previous[slot] == expert
                || previous[self.cluster.slots_of_gpu(self.gpu_of(slot))].contains(&expert);
            self.moves = self.moves + self.is_settled[slot] as usize - usize::from(is_settled);
            self.is_settled[slot] = i32::from(is_settled);
        }
    }
}

/// By expert, how many slots of `row` hold it.
pub(super) fn count_replicas(row: &[usize], experts: usize) -> Vec<i32> {
    let mut replicas = vec![0; experts];
    for &expert in row {
        replicas[expert] += 1;
    }
    replicas
}
