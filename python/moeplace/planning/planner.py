"""`plan`."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from os import PathLike
from typing import TypeVar

from moeplace import _native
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
) -> Plan:
    """Decides where a model's weights go. Raises `PlanError` if nothing fits.

    `model` is a profile, or what `ModelProfile.load` takes. `hardware` defaults to this machine,
    and `runtime` to moeplace's own back end. `context_tokens` is the total over all requests.
    Without `fill_spare`, experts get the policy's share of each budget rather than all that is
    left. The fastest of `prior_runs` that still fits is preferred. `memory` caps all weights where
    the model computes, in place of what is free there: it takes no headroom, and no KV cache.
    """
    policy = AutomaticPlannerPolicy() if policy is None else policy
    hardware = Hardware.detect() if hardware is None else hardware
    if context_tokens is not None:
        context_tokens = as_count("context_tokens", context_tokens, least=1)
    runs = [_checked("each of prior_runs", run, RunRecord) for run in prior_runs]
    request = {
        "policy": json.loads(_checked("policy", policy, AutomaticPlannerPolicy).to_json()),
        "hardware": asdict(_checked("hardware", hardware, Hardware)),
        "runtime": None if runtime is None else RuntimeType.from_str(runtime),
        "worker": WorkerType.from_str(worker),
        "context_tokens": context_tokens,
        "fill_spare": bool(fill_spare),
        "memory": None if memory is None else as_bytes("memory", memory),
        "prior_runs": list(map(asdict, runs)),
    }
    profile = model if isinstance(model, ModelProfile) else ModelProfile.load(model)
    return Plan.from_json(_native.make_plan(profile, json.dumps(request | {"name": profile.name})))


def _checked(name: str, value: object, kind: type[_T]) -> _T:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be of type {kind.__name__}, got {type(value).__name__}")
    return value
