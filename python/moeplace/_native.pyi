from collections.abc import Callable, Sequence
from enum import StrEnum
from os import PathLike
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, Self, SupportsIndex, TypeAlias, final, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray
from typing_extensions import disjoint_base

__all__ = [
    "INSTRUCTION_SET",
    "AutomaticPlannerPolicy",
    "CacheStats",
    "Checkpoint",
    "CheckpointError",
    "Counters",
    "ExpertCache",
    "ExpertCacheStats",
    "ExpertLayout",
    "ExpertPart",
    "ExpertPool",
    "MoEExecMode",
    "ModelProfile",
    "PendingRead",
    "Placement",
    "PlanError",
    "PoolStats",
    "Ready",
    "Rounds",
    "RuntimeType",
    "ShardCache",
    "SimulationResult",
    "WorkerType",
    "__version__",
    "balance_experts",
    "cache_bytes",
    "checked_ids",
    "checked_plan",
    "checked_run_record",
    "choose_files",
    "format_size",
    "format_size_argument",
    "header_is_incomplete",
    "interleave",
    "known_columns",
    "make_plan",
    "place_experts",
    "place_step",
    "place_waves",
    "planned_slots",
    "prefetch_experts",
    "profile_from_headers",
    "read_table",
    "replay",
    "set_hub",
    "write_atomically",
]

_Path: TypeAlias = str | PathLike[str]
_PerLayer: TypeAlias = int | Sequence[int] | NDArray[np.integer[Any]]

__version__: str
SGLANG_BOOTSTRAP_PORT: int
SMALL_FILES: list[str]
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
    @property
    def cold_loads(self) -> int:
        """Loads into slots that were still empty: the cost of starting cold."""
    @property
    def steps(self) -> int:
        """Decode steps."""
    @property
    def median_step_misses(self) -> int:
        """Half of the decode steps had at most this many misses."""
    @property
    def p99_step_misses(self) -> int:
        """99% of the decode steps had at most this many misses."""
    @property
    def prompts(self) -> int:
        """Prompts that ran in steps with no decode token."""
    @property
    def prompt_tokens(self) -> int:
        """The tokens of the steps with no decode token."""
    @property
    def prompt_misses(self) -> int:
        """The misses of the steps with no decode token."""
    @property
    def _lower_misses(self) -> int: ...
    def to_dict(self) -> dict[str, float]: ...

class CheckpointError(ValueError): ...
class DenseModelError(CheckpointError): ...

@final
class Checkpoint:
    def __new__(
        cls,
        path: _Path,
        *,
        max_cached_shards: int = 4,
        top_k: int | None = None,
        part_order: Sequence[str] = (),
    ) -> Self: ...
    @property
    def profile(self) -> ModelProfile: ...
    @property
    def cache(self) -> ShardCache: ...
    @property
    def shards(self) -> list[Path]: ...
    def tensor_names(self) -> list[str]: ...
    def tensor(self, name: str) -> NDArray[Any]: ...
    @overload
    def read_tensor(
        self, name: str, out: ArrayLike, *, direct: bool = False, wait: Literal[False]
    ) -> PendingRead: ...
    @overload
    def read_tensor(
        self, name: str, out: ArrayLike, *, direct: bool = False, wait: bool = True
    ) -> PendingRead | None: ...
    def expert(self, layer: int, expert: int) -> dict[str, NDArray[Any]]: ...
    def fetch(self, layer: int, routing: ArrayLike) -> dict[int, dict[str, NDArray[Any]]]: ...
    def direct_leads(self) -> NDArray[np.int32]: ...
    def expert_layout(self, layer: int) -> list[ExpertPart]: ...
    @overload
    def read_into(
        self, loads: ArrayLike, out: ArrayLike, *, wait: Literal[False], direct: bool = False
    ) -> PendingRead: ...
    @overload
    def read_into(
        self, loads: ArrayLike, out: ArrayLike, *, wait: bool = True, direct: bool = False
    ) -> PendingRead | None: ...

@final
class PendingRead:
    def wait(self) -> None: ...
    def done(self) -> bool: ...

