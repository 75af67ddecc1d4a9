"""Lays out memory as a plan says."""

import functools
from dataclasses import dataclass

from torch import Tensor

from moeplace import Checkpoint, ExpertPool, Plan
from moeplace.hf.copiers import DiskCopier, UploadCopier
from moeplace.hf.devices import Device
from moeplace.hf.skeleton import Skeleton
from moeplace.hf.tiers import Tier
from moeplace.hf.weights import OUTSIDE, OtherWeights
from moeplace.hf.window import LayerWindow


@dataclass
class ExpertMemory:
    tier: Tier
    """Where the model computes."""
    slots: Tensor
    reader: DiskCopier
    host_pool: ExpertPool | None = None
    """Between `tier` and `reader`."""


def hold_experts(checkpoint: Checkpoint, plan: Plan, device: Device, policy: str) -> ExpertMemory:
    profile = checkpoint.profile
    layers, experts, slot_bytes = len(profile.moe_layers), profile.num_experts, profile.slot_bytes

    def pool(room: int, policy: str) -> tuple[ExpertPool, int]:
        # From bytes, as a plan from an estimate may have guessed a slot's size wrong. Without
        # slots, the plan has room for one expert in passing.
        count = max(min(room // slot_bytes, layers * experts), 1)
        return ExpertPool(layers, experts, slots=count, policy=policy), count

    cache, is_on_device = plan.expert_cache, plan.compute_tier == "device"
    if cache is None:
        fast_room, host_room = layers * experts * slot_bytes, 0
    elif is_on_device:
        fast_room, host_room = cache.device_bytes, cache.host_bytes
    else:
        fast_room, host_room = cache.host_bytes, 0

    fast, count = pool(fast_room, policy)
    slots = device.slots(count, slot_bytes)
    if device.place.type == "cpu" and not host_room:
        reader = DiskCopier(checkpoint, slots, _is_direct(plan))
        return ExpertMemory(Tier(fast, reader), slots, reader)
    # The host sees only the device's misses, in which there is little to predict.
    host, count = pool(host_room, "lru")
    host_slots = device.host_slots(count, slot_bytes)
    reader = DiskCopier(checkpoint, host_slots, _is_direct(plan))
    uploader = UploadCopier(Tier(host, reader), host_slots, device, slots)
    return ExpertMemory(Tier(fast, uploader), slots, reader, host)


def hold_other_weights(
    weights: OtherWeights, skeleton: Skeleton, checkpoint: Checkpoint, plan: Plan, device: Device
) -> None:
    read = functools.partial(weights.read, checkpoint, direct=_is_direct(plan))
    for group in [OUTSIDE, *([] if plan.streams_layers else skeleton.layers)]:
        weights.attach({name: value.to(device.place) for name, value in read(group).items()})
    if plan.streams_layers:
        in_host = {} if plan.layers_on_disk else {name: read(name) for name in skeleton.layers}
        fetch = in_host.__getitem__ if in_host else read
        LayerWindow(weights, skeleton.layers, plan.layer_window, fetch, device)


def _is_direct(plan: Plan) -> bool:
    """What the plan leaves on disk must not fill the page cache instead."""
    return plan.residency == "dense_disk_stream"
