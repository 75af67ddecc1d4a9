"""Plan a model's memory, before any download, and print the command that launches it."""

import argparse
import json
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from moeplace import (
    AutomaticPlannerPolicy,
    Hardware,
    ModelProfile,
    Plan,
    RuntimeType,
    WorkerType,
    _native,
    plan,
)
from moeplace.cli.inputs import load_trace, naming
from moeplace.cli.plan_report import print_plan
from moeplace.cli.run_records import read_run_records
from moeplace.sizes import as_bytes, as_count, typed_size

_Kind = TypeVar("_Kind", RuntimeType, WorkerType)


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="an id on the Hub, a local checkpoint, or a config.json")
    add("--runtime", metavar="NAME", help="sglang, vllm or trtllm; by default moeplace's own")
    add("--worker", metavar="ROLE", default="regular", help="regular, prefill or decode")
    add("--context", type=int, metavar="TOKENS", help="over all requests; by default 4096")
    add("--planner-policy", metavar="FILE", help="JSON of an AutomaticPlannerPolicy")
    add("--no-fill-spare", action="store_true", help="give experts only the policy's share")
    add("--trace", metavar="FILE", help="recorded routing, for the expected hit rate")
    add("--run-records", metavar="FILE", help="earlier runs, from `generate --run-records`")
    add = parser.add_argument_group("another machine; what is not given is detected").add_argument
    add("--device-memory", metavar="SIZE", help="free on the GPU, such as 24G; 0 for no GPU")
    add("--host-memory", metavar="SIZE", help="free on the host")
    add("--unified", action="store_true", help="the two are the same memory")


def run(arguments: argparse.Namespace) -> None:
    # Mistakes in these show before the Hub is asked.
    settings: dict[str, Any] = {
        "hardware": _hardware(arguments),
        "runtime": arguments.runtime and _choice(RuntimeType, "--runtime", arguments.runtime),
        "worker": _choice(WorkerType, "--worker", arguments.worker),
        "fill_spare": not arguments.no_fill_spare,
    }
    if arguments.context is not None:
        settings["context_tokens"] = as_count("--context", arguments.context, least=1)
    if path := arguments.planner_policy:
        with naming(path):
            settings["policy"] = AutomaticPlannerPolicy.from_json(Path(path).read_bytes())
    if arguments.run_records:
        settings["prior_runs"] = read_run_records(arguments.run_records)
    profile = ModelProfile.load(arguments.model)
    chosen = plan(profile, **settings)

    expected = None
    if arguments.trace:
        trace = load_trace(arguments.trace, model=profile)
        with naming(arguments.trace):
            expected = forecast(chosen, trace)
    command = shlex.join(chosen.launch_command() if chosen.runtime else _generate_command(chosen))
    if arguments.json:
        more = {"estimated": profile.estimated, "command": command, "expected": expected}
        print(json.dumps(json.loads(chosen.to_json()) | more))
    else:
        print_plan(chosen, profile, expected, command)


def _free_bytes(flag: str, text: str) -> int:
    if 0 < (count := as_bytes(flag, text)) < 4096 and not text[-1].isalpha():
        raise ValueError(f"{flag} {text} is {count} bytes: add a unit, as in {text}G")
    return count


def _choice(kind: type[_Kind], flag: str, name: str) -> _Kind:
    try:
        return kind.from_str(name)
    except ValueError as error:
        raise ValueError(f"{error}; {flag} takes {', '.join(kind)}") from error


def _hardware(arguments: argparse.Namespace) -> Hardware:
    given: dict[str, Any] = {}
    if arguments.device_memory is not None:
        free = _free_bytes("--device-memory", arguments.device_memory)
        given |= {"device_free_bytes": free, "device_total_bytes": None, "device_name": None}
    if arguments.host_memory is not None:
        given["host_free_bytes"] = _free_bytes("--host-memory", arguments.host_memory)
    if arguments.unified and given:
        return Hardware(**given, unified=True)
    detected = Hardware.detect()
    if arguments.unified:
        return Hardware(host_free_bytes=detected.host_free_bytes, unified=True)
    return replace(detected, **given, unified=detected.unified and arguments.device_memory is None)


def _generate_command(chosen: Plan) -> list[str]:
    """With the cap under which the back end arrives at the same plan."""
    memory = typed_size(_native.memory_cap(chosen.to_json()))
    return ["moeplace", "generate", chosen.model or "MODEL", "--memory", memory, "--prompt", "Hi"]
