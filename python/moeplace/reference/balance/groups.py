"""Choosing the node of each group of experts. A list of them, by group, is called `homes`."""

import numpy as np

from moeplace.reference.balance.cluster import Array, Cluster


def node_loads(group_weights: Array, homes: list[int]) -> Array:
    return np.bincount(homes, group_weights)


def presence(cluster: Cluster, row: Array) -> Array:
    """`[groups, nodes]`: how many slots of each node hold an expert of each group."""
    nodes = row.reshape(cluster.nodes, -1) // cluster.group_size
    return np.transpose([np.bincount(groups, minlength=cluster.groups) for groups in nodes])


def displaced(presence: Array, homes: list[int]) -> int:
    """How many slots must change, at least, for the groups to be at `homes`."""
    return int(presence.sum() - presence[range(len(homes)), homes].sum())


def assign(overlap: Array) -> list[int]:
    """A node for each row, the same number on each. The greatest overlaps are matched first."""
    items, nodes = overlap.shape
    chosen = [-1] * items
    for at in np.argsort(-overlap, axis=None, kind="stable"):
        item, node = divmod(int(at), nodes)
        if chosen[item] == -1 and chosen.count(node) < items // nodes:
            chosen[item] = node
    return chosen


def are_whole(cluster: Cluster, row: Array) -> bool:
    """Whether each group is on one node, and each node has the same number of them."""
    counts = presence(cluster, row)
    return displaced(counts, assign(counts)) == 0


def renumbered(presence: Array, homes: list[int]) -> list[int]:
    """`homes` with the nodes renumbered, so that few groups have to move."""
    overlap = np.zeros((presence.shape[1],) * 2, np.int64)
    np.add.at(overlap, homes, presence)
    numbers = assign(overlap)
    return [numbers[node] for node in homes]


def exchanges(weights: Array, homes: list[int]) -> list[list[int]]:
    """`homes`, and then after each exchange of two groups that most relieves the busiest node."""
    found = [homes]
    while len(found) < len(homes):
        homes = found[-1].copy()
        loads = node_loads(weights, homes)
        shift = weights[:, None] - weights
        relief = np.minimum(shift, loads.max() - loads[homes] - shift)
        relief[np.array(homes) != loads.argmax()] = 0
        if relief.max() <= 0:
            break
        a, b = divmod(int(relief.argmax()), len(homes))
        homes[a], homes[b] = homes[b], homes[a]
        found.append(homes)
    return found
