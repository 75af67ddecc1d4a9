"""The edits that relieve a GPU: swaps with the others on its node, and changes of replicas."""

from itertools import combinations, product

import numpy as np

from moeplace.reference.balance.packing import Packing, Swap

MAX_DOUBLE_SWAPS = 4096
MAX_RELAYS = 32


def find_swap(packing: Packing, gpu: int, cap: int | None) -> list[Swap]:
    """The swap that most lowers the greater of the two loads. Given a `cap`, the one that leaves
    the least load above it, with the fewest copies."""
    a, b = packing.pairs(gpu)
    load, other_load = packing.loads[gpu], packing.host_loads[b]
    shift = packing.shares[a] - packing.shares[b]
    here, there = load - shift, other_load + shift
    costs = peaks = np.maximum(here, there)
    if cap is not None:
        above = np.maximum(here, cap) + np.maximum(there, cap) - np.maximum(other_load, cap)
        copies = packing.is_settled[a].astype(np.int64) + packing.is_settled[b]
        costs = above + (load - cap) // 2 * copies
    is_useful = (peaks < load) & packing.may_swap(a, b)
    own, other = divmod(int(np.where(is_useful, costs, np.inf).argmin()), len(b))
    return [(a[own, 0], b[other])] if is_useful.any() else []


def find_double(packing: Packing, gpu: int) -> list[Swap]:
    """Two swaps with one other GPU: the best with the idlest GPU that has any."""
    cluster, shares, loads = packing.cluster, packing.shares.tolist(), packing.loads.tolist()
    pairs = list(combinations(cluster.slots_of_gpu(gpu), 2))
    near = packing.gpu_of[cluster.slots_near(gpu)]
    partners = sorted((loads[other], other) for other in set(near) if loads[other] < loads[gpu])
    for load, other in partners[: MAX_DOUBLE_SWAPS // max(len(pairs), 1) ** 2]:
        least, best = loads[gpu], []
        for (a, b), (c, d) in product(pairs, combinations(cluster.slots_of_gpu(other), 2)):
            shift = shares[a] + shares[b] - shares[c] - shares[d]
            peak = max(loads[gpu] - shift, load + shift)
            if peak < least and packing.may_swap(a, c) and packing.may_swap(b, d):
                least, best = peak, [(a, c), (b, d)]
        if best:
            return best
    return []


def find_relay(packing: Packing, gpu: int) -> list[Swap]:
    """A swap that overloads another GPU, and one that then relieves that GPU."""
    peak, (own, near) = packing.loads[gpu], packing.pairs(gpu)
    shift = packing.shares[own] - packing.shares[near]
    overloads = packing.host_loads[near] + shift
    places = np.argwhere((overloads > peak) & (shift > 0))
    firsts = sorted((overloads[i, j], own[i, 0], near[j]) for i, j in places)
    for _, a, b in firsts[:MAX_RELAYS]:
        if packing.may_swap(a, b):
            halfway = packing.swapped((a, b))
            for c, d in find_swap(halfway, packing.gpu_of[b], None):
                if halfway.swapped((c, d)).host_loads[[c, d]].max() < peak:
                    return [(a, b), (c, d)]
    return []


def find_replica(packing: Packing, node: int, cap: int, ratio: float) -> tuple[int, int] | None:
    """A spare slot for one more replica of the expert with the heaviest share, and that expert.

    The slot's own expert must be left with lighter shares than that one. The change must lower the
    load above `cap`, unless those shares would be lighter by more than `ratio`.
    """
    row, shares, replicas, weights = packing.row, packing.shares, packing.replicas, packing.weights
    slots = np.array(packing.cluster.slots_of_node(node))
    growable = slots[replicas[row[slots]] < packing.cluster.gpus_per_node]
    if not len(growable):
        return None
    heaviest = growable[shares[growable].argmax()]
    expert, share = row[heaviest], shares[heaviest]
    new_share = weights[expert] // (replicas[expert] + 1)

    def change(slot: int, share: int) -> int:
        load = packing.host_loads[slot]
        return int(max(load - shares[slot] + share, cap) - max(load, cap))

    relief = sum(change(slot, new_share) for slot in slots[row[slots] == expert])
    options = []
    for slot in slots[(replicas[row[slots]] > 1) & ~packing.holds[packing.gpu_of[slots], expert]]:
        grown = weights[row[slot]] // (replicas[row[slot]] - 1)
        others = slots[(row[slots] == row[slot]) & (slots != slot)]
        cost = relief + change(slot, new_share) + sum(change(other, grown) for other in others)
        if grown < share and (cost < 0 or share > ratio * grown):
            options.append((cost, slot))
    return (min(options)[1], expert) if options else None
