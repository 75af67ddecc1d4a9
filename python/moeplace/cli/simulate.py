"""Replay recorded routing: how much fast memory is needed, and which policy is best?"""

import argparse
import json
import re
from fractions import Fraction
from pathlib import Path

from rich.console import Console
from rich.progress import track

from moeplace import ModelProfile, Trace, extras
from moeplace.cli import plot
from moeplace.cli.inputs import check_writable, load_trace
from moeplace.cli.sweep_table import print_sweep
from moeplace.sizes import parse_size
from moeplace.traces.errors import ShapeError
from moeplace.traces.sweep import POLICIES, sweep

DEFAULT_SLOTS = ["6.25%", "12.5%", "25%", "50%", "75%"]


def configure(parser: argparse.ArgumentParser) -> None:
    def add_list(*names: str, metavar: str, help: str) -> None:
        parser.add_argument(*names, nargs="+", action="extend", metavar=metavar, help=help)

    parser.add_argument(
        "trace", nargs="?", metavar="TRACE", help=".npz, .npy, JSON responses, MCT1 or CSV"
    )
    add_list("--slots", metavar="SIZE", help="counts, percentages of all experts, or bytes (8G)")
    add_list("--policy", "--policies", metavar="NAME", help=f"some of: {', '.join(POLICIES)}")
    add_list("--refresh-interval", metavar="N", help="move experts once in this many steps")
    parser.add_argument("--on-miss", choices=("load", "bypass"), default="load")
    parser.add_argument("--decode-only", action="store_true", help="do not replay the prompts")
    parser.add_argument("--expert-size", metavar="SIZE", help="bytes of one expert")
    parser.add_argument("--bandwidth", metavar="RATE", help="of copies, such as 25GB/s")
    parser.add_argument("--plot", metavar="FILE", help="draw misses against memory")
    missing = parser.add_argument_group("what the file does not say")
    missing.add_argument("--model", help="an id, path or config, for its shape and expert size")
    missing.add_argument("--num-experts", type=int, metavar="N", help="in each layer")
    missing.add_argument("--num-layers", type=int, metavar="N", help="dense ones included")
    missing.add_argument("--top-k", type=int, metavar="K")


def run(arguments: argparse.Namespace) -> None:
    arguments.trace = arguments.trace or _take_trace_from_lists(arguments)
    if arguments.plot:
        extras.require("plot", "--plot")
        check_writable(arguments.plot)
    policies = [_policy(name) for name in _items(arguments.policy or POLICIES)]
    intervals = [_interval(text) for text in _items(arguments.refresh_interval or ["1"])]
    model = ModelProfile.load(arguments.model) if arguments.model else None
    expert_bytes = _positive("--expert-size", arguments.expert_size) or (
        model.slot_bytes if model else None
    )
    bandwidth = _positive(
        "--bandwidth", arguments.bandwidth and arguments.bandwidth.removesuffix("/s")
    )
    if bandwidth and not expert_bytes:
        raise ValueError("--bandwidth needs --expert-size or --model")
    trace = _load(arguments, model)
    sizes = sorted(
        {_slots(text, trace, expert_bytes) for text in _items(arguments.slots or DEFAULT_SLOTS)}
    )

    total = len(policies) * len(sizes) * len(intervals)
    runs, progress = (
        sweep(trace, policies, sizes, intervals, arguments.on_miss),
        Console(stderr=True),
    )
    is_quiet = not progress.is_terminal and total * trace.experts.size < 10**9
    rows = list(
        track(
            runs,
            "replaying",
            total,
            console=progress,
            transient=progress.is_terminal,
            disable=is_quiet,
        )
    )
    rows.sort(
        key=lambda row: (
            row["slots"],
            row["misses_per_token"],
            POLICIES.index(row["policy"]),
            row["refresh_interval"],
        )
    )
    for row in rows:
        row["memory_bytes"] = expert_bytes and row["slots"] * expert_bytes
        if bandwidth and expert_bytes:
            row["estimated_stall_ms"] = row["misses_per_token"] * expert_bytes / bandwidth * 1000

    shape = {name: getattr(trace, name) for name in ("num_layers", "num_experts", "top_k")}
    if arguments.json:
        print(json.dumps({"trace": arguments.trace, **shape, "results": rows}))
    else:
        print_sweep(trace, rows)
    if arguments.plot:
        plot.draw(rows, Path(arguments.trace).name, arguments.plot)


def _take_trace_from_lists(arguments: argparse.Namespace) -> str:
    """In `--slots 25% TRACE`, argparse gives the file to the flag."""
    for items in (arguments.slots, arguments.policy, arguments.refresh_interval):
        if items and len(items) > 1 and Path(items[-1]).exists():
            return str(items.pop())
    raise ValueError("give TRACE, the file to replay")


def _load(arguments: argparse.Namespace, model: ModelProfile | None) -> Trace:
    given = {name: getattr(arguments, name) for name in ("num_experts", "num_layers", "top_k")}
    try:
        trace = load_trace(arguments.trace, model=model, **given)
    except ShapeError as error:
        raise ValueError(error.spelled(lambda name: "--" + name.replace("_", "-"))) from error
    return trace.decode_only() if arguments.decode_only else trace


def _items(given: list[str] | tuple[str, ...]) -> list[str]:
    return list(dict.fromkeys(item.strip() for text in given for item in text.split(",")))


def _policy(name: str) -> str:
    if name.lower() not in POLICIES:
        raise ValueError(f"--policy must be some of {', '.join(POLICIES)}, got {name!r}")
    return name.lower()


def _interval(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"--refresh-interval must be a whole number from 1, got {text!r}")
    return int(text)


def _positive(flag: str, text: str | None) -> int | None:
    size = None if text is None else parse_size(text)
    if size == 0:
        raise ValueError(f"{flag} must be above zero, got {text!r}")
    return size


def _slots(text: str, trace: Trace, expert_bytes: int | None) -> int:
    """More slots than there are experts would never be used."""
    experts = trace.num_layers * trace.num_experts
    if text.isdecimal():
        return min(int(text), experts)
    if found := re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*%", text):
        return min(int(Fraction(found[1]) * experts / 100), experts)
    if not text[-1:].isalpha():
        raise ValueError(f"--slots takes a count, a percentage or a size such as 8G, got {text!r}")
    size = parse_size(text)
    if not expert_bytes:
        raise ValueError(f"--slots {text} is in bytes, which needs --expert-size or --model")
    return min(size // expert_bytes, experts)
