"""Run your own llama.cpp program with its model's experts in moeplace's cache."""

import argparse
from itertools import combinations
from pathlib import Path
from typing import Literal

from moeplace.cli.inputs import check_output
from moeplace.llama import flags, plugin
from moeplace.llama.launch import launch
from moeplace.sizes import as_bytes

_KINDS: dict[str, Literal["state", "counters", "trace"]] = {
    "state": "state",
    "stats": "counters",
    "record": "trace",
}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--memory", metavar="SIZE", help="for all weights in host memory; by default as planned")
    add("--policy", metavar="NAME", default="predictive", help="predictive, lru or lfu")
    add("--state", metavar="FILE", help="start warm from it, and save what is learned there")
    add(
        "--stats",
        metavar="FILE",
        help="keep the cache's counters in it, as JSON, or for Prometheus if it ends in .prom",
    )
    add("--record", metavar="FILE", help="write the routing to it, for `simulate`")
    add("--no-look-ahead", action="store_true", help="never prefetch on the next router's guess")
    add("--disposable-state", action="store_true", help="replace a state of another model")
    add(
        "program", nargs="+", metavar="COMMAND", help="after --, such as llama-server -m model.gguf"
    )


def run(arguments: argparse.Namespace) -> None:
    memory = None if arguments.memory is None else as_bytes("--memory", arguments.memory)
    files = {name: getattr(arguments, name) for name in ("state", "stats", "record")}
    paths = {f"--{name}": Path(file) for name, file in files.items() if file is not None}
    if model := flags.model_path(arguments.program, {}):
        paths["the model"] = model
    for (first, one), (second, other) in combinations(paths.items(), 2):
        if one.resolve() == other.resolve():
            raise ValueError(f"{first} and {second} are the same file, {one}")
    for name, kind in _KINDS.items():
        if files[name] is not None:
            check_output(kind, files[name], repeated=True)
    settings = plugin.variables(memory, arguments.policy, not arguments.no_look_ahead, **files)
    if arguments.disposable_state:
        settings[f"{plugin.PREFIX}DISPOSABLE_STATE"] = "1"
    launch(arguments.program, memory, settings)
