"""Say where a model's weights go, how fast it will be, and the command that starts it."""

import argparse
import json
import shlex
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from moeplace import (
    AutomaticPlannerPolicy,
    Hardware,
    ModelProfile,
    PlanError,
    Rates,
    WorkerType,
    _native,
    estimate_speed,
    plan,
)
from moeplace.cli import traffic
from moeplace.cli.inputs import naming, read_text
from moeplace.cli.plan_report import describe_forecast, print_plan
from moeplace.cli.run_records import read_run_records
from moeplace.llama import devices
from moeplace.planning.forecast import forecast
from moeplace.planning.planner import as_headroom
from moeplace.sizes import as_bytes, as_count
from moeplace.traces.replay import Row

_ENGINES = "llama.cpp, mlx, transformers, sglang, vllm or trtllm"
_RATES = {
    "disk": "the disk's read bandwidth, such as 3GB",
    "host": "the host memory's bandwidth",
    "device": "the GPU memory's bandwidth",
    "link": "the bandwidth of copies from the host to the GPU",
}
_EXPECTED = ["concurrency", "hit_rate", "misses_per_token", "disk_reads_per_token"]
_EXPECTED += ["median_step_misses", "p99_step_misses", "prompts", "prompt_misses"]


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        nargs="?",
        metavar="MODEL",
        help="a model on the Hugging Face Hub, a checkpoint, or a config.json",
    )
    add("--runtime", metavar="NAME", help=f"{_ENGINES}; by default chosen from the model's format")
    add(
        "--worker",
        metavar="ROLE",
        default="regular",
        help="regular, or prefill or decode in disaggregated serving",
    )
    add(
        "--context",
        type=int,
        metavar="TOKENS",
        help="tokens of KV cache, over all requests (default: 4096)",
    )
    add("--headroom", metavar="SIZE", help="memory to leave free, such as 2G or 10%%")
    add("--planner-policy", metavar="FILE", help="an AutomaticPlannerPolicy, as JSON")
    add(
        "--no-fill-spare",
        action="store_true",
        help="give experts only the planner policy's share of memory, not all that is spare",
    )
    add(
        "--trace",
        nargs="+",
        action="extend",
        metavar="FILE",
        help="recorded routing, to forecast the hit rate",
    )
    traffic.add_flags(parser)
    add(
        "--run-records",
        metavar="FILE",
        help="measurements of earlier runs, from `generate --run-records`",
    )
    add = parser.add_argument_group("hardware (detected unless given)").add_argument
    add("--device-memory", metavar="SIZE", help="free GPU memory, such as 24G; 0 for no GPU")
    add("--host-memory", metavar="SIZE", help="free host memory")
    add("--unified", action="store_true", help="the GPU and the host share one memory")
    add(
        "--device-name",
        metavar="NAME",
        help="the GPU's model, such as H100; some engines' flags depend on it",
    )
    add = parser.add_argument_group(
        "bandwidths in bytes per second (assumed unless given)"
    ).add_argument
    for name, meaning in _RATES.items():
        add(f"--{name}-rate", metavar="SIZE", help=meaning)
    add(
        "--measure",
        action="store_true",
        help="measure this machine's disk, memory and CPU; takes a few seconds",
    )


def run(arguments: argparse.Namespace) -> None:
    # Validate the flags first, so that mistakes show before any request to the Hub.
    settings, rates = _settings(arguments), _given_rates(arguments)
    model, paths = _model(arguments), arguments.trace or []
    concurrency = traffic.counts("--concurrency", arguments.concurrency or [])
    if (concurrency or arguments.warmup) and not paths:
        raise ValueError(f"{'--concurrency' if concurrency else '--warmup'} needs --trace")
    profile = ModelProfile.load(model)
    if profile.storage == "gguf" and arguments.device_memory is None:
        settings["hardware"] = _hardware(arguments, lambda: devices.detect(["llama-server"]))
    chosen = plan(profile, **settings)
    if arguments.measure:
        is_here = profile.name and Path(profile.name).exists()
        rates = asdict(Rates.measure(profile.name if profile.name and is_here else ".")) | rates

    trace = traffic.load_traces(paths, model=profile) if paths else None
    warmup = traffic.warmup_tokens(arguments.warmup, trace) if trace else 0
    traces = traffic.batched(trace, concurrency) if trace else {}
    with naming(paths[0] if paths else model):
        speed = estimate_speed(chosen, profile, rates=Rates(**rates), trace=trace, warmup=warmup)
        rows = [
            {"concurrency": n} | forecast(chosen, profile, batched, warmup)
            for n, batched in traces.items()
        ]
    warnings = traffic.warnings_about(traces, rows)
    command = None
    with suppress(PlanError):
        command = shlex.join(chosen.launch_command())
    if arguments.json:
        more: dict[str, Any] = {"estimated": profile.estimated, "command": command}
        more["expected"] = None
        if trace:
            forecasts = list(map(_expected, rows))
            read = traffic.shape(trace) | {"warmup": warmup, "warnings": warnings}
            more |= {"expected": forecasts[0], "forecasts": forecasts, "trace": read}
        print(json.dumps(json.loads(chosen.to_json()) | more | {"speed": asdict(speed)}))
        return
    headroom = f"this is what {chosen.engine} needs, and --headroom changes it"
    if arguments.headroom or arguments.planner_policy:
        headroom = f"{'--headroom' if arguments.headroom else 'the planner policy'} sets it"
    replayed = describe_forecast(trace, traces, rows, warmup) + warnings if trace else []
    print_plan(chosen, profile, speed, replayed, command, headroom)


