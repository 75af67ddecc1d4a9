"""Plans and run records, as plain values. The core checks their JSON, and knows its versions."""

import json
from dataclasses import asdict, dataclass
from typing import Any, Self

from moeplace import _native
from moeplace._native import ExpertPool, RuntimeType, WorkerType
from moeplace.planning import engines
from moeplace.planning.fields import (
    Allocation,
    ExpertCache,
    ModelShape,
    Offload,
    PlanFields,
    Reason,
    Tier,
)
from moeplace.planning.hardware import Hardware
from moeplace.sizes import as_count


@dataclass(frozen=True, kw_only=True)
class Plan(PlanFields):
    """Where a model's weights go, and why. `moeplace.plan` makes one; docs/planning.md has more."""

    def pool(self, tier: Tier | None = None, **keywords: Any) -> ExpertPool:
        """A new pool with a tier's slots. The keywords are those of `ExpertPool`.

        When the plan drafts, the pool's last layers are the MTP layers.
        """
        tier = self.compute_tier if tier is None else tier
        if tier not in ("device", "host"):
            raise ValueError(f"tier must be 'device' or 'host', got {tier!r}")
        if self.offload:
            raise ValueError(f"this plan has no pool: {self.runtime} offloads fixed weights")
        if not self.bytes_of("experts", tier) and tier != self.compute_tier:
            raise ValueError(f"this plan keeps no experts on the {tier}")
        layers, experts = self.cached_layers, self.shape.num_experts
        slots = getattr(self.expert_cache, f"{tier}_slots", layers * experts)
        if self.runtime == RuntimeType.Sglang or str(keywords.get("policy")).lower() == "tide":
            return ExpertPool(layers, experts, slots_per_layer=slots // layers, **keywords)
        return ExpertPool(layers, experts, slots=slots, **keywords)

    def launch_args(self) -> list[str]:
        """The runtime's flags for offload, memory, role and drafting."""
        return engines.launch_args(self)

    def launch_command(self) -> list[str]:
        """The whole command, for `subprocess` or `shlex.join`. An unknown model is "MODEL"."""
        return engines.launch_command(self)

    def worker_spec(self, url: str) -> dict[str, Any]:
        """The body of `POST /workers` that registers this worker with an SMG gateway."""
        return engines.worker_spec(self, url)

    def to_json(self) -> str:
        return _native.checked_plan(json.dumps(asdict(self)))

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        return cls._from_fields(json.loads(_native.checked_plan(text)))

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        fields.pop("version", None)
        for name, kind in (("runtime", RuntimeType), ("worker", WorkerType)):
            fields[name] = fields[name] and kind(fields[name])
        for name, record in _RECORDS.items():
            fields[name] = fields[name] and record(**fields[name])
        for name, item in (("allocations", Allocation), ("explanation", Reason)):
            fields[name] = tuple(item(**entry) for entry in fields[name])
        return cls(**fields)


_RECORDS: dict[str, type] = {
    "shape": ModelShape,
    "hardware": Hardware,
    "expert_cache": ExpertCache,
    "offload": Offload,
}


@dataclass(frozen=True)
class RunRecord:
    """How fast a plan ran: the tokens that were decoded after the prompt, and their time."""

    plan: Plan
    generated_tokens: int
    decode_seconds: float

    def __post_init__(self) -> None:
        if not isinstance(self.plan, Plan):
            raise TypeError(f"plan must be a Plan, got {type(self.plan).__name__}")
        tokens = as_count("generated_tokens", self.generated_tokens)
        if not 0 < self.decode_seconds < float("inf"):
            raise ValueError(f"decode_seconds must be above zero, got {self.decode_seconds}")
        vars(self).update(generated_tokens=tokens, decode_seconds=float(self.decode_seconds))

    def to_json(self) -> str:
        """One line, so that a file can hold many."""
        return _native.checked_run_record(json.dumps(asdict(self)))

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        fields = json.loads(_native.checked_run_record(text))
        plan = Plan._from_fields(fields["plan"])
        return cls(plan, fields["generated_tokens"], fields["decode_seconds"])
