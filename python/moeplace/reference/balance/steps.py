"""Making a layout hold for each kind of step: swaps lower the squares of every pattern's loads."""

import numpy as np

from moeplace.reference.balance.cluster import Array
from moeplace.reference.balance.loads import MAX_PATTERNS
from moeplace.reference.balance.packing import Packing
from moeplace.reference.balance.pricing import Offer, Score

SLACK = 4.0
SHARE_SCALE = np.float32(512)


def _total(lanes: Array) -> Array:
    """Over the last axis, by halves, as the core adds."""
    while (half := lanes.shape[-1] // 2) > 0:
        lanes = lanes[..., :half] + lanes[..., half:]
    return lanes[..., 0]


def offers(packing: Packing, patterns: list[Array]) -> list[Offer]:
    """The layouts on the way from `packing`, scored by their balance over all patterns."""
    cluster = packing.cluster
    # Each pattern is divided by the root of its total, so that its squares count as its load does.
    roots = np.zeros(MAX_PATTERNS, np.float32)
    shares = np.zeros((cluster.experts, MAX_PATTERNS), np.float32)
    for at, weights in enumerate(patterns):
        roots[at] = np.sqrt(np.float32(weights.sum()))
        scaled = weights.astype(np.float32) * (SHARE_SCALE / roots[at])
        shares[:, at] = np.floor(scaled / packing.replicas.astype(np.float32))
    loads = shares[packing.row].reshape(cluster.gpus, -1, MAX_PATTERNS).sum(axis=1)
    means = loads.sum(axis=0) / np.float32(cluster.gpus)

    def offer(least_moves: int) -> Offer:
        peaks = max(float(_total(loads.max(axis=0) * roots)), 1.0)
        balance = float(_total(means * roots)) / peaks
        return Offer(max(packing.moves, least_moves), Score(balance, balance), packing.row)

    found, is_stuck = [offer(0)], np.zeros(cluster.gpus, bool)
    slack = 1 + SLACK / (cluster.slots * cluster.slots_per_gpu)
    ceilings = (packing.node_peaks * slack).astype(np.int64)
    for _ in range(cluster.gpus * (3 if packing.previous is None else 1)):
        overloads = _total(np.maximum(loads - means, 0) ** 2) * ~is_stuck
        if not overloads.any():
            break
        gpu = int(overloads.argmax())
        a, b = packing.pairs(gpu)
        shift = packing.shares[a] - packing.shares[b]
        peaks = np.maximum(packing.loads[gpu] - shift, packing.host_loads[b] + shift)
        shifts = shares[packing.row[a]] - shares[packing.row[b]]
        gains = _total(shifts * (loads[gpu] - loads[packing.gpu_of[b]] - shifts))
        gains *= (peaks <= ceilings[gpu // cluster.gpus_per_node]) & packing.may_swap(a, b)
        own, other = divmod(int(gains.argmax()), len(b))
        if gains[own, other] <= 0:
            is_stuck[gpu] = True
            continue
        partner = packing.gpu_of[b[other]]
        loads[gpu] -= shifts[own, other]
        loads[partner] += shifts[own, other]
        packing, is_stuck[partner] = packing.swapped((a[own, 0], b[other])), False
        found.append(offer(1))
    return found
