"""What a loaded model has done: its counts, and its routing."""

import os
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from moeplace import ExpertCache, Plan, PoolStats, Trace
from moeplace.hf.labels import Labels
from moeplace.hf.memory import Memory
from moeplace.hf.passes import Passes


@dataclass
class Parts:
    """What `load` adds to a model."""

    memory: Memory
    passes: Passes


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
    cache, (slots, counts, host_counts) = memory.cache.stats(), memory.tier.counts()
    return Stats(
        hits=counts.hits,
        loads=counts.loads,
        prefetch_loads=counts.prefetch_loads,
        prefetch_hits=counts.prefetch_hits,
        hit_rate=counts.hits / max(counts.hits + counts.loads, 1),
        bytes_read=memory.reader.bytes_read + cache.bytes_read,
        slots=slots,
        pool=counts,
        host_pool=host_counts,
        plan=memory.plan,
    )


def cache_of(model: Any) -> ExpertCache:
    """The expert cache in host memory of a model from `load`."""
    return _parts(model).memory.cache


def save_state(model: Any, path: str | os.PathLike[str]) -> None:
    """Writes which experts are cached and what the policy has learned, for `load(state=path)`."""
    cache_of(model).save(path)


class Recorder:
    """Within `with`, records the routing of a model from `load`, in all threads. A forward pass
    is a step. A batch's padding is routed too, so it is recorded.
    """

    def __init__(self, model: Any) -> None:
        self._passes, self._shape = _parts(model).passes, _parts(model).memory.plan.shape
        self._steps: list[tuple[NDArray[np.int32], Labels]] = []

    def __enter__(self) -> Self:
        self._passes.observers.append(self._steps.append)
        return self

    def __exit__(self, *_: object) -> None:
        self._passes.observers.remove(self._steps.append)

    @property
    def steps(self) -> int:
        """How many passes have ended."""
        return len(self._steps)

    def trace(self) -> Trace:
        """All passes that have ended. Their requests are numbered from 0."""
        if not self._steps:
            raise ValueError("nothing was recorded: the model has not run")
        routing, labels = zip(*self._steps, strict=True)
        requests, prefill = (np.concatenate(column) for column in zip(*labels, strict=True))
        return Trace(
            np.concatenate(routing),
            self._shape.num_experts,
            step=np.arange(len(routing)).repeat(list(map(len, routing))),
            request=np.unique(requests, return_inverse=True)[1],
            prefill=prefill,
        )