def _model(arguments: argparse.Namespace) -> str:
    """The MODEL argument. In `--trace FILE MODEL`, argparse gives it to the flag: take it back."""
    model: str | None = arguments.model
    numbers, paths = arguments.concurrency or [], arguments.trace or []
    if model is None and numbers[1:] and not numbers[-1].replace(",", "").isdecimal():
        model = numbers.pop()
    if model is None and paths[1:]:
        model = paths.pop()
    if model is None:
        raise ValueError("give MODEL: a model on the Hub, a checkpoint, or a config.json")
    return model


def _expected(row: Row) -> Row:
    """A forecast for `--json`. An engine fetches every expert that it misses, so all are loads."""
    return {name: row[name] for name in _EXPECTED} | {"loads_per_token": row["misses_per_token"]}


def _settings(arguments: argparse.Namespace) -> dict[str, Any]:
    runtime = arguments.runtime or None
    if runtime and runtime.lower() != "external" and not _native.engine_name(runtime):
        raise ValueError(f"Unknown runtime type: {runtime}; --runtime takes {_ENGINES}")
    try:
        worker = WorkerType.from_str(arguments.worker)
    except ValueError as error:
        raise ValueError(f"{error}; --worker takes {', '.join(WorkerType)}") from error
    settings: dict[str, Any] = {
        "hardware": _hardware(arguments, Hardware.detect),
        "runtime": runtime,
        "worker": worker,
        "fill_spare": not arguments.no_fill_spare,
    }
    if (headroom := arguments.headroom) is not None:
        # A bare number below 100 is a percentage: nobody means so few bytes.
        settings["headroom"] = headroom + "%" * (headroom.isdecimal() and len(headroom) < 3)
        if "bytes" in as_headroom("--headroom", settings["headroom"]):
            _bytes("--headroom", headroom)
    if arguments.context is not None:
        settings["context_tokens"] = as_count("--context", arguments.context, least=1)
    if path := arguments.planner_policy:
        with naming(path):
            settings["policy"] = AutomaticPlannerPolicy.from_json(read_text(path))
    if arguments.run_records:
        settings["prior_runs"] = read_run_records(arguments.run_records)
    return settings


def _bytes(flag: str, text: str) -> int:
    if 0 < (count := as_bytes(flag, text)) < 4096 and not text[-1].isalpha():
        raise ValueError(f"{flag} {text} is {count} bytes: add a unit, as in {text}G")
    if not count and text.strip("0.")[:1].isdecimal():
        raise ValueError(f"{flag} {text} is less than a byte: add a unit, as in {text}G")
    return count


def _given_rates(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(arguments, f"{name}_rate") for name in _RATES}
    return {
        name: as_count(f"--{name}-rate", _bytes(f"--{name}-rate", text.removesuffix("/s")), least=1)
        for name, text in given.items()
        if text is not None
    }


def _hardware(arguments: argparse.Namespace, detect: Callable[[], Hardware]) -> Hardware:
    given: dict[str, Any] = {}
    if arguments.device_memory is not None:
        free = _bytes("--device-memory", arguments.device_memory)
        given |= {"device_free_bytes": free, "device_total_bytes": None, "device_name": None}
    if arguments.host_memory is not None:
        given["host_free_bytes"] = _bytes("--host-memory", arguments.host_memory)
    if arguments.device_name is not None:
        given["device_name"] = arguments.device_name
    if arguments.unified and given.keys() - {"device_name"}:
        return Hardware(**given, unified=True)
    detected = detect()
    if arguments.unified:
        return Hardware(host_free_bytes=detected.host_free_bytes, unified=True)
    return replace(detected, **given, unified=detected.unified and arguments.device_memory is None)
