"""What each slot holds."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moeplace.reference.results import Row


@dataclass(slots=True)
class Slot:
    number: int
    holder: int | None = None
    prefetched: bool = False
    busy_until: int = 0
    """The first call that may reuse the slot."""
    loaded_by: object = None


class Region:
    """Slots that some layers share: all layers, or one."""

    def __init__(self, capacity: int, pinned: int) -> None:
        self.slots: list[Slot] = []
        self.free: set[int] = set()
        self.pinned = pinned
        self.resize(capacity)

    def resize(self, capacity: int) -> None:
        """Adds empty slots, or drops the top ones, which must be empty."""
        self.slots[capacity:] = map(Slot, range(len(self.slots), capacity))
        self.free = {slot.number for slot in self.slots if slot.holder is None}

    @property
    def unpinned_slots(self) -> int:
        return len(self.slots) - self.pinned

    def free_slots(self) -> Iterator[Slot]:
        """Lowest first."""
        if self.free:
            yield from (slot for slot in self.slots[min(self.free) :] if slot.holder is None)


class Table:
    """The map from keys, which are `layer * experts + expert`, to slots, and back."""

    def __init__(self, pinned: NDArray[np.bool_], capacities: list[int], shared: bool) -> None:
        self.layers, self.experts = pinned.shape
        self.shared = shared
        self.pinned: set[int] = set(np.flatnonzero(pinned).tolist())
        pins = pinned.reshape(len(capacities), -1).sum(axis=1).tolist()
        self.regions = [Region(*sizes) for sizes in zip(capacities, pins, strict=True)]
        self.slot_of: dict[int, Slot] = {}
        # The last column stays -1, which is where padding looks.
        self.slot_map = np.full((self.layers, self.experts + 1), -1, np.int32)

    def region_of(self, layer: int) -> int:
        return 0 if self.shared else layer

    def look_up(self, layer: int, ids: NDArray[Any]) -> NDArray[np.int32]:
        slots: NDArray[np.int32] = self.slot_map[layer].take(ids.astype(np.intp, copy=False))
        return slots

    def fill(self, region: int, slot: Slot, key: int, ticket: object) -> Row:
        """Puts `key` in an empty slot."""
        self.regions[region].free.remove(slot.number)
        slot.holder, slot.loaded_by, slot.prefetched = key, ticket, False
        self.slot_of[key] = slot
        layer, expert = divmod(key, self.experts)
        self.slot_map[layer, expert] = slot.number
        return layer, expert, slot.number

    def vacate(self, region: int, key: int) -> Row:
        slot = self.slot_of.pop(key)
        slot.holder = None
        self.regions[region].free.add(slot.number)
        layer, expert = divmod(key, self.experts)
        self.slot_map[layer, expert] = -1
        return layer, expert, slot.number
