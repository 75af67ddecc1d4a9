//! The result.

use super::cluster::Cluster;
use super::packing::count_replicas;

/// Which expert each slot of each layer holds.
#[derive(Clone, Debug, PartialEq)]
pub struct Layout {
    /// Experts in a layer.
    pub experts: usize,
    /// Slots in a layer.
    pub slots: usize,
    /// `[layers, slots]`.
    pub physical_to_logical: Vec<i32>,
    /// The layer, expert and slot of each expert that is new to its slot's GPU.
    pub moves: Vec<[i32; 3]>,
    /// By layer, the mean GPU load over the largest, for the sum of all steps. 1 without any load.
    pub balance: Vec<f64>,
}

impl Layout {
    /// `[layers, experts]`: how many slots hold each expert.
    pub fn replicas(&self) -> Vec<i32> {
        let mut replicas = vec![0; self.balance.len() * self.experts];
        let rows = self.physical_to_logical.chunks_exact(self.slots);
        for (row, counts) in rows.zip(replicas.chunks_exact_mut(self.experts)) {
            for &expert in row {
                counts[expert as usize] += 1;
            }
        }
        replicas
    }

    /// Writes each expert's slots in order, then -1, to `out`, which is `[layers, experts, width]`.
    /// `width` is at least the most replicas of any expert.
    pub fn write_logical_to_physical(&self, out: &mut [i32], width: usize) {
        out.fill(-1);
        let rows = self.physical_to_logical.chunks_exact(self.slots);
        for (row, out) in rows.zip(out.chunks_exact_mut(self.experts * width)) {
            let mut next: Vec<_> = (0..self.experts).map(|expert| expert * width).collect();
            for (slot, &expert) in row.iter().enumerate() {
                out[next[expert as usize]] = slot as i32;
                next[expert as usize] += 1;
            }
        }
    }

    pub(super) fn new(cluster: &Cluster, layers: &[LayerLayout]) -> Self {
        let mut physical_to_logical = Vec::with_capacity(layers.len() * cluster.slots);
        let mut moves = Vec::new();
        for (index, layer) in layers.iter().enumerate() {
            physical_to_logical.extend(layer.row.iter().map(|&expert| expert as i32));
            let rows = layer.moved.iter().map(|&slot| [index, layer.row[slot], slot]);
            moves.extend(rows.map(|row| row.map(|value| value as i32)));
        }
        let balance = layers.iter().map(|layer| layer.balance).collect();
        Self { experts: cluster.experts, slots: cluster.slots, physical_to_logical, moves, balance }
    }
}

/// One layer of a [`Layout`].
pub(super) struct LayerLayout {
    row: Vec<usize>,
    /// The slots whose expert is new to their GPU.
    pub moved: Vec<usize>,
    balance: f64,
}

impl LayerLayout {
    /// Orders each GPU's experts in `row` so that those that stay keep their slots, and scores it.
    pub fn new(
        cluster: &Cluster,
        fractions: &[f64],
        mut row: Vec<usize>,
        previous: Option<&[usize]>,
    ) -> Self {
        let mut moved = Vec::new();
        if let Some(previous) = previous {
            for gpu in 0..cluster.gpus {
                let slots = cluster.slots_of_gpu(gpu);
                let (new, old) = (&mut row[slots.clone()], &previous[slots.clone()]);
                if new != old {
                    keep_slots(new, old);
                    let is_new = |at: &usize| !old.contains(&new[*at]);
                    moved.extend((0..new.len()).filter(is_new).map(|at| slots.start + at));
                }
            }
        }
        let replicas = count_replicas(&row, cluster.experts);
        let share = |&expert: &usize| fractions[expert] / f64::from(replicas[expert]);
        let loads = row.chunks_exact(cluster.slots_per_gpu).map(|on| on.iter().map(share).sum());
        let (total, peak) =
            loads.fold((0.0, 0.0), |(total, peak), load: f64| (total + load, load.max(peak)));
        let balance = if peak > 0.0 { (total / cluster.gpus as f64 / peak).min(1.0) } else { 1.0 };
        Self { row, moved, balance }
    }
}

/// Reorders one GPU's `new` experts to agree with its `old` ones wherever they can.
fn keep_slots(new: &mut [usize], old: &[usize]) {
    for slot in 0..new.len() {
        if new[slot] != old[slot]
            && let Some(from) =
                (0..new.len()).find(|&at| new[at] == old[slot] && new[at] != old[at])
        {
            new.swap(slot, from);
        }
    }
}
