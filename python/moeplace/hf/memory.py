"""Holds a model's weights as a plan says."""

import os
from collections.abc import Callable
from typing import Literal

from torch import nn

from moeplace import Checkpoint, ExpertCache, ModelProfile, Plan, _native
from moeplace.hf.devices import Device
from moeplace.hf.reader import Reader
from moeplace.hf.tiers import DeviceTier, HostTier, Tier
from moeplace.hf.weights import OUTSIDE, OtherWeights, Values
from moeplace.hf.window import LayerWindow


class Memory:
    """The experts' slots, and the other weights. `held` is the profile of what the model holds."""

    def __init__(
        self,
        plan: Plan,
        held: ModelProfile,
        device: Device,
        checkpoint: Checkpoint,
        others: OtherWeights,
        layers: dict[str, nn.Module],
        policy: Literal["predictive", "lru", "lfu"],
        state: str | os.PathLike[str] | None,
    ) -> None:
        slots, host_slots = _native.planned_slots(plan.to_json(), held, device.place.type != "cpu")
        # What the plan leaves on disk must not fill the page cache instead.
        direct = plan.residency == "dense_disk_stream"
        self.plan, self.reader = plan, Reader(checkpoint, direct)
        self._device, self._others, self._layers = device, others, list(layers)
        self._layers_in_host: dict[str, Values] = {}
        self._window = None
        if plan.streams_layers:
            start = _layer_source(plan, others, self.reader, self._layers_in_host, device)
            self._window = LayerWindow(others, layers, plan.layer_window, start, device.place)
        self._read_others()

        buffer = device.host_buffer(host_slots, held.slot_bytes)
        self.cache = ExpertCache(
            checkpoint,
            slots=(host_slots or slots) if buffer is None else None,
            buffer=buffer,
            # A host tier sees only the device's misses, in which there is little to predict.
            policy="lru" if host_slots else policy,
            direct=direct,
            state=state,
            framework="torch",
        )
        self.tier: Tier = HostTier(self.cache)
        if host_slots:
            self.tier = DeviceTier(self.cache, device, slots, policy, plan.resident_layers)

    def recover(self) -> None:
        """After a failed read. Mending the files may have changed them, so all that came from them
        is read again: two versions are never mixed.
        """
        self.tier.reset()
        if self._window:
            self._window.forget()
        self.cache.reopen()
        self.reader.checkpoint = self.cache.checkpoint
        self._read_others()

    def _read_others(self) -> None:
        plan, others, place = self.plan, self._others, self._device.place
        for group in [OUTSIDE, *([] if plan.layers_on_disk else self._layers)]:
            values = others.read(self.reader.tensor, group)
            if plan.streams_layers and group != OUTSIDE:
                self._layers_in_host[group] = values
            else:
                others.attach({name: value.to(place) for name, value in values.items()})


def _layer_source(
    plan: Plan, others: OtherWeights, reader: Reader, in_host: dict[str, Values], device: Device
) -> Callable[[str], Callable[[], Values]]:
    """What starts to bring a streamed layer to where the model computes."""

    def from_disk(name: str) -> Callable[[], Values]:
        read = others.start_reading(reader, name)
        return lambda: device.send(read())()

    return from_disk if plan.layers_on_disk else lambda name: device.send(in_host[name])
