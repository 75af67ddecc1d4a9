"""What a loaded model has done: its counts, and its routing."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from moeplace import Plan, PoolStats, Trace
from moeplace.hf.experts import SlottedExperts
from moeplace.hf.memory import Memory


@dataclass
class Parts:
    """What `load` adds to a model."""

    memory: Memory
    experts: SlottedExperts


def _parts(model: Any) -> Parts:
    if not isinstance(parts := getattr(model, "moeplace_parts", None), Parts):
        raise TypeError(f"model must come from moeplace.hf.load, got {type(model).__name__}")
    return parts


@dataclass(frozen=True)
class Stats:
    """Counts since the model was loaded, for prompts and decoding together."""

    hits: int
    loads: int
    prefetch_loads: int
    prefetch_hits: int
    hit_rate: float
    bytes_read: int
    """From the checkpoint, the other weights included."""
    slots: int
    pool: PoolStats
    """Where the model computes; also by layer, and for prompts alone."""
    host_pool: PoolStats | None
    """Between a GPU and the disk."""
    plan: Plan

    def to_dict(self) -> dict[str, float]:
        """The numbers."""
        return {name: value for name, value in vars(self).items() if isinstance(value, int | float)}


def stats(model: Any) -> Stats:
    """A snapshot of what a model from `load` has done."""
    memory = _parts(model).memory
    counts = memory.tier.pool.stats()
    return Stats(
        hits=counts.hits,
        loads=counts.loads,
        prefetch_loads=counts.prefetch_loads,
        prefetch_hits=counts.prefetch_hits,
        hit_rate=counts.hits / max(counts.hits + counts.loads, 1),
        bytes_read=memory.reader.bytes_read,
        slots=memory.slots.count,
        pool=counts,
        host_pool=memory.host.pool.stats() if memory.host else None,
        plan=memory.plan,
    )


class Recorder:
    """Within `with`, records the routing of a model from `load`. A pass is a step, and each row of
    a prompt starts a request. A batch's padding is routed too, so it is recorded.
    """

    def __init__(self, model: Any) -> None:
        self._experts = _parts(model).experts
        self._layers: list[NDArray[np.int32]] = []
        """The routing of the pass that is under way."""
        self._steps: list[tuple[NDArray[np.int32], NDArray[np.int64], bool]] = []
        self._first_request = self._requests = 0

    def __enter__(self) -> Self:
        self._experts.observers.append(self._observe)
        return self

    def __exit__(self, *_: object) -> None:
        self._experts.observers.remove(self._observe)

    @property
    def steps(self) -> int:
        """How many passes have ended."""
        return len(self._steps)

    def trace(self) -> Trace:
        """All passes that have ended."""
        if not self._steps:
            raise ValueError("nothing was recorded: the model has not run")
        routing, requests, prefill = zip(*self._steps, strict=True)
        lengths = list(map(len, routing))
        return Trace(
            np.concatenate(routing),
            self._experts.tier.pool.num_experts,
            step=np.arange(len(lengths)).repeat(lengths),
            request=np.concatenate(requests),
            prefill=np.repeat(prefill, lengths),
        )

    def _observe(
        self, layer: int, routing: NDArray[np.int64], rows: NDArray[np.int64], prefill: bool
    ) -> None:
        self._layers[layer:] = [routing.astype(np.int32)]
        if len(self._layers) == len(self._experts.views):
            if prefill:
                self._first_request = self._requests
            requests = self._first_request + rows
            self._requests = max(self._requests, int(requests[-1]) + 1)
            self._steps.append((np.stack(self._layers, axis=1), requests, prefill))
