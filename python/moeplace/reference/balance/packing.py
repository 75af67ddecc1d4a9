"""One layer's layout, and what follows from it."""

from functools import cached_property

import numpy as np

from moeplace.reference.balance.cluster import Array, Cluster

Swap = tuple[int, int]


class Packing:
    """`row` has the expert in each slot. An edit makes a new packing."""

    def __init__(
        self, cluster: Cluster, weights: Array, row: Array, previous: Array | None
    ) -> None:
        self.cluster, self.weights, self.row, self.previous = cluster, weights, row, previous
        self.replicas = np.bincount(row, minlength=cluster.experts)
        self.shares = (weights // self.replicas)[row]
        self.loads = self.shares.reshape(cluster.gpus, -1).sum(axis=1)
        self.gpu_of = np.arange(cluster.slots) // cluster.slots_per_gpu
        self.host_loads = self.loads[self.gpu_of]
        self.peak = int(self.loads.max())
        self.node_peaks = self.loads.reshape(cluster.nodes, -1).max(axis=1)

    def _held(self, row: Array) -> Array:
        held = np.zeros((self.cluster.gpus, self.cluster.experts), bool)
        held[self.gpu_of, row] = True
        return held

    @cached_property
    def holds(self) -> Array:
        """By GPU and expert."""
        return self._held(self.row)

    @cached_property
    def is_settled(self) -> Array:
        """By slot, whether its GPU held its expert before, so that moving it costs a copy."""
        before = self._held(self.row if self.previous is None else self.previous)
        return np.asarray(before[self.gpu_of, self.row])

    @property
    def moves(self) -> int:
        return int((~self.is_settled).sum())

    def may_swap(self, a: Array | int, b: Array | int) -> Array:
        """Whether each of the two slots' experts would be new to the other's GPU."""
        holds, gpu_of, row = self.holds, self.gpu_of, self.row
        return np.asarray(~holds[gpu_of[a], row[b]] & ~holds[gpu_of[b], row[a]])

    def pairs(self, gpu: int) -> tuple[Array, Array]:
        """The slots of `gpu` as a column, and those of its node as a row."""
        own, near = self.cluster.slots_of_gpu(gpu), self.cluster.slots_near(gpu)
        return np.arange(own.start, own.stop)[:, None], np.arange(near.start, near.stop)

    def swapped(self, *swaps: Swap) -> "Packing":
        row = self.row.copy()
        for a, b in swaps:
            row[a], row[b] = row[b], row[a]
        return Packing(self.cluster, self.weights, row, self.previous)

    def reassigned(self, slot: int, expert: int) -> "Packing":
        row = self.row.copy()
        row[slot] = expert
        return Packing(self.cluster, self.weights, row, self.previous)

    def without_duplicates(self) -> "Packing":
        """A GPU's second replica of an expert is swapped for the most similar share. If no GPU can
        take it, the slot goes to the heaviest share that this GPU lacks."""
        packing = self
        for slot, gpu in enumerate(self.gpu_of.tolist()):
            row, shares = packing.row, packing.shares
            if row[slot] in row[self.cluster.slots_of_gpu(gpu).start : slot]:
                _, near = packing.pairs(gpu)
                if len(partners := near[packing.may_swap(slot, near)]):
                    similar = partners[abs(shares[partners] - shares[slot]).argmin()]
                    packing = packing.swapped((slot, similar))
                else:
                    absent = near[~packing.holds[gpu, row[near]]]
                    packing = packing.reassigned(slot, row[absent[shares[absent].argmax()]])
        return packing
