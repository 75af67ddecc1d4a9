//! Making a layout hold for each kind of step, and not only for their sum.
//!
//! Experts that are busy in the same steps should be on different GPUs. Swaps lower the squares of
//! the GPUs' loads in every pattern, and keep the balance of the sum nearly as it is.

use std::array::from_fn;

use fearless_simd::Simd;
use fearless_simd_macros::simd;

use super::loads::MAX_PATTERNS;
use super::offers::{Offers, Score};
use super::packing::Packing;
use crate::placement::isa::{Isa, with_simd};

/// The sum's peak may rise by this, over the number of swaps that a GPU can choose from. That is
/// 0.15% with 288 slots on 32 GPUs, and leaves a small layer enough choice.
const SLACK: f64 = 4.0;
/// Brings the sum of a pattern's shares to below 2^23.
const SHARE_SCALE: f32 = 512.0;

/// The layouts on the way from `packing`, scored by their balance over all `patterns`.
pub(super) fn offers(packing: Packing<'_>, patterns: &[Vec<i32>]) -> Offers {
    with_simd!(Isa::detect(), simd => search(simd, packing, patterns))
}

#[simd]
fn search<S: Simd>(_: S, mut packing: Packing<'_>, patterns: &[Vec<i32>]) -> Offers {
    let cluster = packing.cluster;
    // Swaps for each GPU. When moves cost something, only the first are ever worth it.
    let rounds = if packing.previous.is_some() { 1 } else { 3 };
    let start = packing.row.clone();
    let mut table = Table::new(&packing, patterns);
    let mut offers = Offers::new(start.clone(), packing.moves, table.score());
    let slack = 1.0 + SLACK / (cluster.slots * cluster.slots_per_gpu) as f64;
    let ceiling = |node| (f64::from(packing.peak_of_node(node)) * slack) as i32;
    let ceilings: Vec<_> = (0..cluster.nodes).map(ceiling).collect();
    let mut overloads: Vec<_> = (0..cluster.gpus).map(|gpu| table.overload(gpu)).collect();
    for _ in 0..rounds * cluster.gpus {
        let gpu = (1..cluster.gpus)
            .fold(0, |worst, gpu| if overloads[gpu] > overloads[worst] { gpu } else { worst });
        if overloads[gpu] == 0.0 {
            break;
        }
        let Some((a, b)) = table.best_swap(&packing, gpu, ceilings[gpu / cluster.gpus_per_node()])
        else {
            overloads[gpu] = 0.0;
            continue;
        };
        let other = packing.gpu_of(b);
        packing.swap(a, b);
        table.swap((a, gpu), (b, other));
        (overloads[gpu], overloads[other]) = (table.overload(gpu), table.overload(other));
        offers.add(&packing, table.score());
    }
    offers.finish(start, packing);
    offers
}

/// A number for each pattern, and then zeros.
type Lanes = [f32; MAX_PATTERNS];

/// Adds the halves, and then their halves: a fixed order that the compiler can vectorise.
#[inline(always)]
fn total(mut lanes: Lanes) -> f32 {
    for half in [8, 4, 2, 1] {
        for at in 0..half {
            lanes[at] += lanes[at + half];
        }
    }
    lanes[0]
}

/// A layout's loads in each pattern. Each is divided by the root of its pattern's total, so that a
/// pattern counts in a sum of squares as much as its load.
struct Table {
    /// By slot. These are whole numbers, small enough to be added exactly.
    shares: Vec<Lanes>,
    /// By GPU.
    loads: Vec<Lanes>,
    /// The mean load of a GPU.
    means: Lanes,
    /// What turns these back into loads that can be added.
    roots: Lanes,
}

impl Table {
    fn new(packing: &Packing<'_>, patterns: &[Vec<i32>]) -> Self {
        let cluster = packing.cluster;
        let mut shares = vec![Lanes::default(); cluster.slots];
        let mut roots = Lanes::default();
        for (at, weights) in patterns.iter().enumerate() {
            roots[at] = (weights.iter().sum::<i32>() as f32).sqrt();
            let scale = SHARE_SCALE / roots[at];
            for (lanes, &expert) in shares.iter_mut().zip(&packing.row) {
                let share = weights[expert] as f32 * scale / packing.replicas[expert] as f32;
                lanes[at] = share as i32 as f32;
            }
        }
        let add_up = |rows: &[Lanes]| {
            rows.iter().fold(Lanes::default(), |sums, row| from_fn(|at| sums[at] + row[at]))
        };
        let loads: Vec<_> = shares.chunks_exact(cluster.slots_per_gpu).map(add_up).collect();
        let means = add_up(&loads).map(|sum| sum / cluster.gpus as f32);
        Self { shares, loads, means, roots }
    }

    /// The sum of the patterns' mean loads over the sum of their peaks.
    #[inline(always)]
    fn score(&self) -> Score {
        let higher = |peaks: Lanes, loads: &Lanes| {
            from_fn(|at| if loads[at] > peaks[at] { loads[at] } else { peaks[at] })
        };
        let peaks = self.loads.iter().fold(Lanes::default(), higher);
        let sum = |loads: Lanes| f64::from(total(from_fn(|at| loads[at] * self.roots[at])));
        Score::both(sum(self.means) / sum(peaks).max(1.0))
    }

    /// The squares of what `gpu` has above the mean.
    #[inline(always)]
    fn overload(&self, gpu: usize) -> f32 {
        let above: Lanes = from_fn(|at| (self.loads[gpu][at] - self.means[at]).max(0.0));
        total(above.map(|above| above * above))
    }

    /// The swap that most lowers the squares, and keeps both GPUs' summed loads within `ceiling`.
    #[inline(always)]
    fn best_swap(&self, packing: &Packing<'_>, gpu: usize, ceiling: i32) -> Option<(usize, usize)> {
        let (near, here) = (packing.slots_near(gpu), self.loads[gpu]);
        let mut best = (0.0, None);
        for a in packing.cluster.slots_of_gpu(gpu) {
            let (share, load) = (packing.shares[a], packing.loads[gpu]);
            for start in near.clone().step_by(32) {
                // Few slots pass, at random, so they are marked in a mask without a branch.
                let slots = start..near.end.min(start + 32);
                let others = packing.shares[slots.clone()].iter().zip(&packing.host_loads[slots]);
                let mut mask = 0_u32;
                for (bit, (other_share, other_load)) in (0_u32..).zip(others) {
                    let shift = share - other_share;
                    mask |= u32::from((load - shift).max(other_load + shift) <= ceiling) << bit;
                }
                while mask != 0 {
                    let b = start + mask.trailing_zeros() as usize;
                    mask &= mask - 1;
                    let (own, other) = (&self.shares[a], &self.shares[b]);
                    let there = &self.loads[packing.gpu_of(b)];
                    let gain = total(from_fn(|at| {
                        let shift = own[at] - other[at];
                        shift * (here[at] - there[at] - shift)
                    }));
                    if gain > best.0 && packing.may_swap(a, b) {
                        best = (gain, Some((a, b)));
                    }
                }
            }
        }
        best.1
    }

    /// Each argument is a slot and its GPU.
    fn swap(&mut self, (a, here): (usize, usize), (b, there): (usize, usize)) {
        for at in 0..MAX_PATTERNS {
            let shift = self.shares[a][at] - self.shares[b][at];
            self.loads[here][at] -= shift;
            self.loads[there][at] += shift;
        }
        self.shares.swap(a, b);
    }
}
