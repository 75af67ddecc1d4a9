"""Greedy packing. From empty slots it gives the layout of DeepSeek's EPLB."""

from collections.abc import Iterable

import numpy as np

from moeplace.reference.balance.cluster import Array, Cluster

VACANT = -1


def _pack(bins: Array, items: Iterable[int], loads: Array) -> None:
    """Fills the vacant places: the heaviest item first, each in the lightest bin that has room."""
    for item in sorted(items, key=lambda item: (-loads[item], item)):
        is_vacant = bins == VACANT
        totals = np.where(is_vacant, 0, loads[bins]).sum(axis=1)
        lightest = np.where(is_vacant.any(axis=1), totals, np.inf).argmin()
        bins[lightest, is_vacant[lightest].argmax()] = item


def homes(cluster: Cluster, group_weights: Array) -> list[int]:
    """A node for each group, the same number on each."""
    bins = np.full((cluster.nodes, cluster.groups // cluster.nodes), VACANT)
    _pack(bins, range(cluster.groups), group_weights)
    return [int(place) // bins.shape[1] for place in bins.argsort(axis=None)]


def fill(cluster: Cluster, weights: Array, homes: list[int], previous: Array | None) -> Array:
    """A row of slots with each group at its home. As much of `previous` stays as can."""
    row = np.full(cluster.slots, VACANT) if previous is None else previous.copy()
    for node, slots in enumerate(row.reshape(cluster.nodes, -1)):
        experts = np.array(cluster.experts_of_node(homes, node))
        slots[~np.isin(slots, experts)] = VACANT
        kept = np.bincount(slots[slots != VACANT], minlength=cluster.experts)
        while (slots == VACANT).sum() < (kept[experts] == 0).sum():
            spare = np.flatnonzero((slots != VACANT) & (kept[slots] > 1))
            slot = spare[(weights[slots[spare]] // (kept[slots[spare]] - 1)).argmin()]
            kept[slots[slot]] -= 1
            slots[slot] = VACANT
        replicas = np.maximum(kept, 1)
        while replicas[experts].sum() < len(slots):
            replicas[experts[(weights // replicas)[experts].argmax()]] += 1
        arrivals = np.repeat(experts, (replicas - kept)[experts])
        _pack(slots.reshape(-1, cluster.slots_per_gpu), arrivals, weights // replicas)
    return row


def mirror(cluster: Cluster, homes: list[int]) -> Array:
    """For GPUs with room for a whole node's experts: every GPU of a node gets the same."""
    nodes = [cluster.experts_of_node(homes, node) for node in range(cluster.nodes)]
    gpus = [np.resize(experts, cluster.slots_per_gpu) for experts in nodes]
    return np.repeat(gpus, cluster.gpus_per_node, axis=0).ravel()
