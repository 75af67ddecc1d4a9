"""What a plan is made of, as plain values."""

from dataclasses import dataclass
from typing import Literal

from moeplace._native import RuntimeType, WorkerType
from moeplace.planning.hardware import Hardware

Tier = Literal["device", "host"]


@dataclass(frozen=True)
class ModelShape:
    """Enough of a profile to build a pool, and to tell models apart."""

    num_layers: int
    num_moe_layers: int
    num_experts: int
    top_k: int
    slot_bytes: int


@dataclass(frozen=True)
class ExpertCache:
    """Room for routed experts. An expert on the device keeps its host slot."""

    device_bytes: int
    host_bytes: int
    device_slots: int
    host_slots: int


@dataclass(frozen=True)
class Offload:
    """Weights of the first `layers` that an engine without a cache keeps in host memory."""

    layers: int
    experts_only: bool
    bytes: int


@dataclass(frozen=True)
class Allocation:
    """Some of a tier's memory."""

    tier: Tier
    content: Literal[
        "weights", "lookup_tables", "mtp", "kv_cache", "experts", "staging", "rounding"
    ]
    bytes: int


@dataclass(frozen=True)
class Reason:
    """One entry of an explanation. Programs go by its code; the detail is for people."""

    level: Literal["decision", "warning", "rejection"]
    code: str
    detail: str


@dataclass(frozen=True)
class HubModel:
    """Where a model is on the Hugging Face Hub. `path` is that of its GGUF file or its folder."""

    repository: str
    revision: str | None
    path: str


@dataclass(frozen=True, kw_only=True)
class PlanFields:
    """A plan's values."""

    model: str | None
    shape: ModelShape
    runtime: RuntimeType | None
    worker: WorkerType
    hardware: Hardware
    context_tokens: int
    request_tokens: int
    residency: Literal["fully_resident", "layerwise_host", "dense_disk_stream"]
    draft_tokens: int
    layer_window: int
    layers_on_disk: bool
    expert_cache: ExpertCache | None
    offload: Offload | None
    streams_layers: bool
    cached_layers: int
    max_cached_shards: int
    device_budget_bytes: int
    host_budget_bytes: int
    device_bytes: int
    host_bytes: int
    allocations: tuple[Allocation, ...]
    explanation: tuple[Reason, ...]
    engine: Literal["transformers", "mlx", "llama.cpp", "sglang", "vllm", "trtllm"] | None = None
    """None in a plan of the first release, where `runtime` alone says it."""
    hub: HubModel | None = None
    resident_layers: int = 0
    """The last MoE layers whose experts stay on the device, with no copy on the host."""
    settings: tuple[tuple[str, str | None], ...] = ()
    """Flags of the engine that do not follow from the other fields."""

    @property
    def compute_tier(self) -> Tier:
        """Where the model computes."""
        return "device" if self.device_budget_bytes else "host"

    def bytes_of(self, content: str, tier: Tier | None = None) -> int:
        """The size of one of `allocations`, by default where the model computes."""
        wanted = (content, tier or self.compute_tier)
        return sum(part.bytes for part in self.allocations if (part.content, part.tier) == wanted)
