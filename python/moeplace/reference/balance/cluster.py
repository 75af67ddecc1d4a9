"""The GPUs and nodes that one layer is spread over."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]


def sum_in_order(values: ArrayLike) -> float:
    """From left to right, as the core adds. Other orders round differently."""
    return float(np.cumsum(values, dtype=np.float64)[-1])


@dataclass(frozen=True)
class Cluster:
    """Without the rule that keeps a group on one node, there is one node and one group."""

    experts: int
    slots: int
    gpus: int
    nodes: int
    groups: int

    @property
    def slots_per_gpu(self) -> int:
        return self.slots // self.gpus

    @property
    def gpus_per_node(self) -> int:
        return self.gpus // self.nodes

    @property
    def group_size(self) -> int:
        return self.experts // self.groups

    @property
    def is_roomy(self) -> bool:
        """Whether one GPU has room for all the experts of its node."""
        return self.slots_per_gpu >= self.experts // self.nodes

    def slots_of_gpu(self, gpu: int) -> range:
        return range(gpu * self.slots_per_gpu, (gpu + 1) * self.slots_per_gpu)

    def slots_of_node(self, node: int) -> range:
        return range(node * self.slots // self.nodes, (node + 1) * self.slots // self.nodes)

    def slots_near(self, gpu: int) -> range:
        """The slots of the node that `gpu` is on."""
        return self.slots_of_node(gpu // self.gpus_per_node)

    def experts_of_node(self, homes: list[int], node: int) -> list[int]:
        """`homes` has the node of each group."""
        return [e for e in range(self.experts) if homes[e // self.group_size] == node]