@final
class ModelProfile:
    @property
    def moe_layers(self) -> list[int]: ...
    @property
    def num_experts(self) -> int: ...
    @property
    def top_k(self) -> int: ...
    @property
    def num_layers(self) -> int: ...
    @property
    def mtp_layers(self) -> int: ...
    @property
    def total_bytes(self) -> int: ...
    @property
    def expert_bytes(self) -> list[int]: ...
    @property
    def slot_bytes(self) -> int: ...
    @property
    def layer_bytes(self) -> list[int]: ...
    @property
    def mtp_bytes(self) -> int: ...
    @property
    def max_context_tokens(self) -> int | None: ...
    @property
    def estimated(self) -> bool: ...
    @property
    def storage(self) -> Literal["numbered", "stacked", "gguf"]: ...
    @property
    def quantization(self) -> str | None: ...
    @property
    def is_for_mlx(self) -> bool:
        """Whether it was quantised or converted for MLX, so that no other engine can load it."""
    @property
    def identity_experts(self) -> int: ...
    @property
    def warnings(self) -> list[str]: ...
    @property
    def name(self) -> str | None: ...
    @staticmethod
    def load(source: _Path) -> ModelProfile: ...
    def to_dict(self) -> dict[str, Any]: ...
    @staticmethod
    def from_dict(fields: dict[str, Any]) -> ModelProfile: ...
    def replace(self, **changes: Any) -> ModelProfile: ...
    def _as_held(self, outside_bytes: int, layer_bytes: list[int]) -> ModelProfile: ...

class PlanError(ValueError):
    device_missing_bytes: int
    host_missing_bytes: int

