//! Relieving a GPU by swapping its experts with those of other GPUs on its node.
//!
//! Whatever is found here leaves every GPU that it touches below the load that this one has now.

use fearless_simd::Simd;
use fearless_simd_macros::simd;

use super::packing::Packing;
use crate::placement::isa::{Isa, with_simd};

/// The cost of a swap that does not lower the greater of the two GPUs' loads.
const USELESS: i32 = i32::MAX;
/// How many double swaps are tried for one GPU.
const MAX_DOUBLE_SWAPS: usize = 4096;
/// How many first swaps of a relay are tried for one GPU.
const MAX_RELAYS: usize = 32;

/// Two slots.
type Swap = (usize, usize);

/// What makes one swap better than another.
#[derive(Clone, Copy)]
pub(super) enum Aim {
    /// The greater of the two loads is lower.
    Level,
    /// Less load stays above `cap`, and fewer experts are copied. An expert that has already moved
    /// can move again for nothing, so swaps tend to join into cycles.
    FewMoves { cap: i32 },
}

pub(super) struct SwapFinder {
    isa: Isa,
    /// By slot of the GPU: the least cost of any swap, allowed or not.
    bounds: Vec<i32>,
    /// By slot of the node.
    costs: Vec<i32>,
}

impl SwapFinder {
    pub fn new() -> Self {
        Self { isa: Isa::detect(), bounds: Vec::new(), costs: Vec::new() }
    }

    /// The best swap of a slot of `gpu`. Of equal ones, the first.
    pub fn find(&mut self, packing: &Packing<'_>, gpu: usize, aim: Aim) -> Option<Swap> {
        with_simd!(self.isa, simd => find(simd, self, packing, gpu, aim))
    }

    /// A swap that overloads another GPU, and one that then relieves that GPU. `packing` is left as
    /// it was.
    pub fn find_relay(&mut self, packing: &mut Packing<'_>, gpu: usize) -> Option<[Swap; 2]> {
        let peak = packing.loads[gpu];
        let mut firsts = Vec::new();
        for a in packing.cluster.slots_of_gpu(gpu) {
            for b in packing.slots_near(gpu) {
                let overload = packing.host_loads[b] + packing.shares[a] - packing.shares[b];
                if overload > peak && packing.shares[a] > packing.shares[b] {
                    firsts.push((overload, a, b));
                }
            }
        }
        if firsts.len() > MAX_RELAYS {
            firsts.select_nth_unstable(MAX_RELAYS);
            firsts.truncate(MAX_RELAYS);
        }
        firsts.sort_unstable();
        firsts.retain(|&(_, a, b)| packing.may_swap(a, b));
        firsts.into_iter().find_map(|(overload, a, b)| {
            let second = packing.as_if_swapped(a, b, |packing| {
                let (c, d) = self.find(packing, packing.gpu_of(b), Aim::Level)?;
                let shift = packing.shares[c] - packing.shares[d];
                ((overload - shift).max(packing.host_loads[d] + shift) < peak).then_some((c, d))
            });
            Some([(a, b), second?])
        })
    }
}

#[simd]
fn find<S: Simd>(
    _: S,
    finder: &mut SwapFinder,
    packing: &Packing<'_>,
    gpu: usize,
    aim: Aim,
) -> Option<Swap> {
    let (own, near) = (packing.cluster.slots_of_gpu(gpu), packing.slots_near(gpu));
    let SwapFinder { bounds, costs, .. } = finder;
    costs.resize(near.len(), 0);
    bounds.clear();
    for slot in own.clone() {
        bounds.push(write_costs(packing, slot, near.start, aim, costs));
    }
    // Few swaps would put two replicas on one GPU, so only those that would win are checked.
    let mut best = (USELESS, 0, 0);
    loop {
        let (at, &bound) = bounds.iter().enumerate().min_by_key(|&(_, &bound)| bound)?;
        let slot = own.start + at;
        if (bound, slot) >= (best.0, best.1) {
            return (best.0 != USELESS).then_some((best.1, best.2));
        }
        bounds[at] = USELESS;
        let mut least = write_costs(packing, slot, near.start, aim, costs);
        while (least, slot) < (best.0, best.1) {
            let at = costs.iter().position(|&cost| cost == least)?;
            if packing.may_swap(slot, near.start + at) {
                best = (least, slot, near.start + at);
            } else {
                costs[at] = USELESS;
                least = costs.iter().copied().fold(USELESS, i32::min);
            }
        }
    }
}

/// The cost of swapping `slot` with each slot from `start` on. Returns the least. The loops have no
/// branches, so that they are vectorised.
#[inline(always)]
fn write_costs(
    packing: &Packing<'_>,
    slot: usize,
    start: usize,
    aim: Aim,
    costs: &mut [i32],
) -> i32 {
    let (share, load) = (packing.shares[slot], packing.host_loads[slot]);
    let others = packing.shares[start..].iter().zip(&packing.host_loads[start..]);
    let mut least = USELESS;
    match aim {
        Aim::Level => {
            for (cost, (other_share, other_load)) in costs.iter_mut().zip(others) {
                let shift = share - other_share;
                let peak = (load - shift).max(other_load + shift);
                *cost = if peak < load { peak } else { USELESS };
                least = least.min(*cost);
            }
        }
        Aim::FewMoves { cap } => {
            // Two copies are about what it takes to bring a GPU within the cap.
            let copy = (load - cap) / 2;
            let own_copy = copy * packing.is_settled[slot];
            let others = others.zip(&packing.is_settled[start..]);
            for (cost, ((other_share, &other_load), &is_settled)) in costs.iter_mut().zip(others) {
                let shift = share - other_share;
                let (here, there) = (load - shift, other_load + shift);
                let above = here.max(cap) + there.max(cap) - other_load.max(cap);
                let copies = own_copy + (copy & -is_settled);
                *cost = if here.max(there) < load { above + copies } else { USELESS };
                least = least.min(*cost);
            }
        }
    }
    least
}

/// Two swaps with one other GPU: the best with the idlest GPU that has any. With few slots on a GPU,
/// these often exist where no single swap helps.
pub(super) fn find_double(packing: &Packing<'_>, gpu: usize) -> Option<[Swap; 2]> {
    let Packing { cluster, shares, loads, .. } = packing;
    let size = cluster.slots_per_gpu;
    let pair_count = size * (size - 1) / 2;
    let partner_count = MAX_DOUBLE_SWAPS.checked_div(pair_count.pow(2)).filter(|&n| n > 0)?;
    let pairs: Vec<_> = (0..size).flat_map(|i| (i + 1..size).map(move |j| (i, j))).collect();
    let pairs_of = |gpu: usize| pairs.iter().map(move |(i, j)| (gpu * size + i, gpu * size + j));
    let near = packing.slots_near(gpu);
    let idler = (near.start / size..near.end / size).filter(|&other| loads[other] < loads[gpu]);
    let mut partners: Vec<_> =
        idler.map(|other| (loads[other] as u64) << 32 | other as u64).collect();
    partners.sort_unstable();
    partners.into_iter().take(partner_count).find_map(|key| {
        let other = key as u32 as usize;
        let mut best = (loads[gpu], None);
        for (a, b) in pairs_of(gpu) {
            for (c, d) in pairs_of(other) {
                let shift = shares[a] + shares[b] - shares[c] - shares[d];
                let peak = (loads[gpu] - shift).max(loads[other] + shift);
                if peak < best.0 && packing.may_swap(a, c) && packing.may_swap(b, d) {
                    best = (peak, Some([(a, c), (b, d)]));
                }
            }
        }
        best.1
    })
}
