"""An expert cache whose slots are in MLX's own memory, as MLX computes with no other."""

import math
import os
from typing import Any, Literal

import mlx.core as mx
import numpy as np

from moeplace import Checkpoint, ExpertCache
from moeplace.mlx.sources import Source

# An axis of an MLX array has fewer than 2**31 elements, so the memory is rows of this size.
PAGE = 4096
_UNSIGNED = {1: mx.uint8, 2: mx.uint16, 4: mx.uint32, 8: mx.uint64}


class Slots:
    def __init__(
        self,
        checkpoint: Checkpoint,
        size: int,
        policy: Literal["predictive", "lru", "lfu"] = "lru",
        state: str | os.PathLike[str] | None = None,
    ) -> None:
        # A layer's view of the slots starts at its first part, so it may end past the last slot.
        self._memory = mx.zeros((-(-size // PAGE) + 1, PAGE), mx.uint8)
        mx.eval(self._memory)
        buffer = _shared(self._memory).reshape(-1)[:size]
        self.cache = ExpertCache(checkpoint, buffer=buffer, policy=policy, state=state)
        self._address = buffer.ctypes.data
        layers = range(len(checkpoint.profile.moe_layers))
        strides = (part.strides[0] for n in layers for part in self.cache.parts(n).values())
        self._alignment = math.gcd(PAGE, *strides)
        """Every slot starts at a multiple of it."""

    def weights(self, layer: int, sources: dict[str, Source]) -> dict[str, mx.array]:
        """By name, a view `[slots, ...]` that sees what the cache writes later."""
        parts, alignment = self.cache.parts(layer), self._alignment
        first = (min(part.ctypes.data for part in parts.values()) - self._address) // alignment
        weights = {}
        for name, source in sources.items():
            part, itemsize = parts[source.part], source.dtype.size
            rows = self._memory.reshape(-1, alignment)[first:]
            slots = rows[: len(part) * part.strides[0] // alignment].reshape(len(part), -1)
            start = (part.ctypes.data - self._address - first * alignment) // itemsize
            values = slots.view(source.dtype)[:, start : start + part[:1].nbytes // itemsize]
            weights[name] = source.select(values)
            if not np.may_share_memory(_shared(weights[name]), part):
                raise ValueError(f"this version of MLX copies {name}, which must stay in its slot")
        return weights


def _shared(array: Any) -> Any:
    """A numpy array over the same memory. numpy has no bfloat16."""
    return np.asarray(memoryview(array.view(_UNSIGNED[array.itemsize])))
