"""Local search: small edits that bring every GPU's load down to its node's cap.

A *path* is a list of packings. Each search goes on from the last one, and appends to it.
"""

from moeplace.reference.balance import edits
from moeplace.reference.balance.cluster import Array
from moeplace.reference.balance.packing import Packing

RELAY_EXCESS = 0.001
SHAKE_EXCESS = 0.003
SHAKES = 8


def adjust_replicas(path: list[Packing], caps: Array, ratio: float) -> None:
    for node, cap in enumerate(caps):
        for _ in path[-1].cluster.slots_of_node(node):
            packing = path[-1]
            found = packing.node_peaks[node] > cap and edits.find_replica(packing, node, cap, ratio)
            if not found:
                break
            path.append(packing.reassigned(*found))


def descend(path: list[Packing], caps: Array) -> None:
    """Relieves the GPU that is furthest above its cap, until none is or can be helped."""
    cluster, excess = path[-1].cluster, path[-1].node_peaks - caps
    for _ in range(2 * cluster.slots):
        packing, node = path[-1], int(excess.argmax())
        if excess[node] <= 0:
            return
        gpu = node * cluster.gpus_per_node
        gpu += int(packing.loads.reshape(cluster.nodes, -1)[node].argmax())
        cap = None if packing.previous is None else caps[node]
        swaps = edits.find_swap(packing, gpu, cap) or edits.find_double(packing, gpu)
        if not swaps and excess[node] > RELAY_EXCESS * packing.loads[gpu]:
            swaps = edits.find_relay(packing, gpu)
        if swaps:
            path.append(packing.swapped(*swaps))
        excess[node] = path[-1].node_peaks[node] - caps[node] if swaps else 0


def shake(best: Packing, caps: Array) -> Packing:
    """For a busiest GPU that is stuck well above its cap: gives one of its experts another replica,
    descends again, and keeps the result if its peak is lower."""
    cluster = best.cluster
    for attempt in range(SHAKES):
        gpu = int(best.loads.argmax())
        cap, own = caps[gpu // cluster.gpus_per_node], cluster.slots_of_gpu(gpu)
        if best.peak - cap <= SHAKE_EXCESS * best.peak or best.shares[own].max() > cap:
            break
        rank, position = divmod(attempt, len(own))
        expert, row, replicas = best.row[own[position]], best.row, best.replicas
        spare = sorted(
            (best.weights[row[slot]] // (replicas[row[slot]] - 1), slot)
            for slot in cluster.slots_near(gpu)
            if replicas[row[slot]] > 1 and not best.holds[best.gpu_of[slot], expert]
        )
        if rank < len(spare):
            descend(path := [best.reassigned(spare[rank][1], expert)], caps)
            best = path[-1] if path[-1].peak < best.peak else best
    return best
