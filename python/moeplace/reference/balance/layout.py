"""The result."""

import numpy as np

from moeplace.reference.balance.cluster import Array, Cluster, sum_in_order


class ExpertLayout:
    """Has the attributes of `moeplace.ExpertLayout`."""

    def __init__(
        self, cluster: Cluster, fractions: list[Array], rows: list[Array], previous: Array | None
    ) -> None:
        self.physical_to_logical = np.array(rows, np.int32)
        by_gpu = self.physical_to_logical.reshape(len(rows), cluster.gpus, -1)
        moves = []
        if previous is not None:
            for layer, gpu in np.ndindex(*by_gpu.shape[:2]):
                new, old = by_gpu[layer, gpu], previous.reshape(by_gpu.shape)[layer, gpu]
                _keep_slots(new, old)
                slots = zip(new, cluster.slots_of_gpu(gpu), strict=True)
                moves += [(layer, expert, slot) for expert, slot in slots if expert not in old]
        self.moves = np.array(moves, np.int32).reshape(-1, 3)
        self.replicas = np.array([np.bincount(row) for row in rows], np.int32)

        self.logical_to_physical = np.full(
            (*self.replicas.shape, self.replicas.max()), -1, np.int32
        )
        self.balance = np.ones(len(rows))
        for layer, row in enumerate(self.physical_to_logical):
            for expert, count in enumerate(self.replicas[layer]):
                self.logical_to_physical[layer, expert, :count] = np.flatnonzero(row == expert)
            shares = (fractions[layer] / self.replicas[layer])[by_gpu[layer]]
            loads = [sum_in_order(on_gpu) for on_gpu in shares]
            if max(loads) > 0:
                self.balance[layer] = min(sum_in_order(loads) / cluster.gpus / max(loads), 1)


def _keep_slots(new: Array, old: Array) -> None:
    """Reorders one GPU's `new` experts to agree with its `old` ones wherever they can."""
    for slot, expert in enumerate(old):
        if new[slot] != expert:
            for source in np.flatnonzero((new == expert) & (new != old))[:1]:
                new[slot], new[source] = expert, new[slot]
