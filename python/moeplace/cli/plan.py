"""Say where a model's weights go, how fast it will be, and the command that starts it."""

import argparse
import json
import shlex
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
from moeplace.cli.inputs import load_trace, naming
from moeplace.cli.plan_report import print_plan
from moeplace.cli.run_records import read_run_records
from moeplace.planning.planner import as_headroom
from moeplace.sizes import as_bytes, as_count

_ENGINES = "llama.cpp, mlx, transformers, sglang, vllm or trtllm"
_RATES = {
    "disk": "of the disk, such as 3GB",
    "host": "of the CPU's memory",
    "device": "of the GPU's memory",
    "link": "from the host to the GPU",
}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model on the Hub, a local checkpoint, or a config.json")
    add("--runtime", metavar="NAME", help=f"{_ENGINES}; by default the model's files choose")
    add("--worker", metavar="ROLE", default="regular", help="regular, prefill or decode")
    add("--context", type=int, metavar="TOKENS", help="over all requests; by default 4096")
    add("--headroom", metavar="SIZE", help="to leave free, such as 2G or 10%%")
    add("--planner-policy", metavar="FILE", help="JSON of an AutomaticPlannerPolicy")
    add("--no-fill-spare", action="store_true", help="give experts only the policy's share")
    add("--trace", metavar="FILE", help="recorded routing, for the expected hit rate")
    add("--run-records", metavar="FILE", help="earlier runs, from `generate --run-records`")
    add = parser.add_argument_group("another machine; what is not given is detected").add_argument
    add("--device-memory", metavar="SIZE", help="free on the GPU, such as 24G; 0 for no GPU")
    add("--host-memory", metavar="SIZE", help="free on the host")
    add("--unified", action="store_true", help="the two are the same memory")
    add("--device-name", metavar="NAME", help="such as H100; some engines depend on it")
    add = parser.add_argument_group("bytes a second; what is not given is assumed").add_argument
    for name, meaning in _RATES.items():
        add(f"--{name}-rate", metavar="SIZE", help=meaning)
    add("--measure", action="store_true", help="time this disk and memory, for a few seconds")


def run(arguments: argparse.Namespace) -> None:
    # Mistakes in these show before the Hub is asked.
    settings, rates = _settings(arguments), _given_rates(arguments)
    profile = ModelProfile.load(arguments.model)
    chosen = plan(profile, **settings)
    if arguments.measure:
        is_here = profile.name and Path(profile.name).exists()
        rates = asdict(Rates.measure(profile.name if profile.name and is_here else ".")) | rates

    trace = load_trace(arguments.trace, model=profile) if arguments.trace else None
    with naming(arguments.trace or arguments.model):
        speed = estimate_speed(chosen, profile, rates=Rates(**rates), trace=trace)
    command = None
    with suppress(PlanError):
        command = shlex.join(chosen.launch_command())
    if arguments.json:
        counts = ("hit_rate", "loads_per_token", "disk_reads_per_token")
        expected = None if trace is None else {name: getattr(speed, name) for name in counts}
        more = {"estimated": profile.estimated, "command": command, "expected": expected}
        print(json.dumps(json.loads(chosen.to_json()) | more | {"speed": asdict(speed)}))
        return
    headroom = f"this is what {chosen.engine} needs, and --headroom changes it"
    if arguments.headroom or arguments.planner_policy:
        headroom = f"{'--headroom' if arguments.headroom else 'the planner policy'} sets it"
    traffic = "typical traffic" if trace is None else "this trace"
    print_plan(chosen, profile, {traffic: speed}, command, headroom)


def _settings(arguments: argparse.Namespace) -> dict[str, Any]:
    runtime = arguments.runtime or None
    if runtime and runtime.lower() != "external" and not _native.engine_name(runtime):
        raise ValueError(f"Unknown runtime type: {runtime}; --runtime takes {_ENGINES}")
    try:
        worker = WorkerType.from_str(arguments.worker)
    except ValueError as error:
        raise ValueError(f"{error}; --worker takes {', '.join(WorkerType)}") from error
    settings: dict[str, Any] = {
        "hardware": _hardware(arguments),
        "runtime": runtime,
        "worker": worker,
        "fill_spare": not arguments.no_fill_spare,
    }
    if (headroom := arguments.headroom) is not None:
        # Nobody means a number of bytes that small.
        settings["headroom"] = headroom + "%" * (headroom.isdecimal() and len(headroom) < 3)
        if "bytes" in as_headroom("--headroom", settings["headroom"]):
            _bytes("--headroom", headroom)
    if arguments.context is not None:
        settings["context_tokens"] = as_count("--context", arguments.context, least=1)
    if path := arguments.planner_policy:
        with naming(path):
            settings["policy"] = AutomaticPlannerPolicy.from_json(Path(path).read_bytes())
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


def _hardware(arguments: argparse.Namespace) -> Hardware:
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
    detected = Hardware.detect()
    if arguments.unified:
        return Hardware(host_free_bytes=detected.host_free_bytes, unified=True)
    return replace(detected, **given, unified=detected.unified and arguments.device_memory is None)
