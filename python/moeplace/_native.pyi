from collections.abc import Sequence
from enum import StrEnum
from os import PathLike
from typing import Any, Self, TypeAlias, final

import numpy as np
from numpy.typing import ArrayLike, NDArray
from typing_extensions import disjoint_base

__all__ = [
    "INSTRUCTION_SET",
    "AutomaticPlannerPolicy",
    "Counters",
    "ExpertPool",
    "MoEExecMode",
    "Placement",
    "PoolStats",
    "RuntimeType",
    "SimulationResult",
    "WorkerType",
    "__version__",
    "checked_ids",
    "place_experts",
    "place_step",
    "place_waves",
    "prefetch_experts",
    "replay",
    "write_atomically",
]

_Path: TypeAlias = str | PathLike[str]
_PerLayer: TypeAlias = int | Sequence[int] | NDArray[np.integer[Any]]

__version__: str
INSTRUCTION_SET: str

class _WireEnum(StrEnum):  # type: ignore[misc]  # It has no members of its own.
    @classmethod
    def from_str(cls, name: str, /) -> Self: ...
    @classmethod
    def from_json(cls, text: str | bytes, /) -> Self: ...
    def to_json(self) -> str: ...

class RuntimeType(_WireEnum):
    Sglang = "sglang"
    Vllm = "vllm"
    Trtllm = "trtllm"
    External = "external"
    @classmethod
    def default(cls) -> Self: ...

class WorkerType(_WireEnum):
    Regular = "regular"
    Prefill = "prefill"
    Decode = "decode"
    @classmethod
    def default(cls) -> Self: ...

class MoEExecMode(_WireEnum):
    Reuse = "reuse"
    Refresh = "refresh"

@final
class AutomaticPlannerPolicy:
    def __new__(
        cls,
        *,
        device_memory_fallback_bytes: int = ...,
        host_memory_fallback_bytes: int = ...,
        memory_headroom_percent: int = 30,
        expert_cache_share_percent: int = 40,
        device_layer_window: int = 1,
        max_cached_shards: int = 4,
        embedded_mtp_draft_tokens: int = 3,
        minimum_feedback_tokens: int = 1,
    ) -> Self: ...
    @property
    def device_memory_fallback_bytes(self) -> int: ...
    @property
    def host_memory_fallback_bytes(self) -> int: ...
    @property
    def memory_headroom_percent(self) -> int: ...
    @property
    def expert_cache_share_percent(self) -> int: ...
    @property
    def device_layer_window(self) -> int: ...
    @property
    def max_cached_shards(self) -> int: ...
    @property
    def embedded_mtp_draft_tokens(self) -> int: ...
    @property
    def minimum_feedback_tokens(self) -> int: ...
    def replace(self, **changes: int) -> Self: ...
    def __replace__(self, **changes: int) -> Self: ...
    def to_json(self) -> str: ...
    @staticmethod
    def from_json(text: str | bytes) -> AutomaticPlannerPolicy: ...

@final
class ExpertPool:
    def __new__(
        cls,
        num_layers: int,
        num_experts: int,
        *,
        slots: int | None = None,
        slots_per_layer: _PerLayer | None = None,
        policy: str = "predictive",
        on_miss: str = "load",
        max_loads: int | None = None,
        refresh_interval: int = 1,
        in_flight: int = 1,
        initial: ArrayLike | None = None,
        pinned: ArrayLike | None = None,
    ) -> Self: ...
    @property
    def num_layers(self) -> int: ...
    @property
    def num_experts(self) -> int: ...
    @property
    def slots(self) -> int | None: ...
    @property
    def slots_per_layer(self) -> list[int] | None: ...
    @property
    def policy(self) -> str: ...
    def residents(self) -> NDArray[np.int32]: ...
    def slot_map(self) -> NDArray[np.int32]: ...
    def cancel(self, placement: Placement) -> None: ...
    def clear(self) -> None: ...
    def resize(
        self, *, slots: int | None = None, slots_per_layer: _PerLayer | None = None
    ) -> NDArray[np.int32]: ...
    def save(self, path: _Path) -> None: ...
    @staticmethod
    def load(path: _Path) -> ExpertPool: ...
    def to_bytes(self) -> bytes: ...
    @staticmethod
    def from_bytes(data: bytes) -> ExpertPool: ...
    def restart_schedule(self) -> None: ...
    def stats(self) -> PoolStats: ...

@final
class Placement:
    @property
    def slots(self) -> NDArray[np.int32]: ...
    @property
    def loads(self) -> NDArray[np.int32]: ...
    @property
    def evicted(self) -> NDArray[np.int32]: ...
    @property
    def unplaced(self) -> NDArray[np.int32]: ...
    @property
    def hits(self) -> int: ...
    @property
    def mode(self) -> MoEExecMode: ...

@disjoint_base
class Counters:
    @property
    def calls(self) -> int: ...
    @property
    def refreshes(self) -> int: ...
    @property
    def hits(self) -> int: ...
    @property
    def loads(self) -> int: ...
    @property
    def unplaced(self) -> int: ...
    @property
    def evictions(self) -> int: ...
    @property
    def prefetch_loads(self) -> int: ...
    @property
    def prefetch_hits(self) -> int: ...
    def to_dict(self) -> dict[str, Any]: ...

@final
class PoolStats(Counters):
    @property
    def prefill(self) -> Counters: ...
    @property
    def layers(self) -> tuple[Counters, ...]: ...

@final
class SimulationResult:
    @property
    def tokens(self) -> int: ...
    @property
    def hits(self) -> int: ...
    @property
    def loads(self) -> int: ...
    @property
    def unplaced(self) -> int: ...
    @property
    def loads_per_token(self) -> float: ...
    @property
    def misses_per_token(self) -> float: ...
    @property
    def hit_rate(self) -> float: ...
    @property
    def stall_free_tokens(self) -> float: ...
    def to_dict(self) -> dict[str, float]: ...

def place_experts(
    pool: ExpertPool,
    layer: int,
    routing: ArrayLike,
    mode: MoEExecMode | str | None = None,
    *,
    prefill: ArrayLike = False,
    requests: ArrayLike | None = None,
) -> Placement: ...
def place_waves(
    pool: ExpertPool,
    layer: int,
    routing: ArrayLike,
    *,
    prefill: ArrayLike = False,
    requests: ArrayLike | None = None,
) -> list[Placement]: ...
def place_step(
    pool: ExpertPool,
    routing: ArrayLike,
    mode: MoEExecMode | str | None = None,
    *,
    prefill: ArrayLike = False,
    requests: ArrayLike | None = None,
) -> Placement: ...
def prefetch_experts(pool: ExpertPool, layer: int, likely: ArrayLike) -> Placement: ...
def checked_ids(experts: ArrayLike, num_experts: int) -> NDArray[np.int32]: ...
def replay(
    experts: NDArray[np.int32],
    num_experts: int,
    step: NDArray[np.int64],
    request: NDArray[np.int64],
    prefill: NDArray[np.bool_],
    keywords: dict[str, Any],
) -> SimulationResult: ...
def write_atomically(path: _Path, data: bytes) -> None: ...
