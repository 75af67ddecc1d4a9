"""`estimate_speed`."""

import json
from dataclasses import asdict, dataclass
from typing import Any, Literal

from moeplace import _native
from moeplace._native import ModelProfile
from moeplace.planning.plans import Plan
from moeplace.planning.rates import Rates
from moeplace.traces import Trace, simulate

Channel = Literal["device", "host", "link", "disk"]


@dataclass(frozen=True)
class Speed:
    """An estimate for decoding one request with a short context. Its figures are for one token."""

    tokens_per_second: float
    slowest: float
    fastest: float
    bottleneck: Channel | None
    """None if the engine's own work takes longer than any channel."""
    hit_rate: float
    loads_per_token: float
    disk_reads_per_token: float
    bytes_per_token: dict[Channel, float]
    is_typical: bool
    """Whether the hit rate is that of typical traffic, rather than of a trace."""
    assumed_rates: dict[Channel, int]


def estimate_speed(
    plan: Plan, profile: ModelProfile, *, rates: Rates | None = None, trace: Trace | None = None
) -> Speed:
    """How fast a `plan` for the model of this `profile` will decode.

    A `trace` is replayed with the engine's own policy. Without one, hit rates are typical ones.
    """
    stored = plan.to_json()
    misses = None if trace is None else _replay(stored, profile, trace)
    inputs = json.dumps([asdict(rates or Rates()), misses])
    fields = json.loads(_native.planned_speed(stored, profile, inputs))
    return Speed(**fields | {"assumed_rates": dict(fields["assumed_rates"])})


def _replay(plan: str, profile: ModelProfile, trace: Trace) -> dict[str, float] | None:
    layers, experts = len(profile.moe_layers), profile.num_experts
    if (trace.num_layers, trace.num_experts) != (layers, experts):
        raise ValueError(
            f"it has {trace.num_layers} MoE layers of {trace.num_experts} experts, but the model "
            f"has {layers} of {experts}"
        )
    caches = json.loads(_native.planned_caches(plan, profile))
    if not caches["slots"] or not caches["layers"]:
        return None
    labels = {"step": trace.step, "request": trace.request, "prefill": trace.prefill}
    cached = Trace(trace.experts[:, : caches["layers"]], experts, **labels)
    keywords: dict[str, Any] = {"slots": caches["slots"]}
    if caches["is_lru_by_layer"]:
        keywords = {"policy": "lru", "slots_per_layer": caches["slots"] // caches["layers"]}
    result = simulate(cached, _lower_slots=caches["lower_slots"], **keywords)
    missed = result.loads + result.unplaced
    routed = max(result.hits + missed, 1)
    from_disk = result._lower_misses if caches["lower_slots"] else missed
    return {"first": missed / routed, "disk": from_disk / routed}
