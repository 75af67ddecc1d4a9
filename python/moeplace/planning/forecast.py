"""What a plan would do on recorded traffic."""

from typing import Any

import numpy as np

from moeplace.planning.plans import Plan
from moeplace.traces import Trace, simulate


def forecast(plan: Plan, trace: Trace) -> dict[str, float]:
    """The hit rate and loads per token where the model computes, by its runtime's own policy."""
    layers, experts = plan.shape.num_moe_layers, plan.shape.num_experts
    if (trace.num_layers, trace.num_experts) != (layers, experts):
        raise ValueError(
            f"it has {trace.num_layers} MoE layers of {trace.num_experts} experts, but the model "
            f"has {layers} of {experts}"
        )
    keywords: dict[str, Any]
    if plan.expert_cache is None:
        # What is offloaded for good crosses the bus at every use. Dense layers come first.
        dense = plan.shape.num_layers - layers
        resident = np.ones((layers, experts), bool)
        resident[: max(plan.offload.layers - dense, 0) if plan.offload else 0] = False
        keywords = {"policy": "static", "slots": int(resident.sum()), "initial": resident}
    else:
        slots = getattr(plan.expert_cache, f"{plan.compute_tier}_slots")
        paged = {"policy": "lru", "slots_per_layer": slots // layers}
        keywords = paged if plan.runtime else {"slots": slots}
    result = simulate(trace, **keywords)
    return {"hit_rate": result.hit_rate, "loads_per_token": result.misses_per_token}