@final
class ExpertPart:
    @property
    def name(self) -> str: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def offset(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def encoding(self) -> str: ...

@final
class ShardCache:
    def stats(self) -> CacheStats: ...

@final
class CacheStats:
    @property
    def hits(self) -> int: ...
    @property
    def misses(self) -> int: ...
    @property
    def evictions(self) -> int: ...
    @property
    def open_shards(self) -> int: ...

_Recorded: TypeAlias = tuple[NDArray[np.int32], list[int], list[int], list[bool]]

@disjoint_base
class ExpertCache:
    def __new__(
        cls,
        checkpoint: Checkpoint,
        *,
        memory: int | None,
        slots: int | None,
        buffer: object,
        policy: str,
        direct: bool,
        state: _Path | None,
        convert: Callable[[NDArray[Any]], Any] | None,
    ) -> Self: ...
    @property
    def checkpoint(self) -> Checkpoint: ...
    def serve(
        self,
        layer: int,
        routing: ArrayLike,
        *,
        prefill: ArrayLike = False,
        requests: ArrayLike | None = None,
        hidden: ArrayLike | None = None,
        look_ahead: bool = True,
    ) -> Rounds: ...
    def parts(self, layer: int) -> dict[str, Any]: ...
    def prefetch(self, layer: int, likely: ArrayLike) -> None: ...
    def likely(self, layer: int, hidden: ArrayLike) -> NDArray[np.int32]: ...
    def slot_map(self, layer: int) -> NDArray[np.int32]: ...
    def stats(self) -> ExpertCacheStats: ...
    def metrics(self) -> str: ...
    def save(self, path: _Path) -> None: ...
    def reopen(self) -> None: ...
    def close(self) -> None: ...
    def _record(self, on: bool) -> _Recorded | None: ...
    def _recorded(self) -> _Recorded | None: ...

@final
class Rounds:
    def __iter__(self) -> Rounds: ...
    def __next__(self) -> Ready: ...

@final
class Ready:
    @property
    def experts(self) -> NDArray[np.int32]: ...
    @property
    def expert_slots(self) -> NDArray[np.int32]: ...
    @property
    def slots(self) -> NDArray[np.int32]: ...
    def weights(self, expert: SupportsIndex) -> dict[str, Any]: ...

@final
class ExpertCacheStats:
    @property
    def slots(self) -> int: ...
    @property
    def memory_bytes(self) -> int: ...
    @property
    def resident_bytes(self) -> int: ...
    @property
    def hits(self) -> int: ...
    @property
    def loads(self) -> int: ...
    @property
    def hit_rate(self) -> float: ...
    @property
    def prefetch_loads(self) -> int: ...
    @property
    def prefetch_hits(self) -> int: ...
    @property
    def prefetch_drops(self) -> int: ...
    @property
    def bytes_read(self) -> int: ...
    @property
    def stall_seconds(self) -> float: ...
    @property
    def prefill_tokens(self) -> int: ...
    @property
    def prefill_hits(self) -> int: ...
    @property
    def prefill_loads(self) -> int: ...
    @property
    def decode_tokens(self) -> int: ...
    @property
    def decode_hits(self) -> int: ...
    @property
    def decode_loads(self) -> int: ...
    @property
    def pool(self) -> PoolStats: ...
    def to_dict(self) -> dict[str, float]: ...
    @staticmethod
    def _restore(json: str) -> ExpertCacheStats: ...

@final
class ExpertLayout:
    """Which expert each slot of each layer holds: the result of `balance_experts`."""

    @property
    def physical_to_logical(self) -> NDArray[np.int32]:
        """`[layers, slots]`: the expert in each slot. Slot s is on GPU `s // (slots // gpus)`."""
    @property
    def logical_to_physical(self) -> NDArray[np.int32]:
        """`[layers, experts, most replicas]`: the slots of each expert, padded with -1."""
    @property
    def replicas(self) -> NDArray[np.int32]:
        """`[layers, experts]`: how many slots hold each expert."""
    @property
    def moves(self) -> NDArray[np.int32]:
        """Rows of (layer, expert, slot): the expert is new to that slot's GPU."""
    @property
    def balance(self) -> NDArray[np.float64]:
        """`[layers]`: the mean GPU load over the largest, for the sum of all steps."""

def balance_experts(
    loads: ArrayLike,
    *,
    gpus: int,
    slots: int,
    nodes: int = 1,
    groups: int = 1,
    previous: ExpertLayout | ArrayLike | None = None,
    max_moves: int | None = None,
    worker: WorkerType | str | None = None,
    mode: MoEExecMode | str | None = None,
) -> ExpertLayout:
    """Chooses replicas of each layer's experts, and their GPUs, so that the GPUs get equal work.

    Args:
        loads: Each expert's work, `[layers, experts]` or `[steps, layers, experts]`.
        gpus: The GPUs that share each layer. They fill the `nodes` in order.
        slots: A layer's slots on all GPUs together.
        groups: Groups of consecutive experts. If `nodes` divides it, each stays on one node.
        previous: The layout in use. Only the experts that are worth moving are moved.
        max_moves: The most moves from `previous`, over all layers.
        worker: `Decode` lets a group spread over nodes.
        mode: `Reuse` moves nothing, and only scores `previous`.
    """

def place_experts(
    pool: ExpertPool,
    layer: int,
    routing: ArrayLike,
    mode: MoEExecMode | str | None = None,
    *,
    prefill: ArrayLike = False,
    requests: ArrayLike | None = None,
    hidden: ArrayLike | None = None,
) -> Placement: ...
def place_waves(
    pool: ExpertPool,
    layer: int,
    routing: ArrayLike,
    *,
    prefill: ArrayLike = False,
    requests: ArrayLike | None = None,
    hidden: ArrayLike | None = None,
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
    pause: Callable[[], None],
) -> SimulationResult: ...
def interleave(
    step: NDArray[np.int64],
    request: NDArray[np.int64],
    prefill: NDArray[np.bool_],
    concurrency: int,
) -> list[NDArray[np.int64]]:
    """Each token's old position, new step and new request, with `concurrency` requests at once."""

def known_columns(names: Sequence[str]) -> list[int] | None:
    """The positions of the names that `read_table` knows. None without a layer and experts."""

def read_table(
    data: bytes, top_k: int | None, is_from_json: bool, needs_top_k: Callable[[str, str], Exception]
) -> dict[str, Any] | None:
    """The routing in a CSV file's bytes, or None if it has no header.

    A file that can be read only with its top-k raises `needs_top_k(cause, "top_k")`.
    """

def decode_text(data: bytes) -> tuple[str, str, bool]:
    """The text of a file's bytes, the name of its encoding, and whether any bytes were replaced."""

def write_atomically(path: _Path, data: bytes) -> None: ...
def set_hub(hub: ModuleType) -> None: ...
def choose_files(model: str, names: set[str], tag: str | None) -> list[str]: ...
def indexed_shards(name: str, index: bytes) -> list[tuple[str, bool]]: ...
def header_is_incomplete(size: int, start: bytes) -> bool: ...
def profile_from_headers(
    name: str, files: dict[str, bytes], shards: list[tuple[str, int, bytes]]
) -> ModelProfile: ...
def make_plan(profile: ModelProfile, request: str) -> str: ...
def checked_plan(text: str | bytes) -> str: ...
def checked_run_record(text: str | bytes) -> str: ...
def format_size(count: int) -> str: ...
def format_size_argument(count: int) -> str: ...
def planned_slots(plan: str, held: ModelProfile, is_on_gpu: bool) -> tuple[int, int]: ...
def engine_name(name: str) -> str | None: ...
def default_engine(profile: ModelProfile) -> str: ...
def launch_args(plan: str) -> list[str]: ...
def launch_command(plan: str) -> list[str]: ...
def planned_caches(plan: str, profile: ModelProfile) -> str: ...
def planned_speed(plan: str, profile: ModelProfile, inputs: str) -> str: ...
def cache_bytes(profile: ModelProfile, free_bytes: int | None) -> int: ...
