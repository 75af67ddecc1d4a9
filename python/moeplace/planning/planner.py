"""`plan`."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from os import PathLike
from typing import TypeVar

from moeplace import _native, hub
from moeplace._native import AutomaticPlannerPolicy, ModelProfile, RuntimeType, WorkerType
from moeplace.planning.hardware import Hardware
from moeplace.planning.plans import Plan, RunRecord
from moeplace.sizes import as_bytes, as_count

_T = TypeVar("_T")


def plan(
    model: ModelProfile | str | PathLike[str],
    *,
    policy: AutomaticPlannerPolicy | None = None,
    hardware: Hardware | None = None,
    runtime: RuntimeType | str | None = None,
    worker: WorkerType | str = WorkerType.Regular,
    context_tokens: int | None = None,
    fill_spare: bool = True,
    prior_runs: Iterable[RunRecord] = (),
    memory: int | str | None = None,
    headroom: int | str | None = None,
) -> Plan:
    """Decides where a model's weights go. Raises `PlanError` if nothing fits.

    `model` is a profile, or what `ModelProfile.load` takes. `hardware` defaults to this machine.
    Without a `runtime`, the model's files choose among the engines that moeplace runs itself;
    "llama.cpp", "mlx" and "transformers" ask for one of those. `context_tokens` is the total over
    all requests. Without `fill_spare`, experts get the policy's share of each budget rather than
    all that is left. The fastest of `prior_runs` that still fits is preferred.

    `headroom` is the free memory to leave alone: a size where the model computes, or text such as
    "10%" for each tier. By default it is the `policy`'s, or without one, what the engine needs.
    `memory` caps all weights where the model computes, in place of what is free there: it takes no
    headroom, and no KV cache.
    """
    engine = _native.engine_name(runtime) if isinstance(runtime, str) else None
    if policy is not None:
        _checked("policy", policy, AutomaticPlannerPolicy)
    hardware = Hardware.detect() if hardware is None else hardware
    if context_tokens is not None:
        context_tokens = as_count("context_tokens", context_tokens, least=1)
    runs = [_checked("each of prior_runs", run, RunRecord) for run in prior_runs]
    request: dict[str, object] = {
        "policy": policy and json.loads(policy.to_json()),
        "headroom": None if headroom is None else as_headroom("headroom", headroom),
        "hardware": asdict(_checked("hardware", hardware, Hardware)),
        "engine": engine,
        "runtime": None if runtime is None or engine else RuntimeType.from_str(runtime),
        "worker": WorkerType.from_str(worker),
        "context_tokens": context_tokens,
        "fill_spare": bool(fill_spare),
        "memory": None if memory is None else as_bytes("memory", memory),
        "prior_runs": list(map(asdict, runs)),
    }
    profile = model if isinstance(model, ModelProfile) else ModelProfile.load(model)
    request["name"] = profile.name
    if profile.name and hub.is_remote(profile.name):
        request["hub"] = hub.Address.parse(profile.name)._asdict()
    return Plan.from_json(_native.make_plan(profile, json.dumps(request)))


def as_headroom(name: str, headroom: int | str) -> dict[str, int]:
    """The argument called `name`, as the core takes it."""
    if not (isinstance(headroom, str) and headroom.endswith("%")):
        return {"bytes": as_bytes(name, headroom)}
    if not ((number := headroom[:-1].strip()).isdecimal() and int(number) < 100):
        raise ValueError(f"{name} must be a whole percentage below 100, or a size, got {headroom}")
    return {"percent": int(number)}


def _checked(name: str, value: object, kind: type[_T]) -> _T:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be of type {kind.__name__}, got {type(value).__name__}")
    return value
