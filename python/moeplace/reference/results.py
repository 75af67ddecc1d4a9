"""What calls and `stats` return."""

from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moeplace import MoEExecMode

Row = tuple[int, int, int]


def rows(items: list[Row]) -> NDArray[np.int32]:
    return np.array(items, np.int32).reshape(-1, 3)


@dataclass(slots=True, eq=False)
class Placement:
    """The answer to one call. It is also the ticket that `cancel` looks for."""

    owner: object = field(repr=False)
    mode: MoEExecMode
    hits: int = 0
    slots: NDArray[np.int32] = field(init=False)
    ticket: object = field(default_factory=object, repr=False)
    later_tickets: list[object] = field(default_factory=list, repr=False)
    """Those of the waves that follow it."""
    load_rows: list[Row] = field(default_factory=list)
    evicted_rows: list[Row] = field(default_factory=list)
    unplaced_ids: list[int] = field(default_factory=list)

    @property
    def loads(self) -> NDArray[np.int32]:
        return rows(self.load_rows)

    @property
    def evicted(self) -> NDArray[np.int32]:
        return rows(self.evicted_rows)

    @property
    def unplaced(self) -> NDArray[np.int32]:
        return np.array(self.unplaced_ids, np.int32)


@dataclass(slots=True)
class Counters:
    calls: int = 0
    refreshes: int = 0
    hits: int = 0
    loads: int = 0
    unplaced: int = 0
    evictions: int = 0
    prefetch_loads: int = 0
    prefetch_hits: int = 0

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(slots=True)
class PoolStats(Counters):
    prefill: Counters = field(default_factory=Counters)
    layers: list[Counters] = field(default_factory=list)


def totals(parts: list[Counters]) -> dict[str, Any]:
    return {name: sum(getattr(part, name) for part in parts) for name in Counters().to_dict()}
