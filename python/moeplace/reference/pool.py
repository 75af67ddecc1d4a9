"""The pool's state, and what can be done to it between calls."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from moeplace.reference import policies
from moeplace.reference.arguments import MAX_SIZE, bools, choice, within
from moeplace.reference.predictive import Predictive
from moeplace.reference.results import Counters, Placement, PoolStats, rows, totals
from moeplace.reference.table import Slot, Table

POLICIES: dict[str, Callable[[Table], policies.Policy]] = {
    "predictive": Predictive,
    "lru": policies.Lru,
    "lfu": policies.Lfu,
    "tide": policies.Tide,
    "static": policies.Policy,
}


class ExpertPool:
    """See `moeplace.ExpertPool`."""

    def __init__(
        self,
        num_layers: int,
        num_experts: int,
        *,
        slots: int | None = None,
        slots_per_layer: int | Sequence[int] | None = None,
        policy: str = "predictive",
        on_miss: str = "load",
        max_loads: int | None = None,
        refresh_interval: int = 1,
        in_flight: int = 1,
        initial: ArrayLike | None = None,
        pinned: ArrayLike | None = None,
    ) -> None:
        self.num_layers = within("num_layers", num_layers, 1, MAX_SIZE)
        self.num_experts = within("num_experts", num_experts, 1, MAX_SIZE // self.num_layers)
        self.policy = choice("policy", policy, tuple(POLICIES))
        self.bypass = choice("on_miss", on_miss, ("load", "bypass")) == "bypass"
        budget = MAX_SIZE if max_loads is None else within("max_loads", max_loads, 0)
        self.budget = 0 if self.policy == "static" else budget
        self.refresh_interval = within("refresh_interval", refresh_interval, 1)
        self.in_flight = within("in_flight", in_flight, 1, 1024)
        capacities = self._capacities(slots, slots_per_layer)
        if self.policy == "tide" and slots is not None:
            raise ValueError("policy 'tide' needs slots_per_layer, not slots")

        pins = self._mask("pinned", pinned)
        self.table = Table(pins, capacities, shared=slots is not None)
        self.chooser = POLICIES[self.policy](self.table)
        self._place_first(self._mask("initial", initial) | pins)
        self.now = 0
        self.decode_calls = [0] * self.num_layers
        self.counters = [(Counters(), Counters()) for _ in range(self.num_layers)]
        """By layer: for decode calls, and for prefills."""
        self.lock = threading.Lock()

    def _capacities(self, slots: Any, per_layer: Any) -> list[int]:
        if (slots is None) == (per_layer is None):
            raise ValueError("give either slots or slots_per_layer")
        if slots is not None:
            return [within("slots", slots, 0, MAX_SIZE)]
        given = per_layer if np.ndim(per_layer) else [per_layer] * self.num_layers
        capacities = [within("slots_per_layer", count, 0, MAX_SIZE) for count in given]
        if len(capacities) != self.num_layers:
            raise ValueError(f"slots_per_layer needs {self.num_layers} counts, got {len(given)}")
        within("the sum of slots_per_layer", sum(capacities), 0, MAX_SIZE)
        return capacities

    def _mask(self, name: str, mask: ArrayLike | None) -> NDArray[np.bool_]:
        shape = (self.num_layers, self.num_experts)
        return np.zeros(shape, bool) if mask is None else bools(name, mask, shape)

    def _place_first(self, mask: NDArray[np.bool_]) -> None:
        table = self.table
        for index, part in enumerate(mask.reshape(len(table.regions), -1)):
            keys = (np.flatnonzero(part) + index * len(part)).tolist()
            slots = table.regions[index].slots
            if len(keys) > len(slots):
                raise ValueError(
                    f"initial and pinned hold {len(keys)} experts for {len(slots)} slots"
                )
            for slot, key in zip(slots, keys, strict=False):
                table.fill(index, slot, key, None)
            self.chooser.moved(index, [], [key for key in keys if key not in table.pinned])

    def residents(self) -> NDArray[np.int32]:
        slot_map = self.slot_map()
        layers, experts = np.nonzero(slot_map >= 0)
        return np.stack([layers, experts, slot_map[layers, experts]], axis=1).astype(np.int32)

    def slot_map(self) -> NDArray[np.int32]:
        with self.lock:
            return self.table.slot_map[:, :-1].copy()

    def cancel(self, placement: Placement) -> None:
        if placement.owner is not self:
            raise ValueError("this placement comes from another pool")
        tickets = {placement.ticket, *placement.later_tickets}
        self._vacate_where(lambda slot: slot.loaded_by in tickets)

    def clear(self) -> None:
        self._vacate_where(lambda _: True)

    def resize(
        self, *, slots: int | None = None, slots_per_layer: int | Sequence[int] | None = None
    ) -> NDArray[np.int32]:
        capacities, table = self._capacities(slots, slots_per_layer), self.table
        if (slots is not None) != table.shared:
            raise ValueError("resize needs the keyword that the pool was made with")
        with self.lock:
            for region, capacity in zip(table.regions, capacities, strict=True):
                dropped = {slot.holder for slot in region.slots[capacity:]}
                if capacity < region.pinned or dropped & table.pinned:
                    raise ValueError("cannot drop the slot of a pinned expert")
            evicted = []
            for index, capacity in enumerate(capacities):
                region = table.regions[index]
                keys = [slot.holder for slot in region.slots[capacity:] if slot.holder is not None]
                evicted += [table.vacate(index, key) for key in keys]
                self.chooser.moved(index, keys, [])
                region.resize(capacity)
            for layer, _, _ in evicted:
                self.counters[layer][False].evictions += 1
        return rows(evicted)

    def restart_schedule(self) -> None:
        with self.lock:
            self.decode_calls = [0] * self.num_layers

    def stats(self) -> PoolStats:
        with self.lock:
            layers = [Counters(**totals(list(phases))) for phases in self.counters]
            prefill = Counters(**totals([phases[True] for phases in self.counters]))
        return PoolStats(**totals(layers), prefill=prefill, layers=layers)

    def _vacate_where(self, chosen: Callable[[Slot], bool]) -> None:
        with self.lock:
            for index, region in enumerate(self.table.regions):
                keys = [s.holder for s in region.slots if s.holder is not None and chosen(s)]
                for key in keys:
                    self.table.vacate(index, key)
                self.chooser.moved(index, keys, [])
