"""An LRU cache of safetensors shards. It trusts its files."""

import json
import mmap
import os
import threading
from collections import OrderedDict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


class CacheStats(NamedTuple):
    hits: int
    misses: int
    evictions: int
    open_shards: int


class _Entry(NamedTuple):
    shard: Path
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    offset: int


class ShardCache:
    """Serves tensors by name, and counts as `moeplace.Checkpoint.cache` does."""

    def __init__(
        self, shards: Iterable[str | os.PathLike[str]], max_cached_shards: int = 4
    ) -> None:
        self._capacity = max_cached_shards
        self._entries = dict(pair for shard in shards for pair in _read_header(Path(shard)))
        self._open = OrderedDict[Path, mmap.mmap]()
        self._hits = self._misses = self._evictions = 0
        self._lock = threading.Lock()

    def tensors(self, names: Iterable[str]) -> dict[str, NDArray[Any]]:
        """Read-only views. Each distinct shard is used once, and those that are open first."""
        entries = {name: self._entries[name] for name in names}
        shards = dict.fromkeys(entry.shard for entry in entries.values())
        with self._lock:
            order = sorted(shards, key=lambda shard: shard not in self._open)
            maps = {shard: self._use(shard) for shard in order}
        return {
            name: np.ndarray(shape, dtype, maps[shard], offset)
            for name, (shard, dtype, shape, offset) in entries.items()
        }

    def stats(self) -> CacheStats:
        return CacheStats(self._hits, self._misses, self._evictions, len(self._open))

    def _use(self, shard: Path) -> mmap.mmap:
        if shard in self._open:
            self._hits += 1
            self._open.move_to_end(shard)
        else:
            with shard.open("rb") as file:
                self._open[shard] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            self._misses += 1
            if len(self._open) > self._capacity:
                self._open.popitem(last=False)
                self._evictions += 1
        return self._open[shard]


def _read_header(shard: Path) -> Iterable[tuple[str, _Entry]]:
    import ml_dtypes  # noqa: F401  # It teaches numpy the names of bfloat16 and float8.

    with shard.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    for name, entry in header.items():
        dtype, shape = np.dtype(DTYPES[entry["dtype"]]), tuple(entry["shape"])
        yield name, _Entry(shard, dtype, shape, 8 + length + entry["data_offsets"][0])
