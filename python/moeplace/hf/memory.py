"""Holds a model's weights as a plan says."""

import functools

from torch import nn

from moeplace import ExpertPool, Plan
from moeplace.hf.copiers import DiskCopier, UploadCopier
from moeplace.hf.devices import Device
from moeplace.hf.reader import Reader
from moeplace.hf.slots import Slots
from moeplace.hf.tiers import Tier
from moeplace.hf.weights import OUTSIDE, OtherWeights, Values
from moeplace.hf.window import LayerWindow


class Memory:
    """The experts' tiers, and the other weights."""

    def __init__(
        self,
        plan: Plan,
        device: Device,
        reader: Reader,
        others: OtherWeights,
        layers: dict[str, nn.Module],
        policy: str,
    ) -> None:
        self.plan, self.reader = plan, reader
        self._device, self._others, self._layers = device, others, list(layers)
        self._layers_in_host: dict[str, Values] = {}
        if plan.streams_layers:
            from_disk = functools.partial(others.read, reader)
            fetch = from_disk if plan.layers_on_disk else self._layers_in_host.__getitem__
            LayerWindow(others, layers, plan.layer_window, fetch, device)
        self._read_others()

        fast_bytes, host_bytes = self._expert_room()
        fast, count = self._pool(fast_bytes, policy)
        slot_bytes, has_one_tier = (
            reader.profile.slot_bytes,
            device.place.type == "cpu" and not host_bytes,
        )
        # How BLAS rounds in float32 depends on where the weights start.
        leads = reader.leads if has_one_tier and others.dtype.itemsize == 2 else None
        self.slots = Slots(device.slots, count, slot_bytes, leads)
        self.host: Tier | None = None
        """Between a GPU and the disk."""
        if has_one_tier:
            self.tier = Tier(fast, DiskCopier(reader, self.slots))
            return
        # The host sees only the device's misses, in which there is little to predict.
        slow, count = self._pool(host_bytes, "lru")
        host_slots = Slots(device.host_slots, count, slot_bytes, reader.leads)
        self.host = Tier(slow, DiskCopier(reader, host_slots))
        self.tier = Tier(fast, UploadCopier(self.host, host_slots, device, self.slots))

    def recover(self) -> None:
        """Before each pass: starts afresh if a read has failed."""
        self.reader.recover(self._read_again)

    def _read_again(self) -> None:
        for tier in filter(None, (self.tier, self.host)):
            tier.reset()
        self._read_others()

    def _read_others(self) -> None:
        plan, others, place = self.plan, self._others, self._device.place
        for group in [OUTSIDE, *([] if plan.layers_on_disk else self._layers)]:
            values = others.read(self.reader, group)
            if plan.streams_layers and group != OUTSIDE:
                self._layers_in_host[group] = values
            else:
                others.attach({name: value.to(place) for name, value in values.items()})

    def _expert_room(self) -> tuple[int, int]:
        """Bytes where the model computes, and in a host's tier below that."""
        cache, profile = self.plan.expert_cache, self.reader.profile
        if cache is None:
            fast, host = len(profile.moe_layers) * profile.num_experts * profile.slot_bytes, 0
        elif self.plan.compute_tier == "host":
            fast, host = cache.host_bytes, 0
        else:
            fast, host = cache.device_bytes, cache.host_bytes
        return fast - self._overdraft(), host

    def _overdraft(self) -> int:
        """How far the other weights go beyond the plan's budget, as a wider dtype makes them."""
        plan, sizes = self.plan, list(map(self._others.size, self._layers))
        width = plan.layer_window or len(sizes)
        layers = max(sum(sizes[first : first + width]) for first in range(len(sizes)))
        tier = plan.compute_tier
        spare: int = getattr(plan, f"{tier}_budget_bytes") - getattr(plan, f"{tier}_bytes")
        room = spare + plan.bytes_of("weights") + plan.bytes_of("mtp")
        return max(self._others.size(OUTSIDE) + layers - room, 0)

    def _pool(self, room: int, policy: str) -> tuple[ExpertPool, int]:
        """Sized by bytes, as a plan from an estimate may have guessed a slot's size wrong. A plan
        without slots has room for one expert in passing.
        """
        profile = self.reader.profile
        layers, experts = len(profile.moe_layers), profile.num_experts
        count = max(min(room // profile.slot_bytes, layers * experts), 1)
        return ExpertPool(layers, experts, slots=count, policy=policy), count
