"""The plan for a model as this back end holds it."""

import torch

import moeplace
from moeplace import AutomaticPlannerPolicy, Hardware, ModelProfile, Plan, PlanError
from moeplace.sizes import typed_size

# This back end does not load MTP layers.
POLICY = AutomaticPlannerPolicy(embedded_mtp_draft_tokens=0)


def held_profile(stored: ModelProfile, outside_bytes: int, layer_bytes: list[int]) -> ModelProfile:
    """The `stored` profile, with the sizes that the other weights have in memory."""
    experts = sum(stored.expert_bytes) * stored.num_experts
    total = outside_bytes + sum(layer_bytes) + experts
    sizes = {"total_bytes": total, "layer_bytes": layer_bytes, "num_layers": len(layer_bytes)}
    return stored.replace(**sizes, mtp_layers=0, mtp_bytes=0, mtp_expert_bytes=[])


def plan_for(profile: ModelProfile, place: torch.device, memory: int | None) -> Plan:
    """For the memory that is free, or with `memory` as a cap on the weights at `place`."""
    here = Hardware.detect()
    host, is_cpu = here.host_free_bytes, place.type == "cpu"
    if memory is None:
        device = 0 if is_cpu else torch.cuda.mem_get_info(place)[0]
        hardware = Hardware(
            device_free_bytes=device, host_free_bytes=host, unified=here.unified and not is_cpu
        )
        return moeplace.plan(profile, policy=POLICY, hardware=hardware)

    if is_cpu:
        hardware = Hardware(device_free_bytes=0, host_free_bytes=memory)
    else:
        # The cap takes no headroom, but the host still does.
        host = host and host * (100 - POLICY.memory_headroom_percent) // 100
        hardware = Hardware(
            device_free_bytes=max(memory, 1), host_free_bytes=host, unified=here.unified
        )
    policy = POLICY.replace(memory_headroom_percent=0)
    try:
        return moeplace.plan(profile.replace(kv_layers=[]), policy=policy, hardware=hardware)
    except PlanError as error:
        if missing := error.host_missing_bytes if is_cpu else error.device_missing_bytes:
            least = max(memory, 1) + missing
            error.args = (
                f"memory is too small: the least that works is {least} bytes ({typed_size(least)})",
            )
        raise


def check_plan(plan: Plan, profile: ModelProfile) -> None:
    """Refuses a plan that was made for something else."""
    if plan.runtime is not None:
        raise ValueError(f"the plan is for {plan.runtime}; make one with runtime=None")
    shape = plan.shape
    planned = (shape.num_moe_layers, shape.num_experts, shape.top_k)
    actual = (len(profile.moe_layers), profile.num_experts, profile.top_k)
    if planned != actual:
        raise ValueError(
            f"the plan is for another model: its MoE layers, experts and top-k are {planned}, "
            f"not {actual}"
        )
