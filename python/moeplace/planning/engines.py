"""A plan in each engine's own flags. docs/planning.md names the versions that they are from."""

import json
import math
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from moeplace._native import PlanError, RuntimeType, WorkerType
from moeplace.planning.fields import PlanFields

_GIB = 2**30
_BOOTSTRAP_PORT = 8998

_Flags = list[object]


def _sglang(plan: PlanFields) -> _Flags:
    flags: _Flags = ["--context-length", plan.request_tokens]
    flags += ["--max-total-tokens", plan.context_tokens]
    # The fraction is of the memory that is free at launch.
    flags += ["--mem-fraction-static", _fraction(_budget(plan), _free(plan))]
    if plan.compute_tier == "host":
        flags += ["--device", "cpu"]
    if cache := plan.expert_cache:
        flags += ["--enable-paged-experts", "--disable-shared-experts-fusion"]
        flags += ["--paged-experts-num-resident", cache.device_slots // plan.cached_layers]
        if plan.residency == "dense_disk_stream":
            flags += ["--paged-experts-enable-disk"]
            flags += ["--paged-experts-host-memory-gb", _gib(cache.host_bytes, math.ceil)]
    if plan.offload:
        flags += ["--cpu-offload-gb", math.ceil(plan.offload.bytes / _GIB)]
    if plan.worker != WorkerType.Regular:
        flags += ["--disaggregation-mode", plan.worker]
    if plan.worker == WorkerType.Prefill:
        flags += ["--disaggregation-bootstrap-port", _BOOTSTRAP_PORT]
    if plan.draft_tokens:
        flags += ["--speculative-algorithm", "NEXTN", "--speculative-eagle-topk", 1]
        # Its count of draft tokens includes the one that they follow.
        flags += ["--speculative-num-steps", plan.draft_tokens]
        flags += ["--speculative-num-draft-tokens", plan.draft_tokens + 1]
    return flags


def _vllm(plan: PlanFields) -> _Flags:
    flags: _Flags = ["--max-model-len", plan.request_tokens]
    # The fraction is of all of the memory, and the launch fails unless that much is free.
    total = plan.hardware.device_total_bytes or _free(plan)
    flags += ["--gpu-memory-utilization", _fraction(_budget(plan), total)]
    if kv_bytes := plan.bytes_of("kv_cache"):
        flags += ["--kv-cache-memory-bytes", kv_bytes]
    if plan.offload:
        # It goes on until it has this much, so rounding up would take one more whole tensor.
        flags += ["--cpu-offload-gb", _gib(plan.offload.bytes, math.floor)]
        flags += ["--cpu-offload-params", "experts"] if plan.offload.experts_only else []
    if plan.worker != WorkerType.Regular:
        role = "kv_producer" if plan.worker == WorkerType.Prefill else "kv_consumer"
        transfer = {"kv_connector": "NixlConnector", "kv_role": role}
        flags += ["--kv-transfer-config", json.dumps(transfer)]
    if plan.draft_tokens:
        drafting = {"method": "mtp", "num_speculative_tokens": plan.draft_tokens}
        flags += ["--speculative-config", json.dumps(drafting)]
    return flags


def _trtllm(plan: PlanFields) -> _Flags:
    flags: _Flags = ["--max_seq_len", plan.request_tokens]
    # The fraction is the KV cache's, of what the weights leave.
    weights = plan.device_bytes - plan.bytes_of("kv_cache")
    spare = _fraction(_budget(plan) - weights, _free(plan) - weights)
    flags += ["--free_gpu_memory_fraction", spare]
    if plan.worker != WorkerType.Regular:
        flags += ["--server_role", "context" if plan.worker == WorkerType.Prefill else "generation"]
        flags += ["--set", "cache_transceiver_config.backend=DEFAULT"]
    if plan.draft_tokens:
        flags += ["--set", "speculative_config.decoding_type=MTP"]
        flags += ["--set", f"speculative_config.max_draft_len={plan.draft_tokens}"]
    return flags


class _Engine(NamedTuple):
    command: list[str]
    """Up to the model."""
    flags: Callable[[PlanFields], _Flags]


_ENGINES = {
    RuntimeType.Sglang: _Engine(["python", "-m", "sglang.launch_server", "--model-path"], _sglang),
    RuntimeType.Vllm: _Engine(["vllm", "serve"], _vllm),
    RuntimeType.Trtllm: _Engine(["trtllm-serve"], _trtllm),
}


def launch_args(plan: PlanFields) -> list[str]:
    return list(map(str, _engine(plan).flags(plan)))


def launch_command(plan: PlanFields) -> list[str]:
    return [*_engine(plan).command, plan.model or "MODEL", *launch_args(plan)]


def worker_spec(plan: PlanFields, url: str) -> dict[str, Any]:
    _engine(plan)
    if not isinstance(url, str):
        raise TypeError(f"url must be a str, got {type(url).__name__}")
    if not all(urlsplit(url)[:2]):
        raise ValueError(f"url needs a scheme and a host, as in http://10.0.0.2:8000; got {url!r}")
    spec: dict[str, Any] = {
        "url": url,
        "worker_type": str(plan.worker),
        "runtime_type": str(plan.runtime),
    }
    if plan.model:
        spec["models"] = [{"id": plan.model}]
    if (plan.runtime, plan.worker) == (RuntimeType.Sglang, WorkerType.Prefill):
        spec["bootstrap_port"] = _BOOTSTRAP_PORT
    return spec


def _engine(plan: PlanFields) -> _Engine:
    if plan.runtime is None or plan.runtime not in _ENGINES:
        raise PlanError(f"this plan has no engine: plan with runtime= one of {', '.join(_ENGINES)}")
    return _ENGINES[plan.runtime]


def _budget(plan: PlanFields) -> int:
    return plan.device_budget_bytes or plan.host_budget_bytes


def _free(plan: PlanFields) -> int:
    """Where the model computes. If that is unknown, the budget is all that is known to be there."""
    device, host = plan.hardware.device_free_bytes, plan.hardware.host_free_bytes
    if plan.compute_tier == "host" or plan.hardware.unified:
        return min(filter(None, (device, host)), default=_budget(plan))
    return device or _budget(plan)


def _fraction(part: int, whole: int) -> float:
    """To three places. Engines refuse 0 and 1."""
    return min(max(round(part / max(whole, 1), 3), 0.001), 0.99)


def _gib(count: int, rounded: Callable[[float], int]) -> str:
    return f"{rounded(count / _GIB * 1e6) / 1e6:.6f}".rstrip("0").rstrip(".")
