"""Spread a model's experts over several GPUs, so that none waits for the busiest."""

import argparse
import json
import re
import shlex
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moeplace import (
    ExpertLayout,
    ModelProfile,
    MoEExecMode,
    RuntimeType,
    WorkerType,
    balance_experts,
    extras,
)
from moeplace._native import write_output
from moeplace.balancing import layout_files, sglang_recorder
from moeplace.balancing.counts import Counts
from moeplace.balancing.loads import read_loads
from moeplace.cli import balance_report
from moeplace.cli.inputs import check_output, naming, read_text
from moeplace.traces.fitting import Given


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("loads", metavar="LOADS", help="a trace, counts, or TensorRT-LLM's folder of statistics")
    add("--gpus", type=int, required=True, metavar="N", help="that share each layer")
    add("--slots", type=int, metavar="N", help="a layer, on all GPUs; by default as few as fit")
    add("--nodes", type=int, default=1, metavar="N", help="hosts, which the GPUs fill in order")
    add("--groups", type=int, default=1, metavar="N", help="of experts, each kept on one node")
    add(
        "--worker",
        choices=[str(worker) for worker in WorkerType],
        default="regular",
        help="whose tokens count in a trace; decode also lets a group spread over nodes",
    )
    add("--previous", metavar="FILE", help="the layout in use, to move little from")
    add("--max-moves", type=int, metavar="N", help="from --previous, over all layers")
    add("-o", "--output", metavar="FILE", help="write the layout that the engine starts from")
    add("--runtime", metavar="NAME", help="sglang or trtllm; by default trtllm for a .yaml file")
    add("--plot", metavar="FILE", help="draw each layer's balance and moves")
    missing = parser.add_argument_group("what the file does not say")
    missing.add_argument("--model", help="an id, path or config, for its shape and dense layers")
    missing.add_argument("--num-experts", type=int, metavar="N", help="in each layer")
    missing.add_argument("--num-layers", type=int, metavar="N", help="dense ones included")
    missing.add_argument("--top-k", type=int, metavar="K")


def run(arguments: argparse.Namespace) -> None:
    runtime = _runtime(arguments)
    if arguments.max_moves is not None and not arguments.previous:
        raise ValueError("--max-moves needs --previous")
    if arguments.plot:
        extras.require("plot", "--plot")
    for path in filter(None, (arguments.plot, arguments.output)):
        if Path(path).exists() and Path(path).samefile(arguments.loads):
            raise ValueError(f"{path}: it holds the loads; give another file to write")
    if arguments.plot:
        check_output("plot", arguments.plot)
    if arguments.output:
        check_output("layout", arguments.output)
    model = ModelProfile.load(arguments.model) if arguments.model else None
    given = Given(model, arguments.num_experts, arguments.num_layers, arguments.top_k)
    with naming(arguments.loads):
        counts = read_loads(Path(arguments.loads), given, arguments.worker)
    steps, layers, experts = counts.values.shape
    previous, other_layers = _read_previous(arguments, counts)
    gpus, slots = arguments.gpus, arguments.slots
    if slots is None:
        slots = experts + -experts % max(gpus, 1) if previous is None else previous.shape[1]

    def solve(previous: NDArray[Any] | None, mode: MoEExecMode) -> ExpertLayout:
        names = "nodes", "groups", "worker", "max_moves"
        keywords = {name: getattr(arguments, name) for name in names}
        try:
            return balance_experts(
                counts.values, gpus=gpus, slots=slots, previous=previous, mode=mode, **keywords
            )
        except ValueError as error:
            raise ValueError(_with_flags(str(error))) from error

    after = solve(previous, MoEExecMode.Refresh)
    start = layout_files.default_layout(layers, experts, slots) if previous is None else previous
    is_used = counts.is_used
    # Nothing would be gained in a layer without load, so it stays as it is.
    rows = np.where(is_used[:, None], after.physical_to_logical, start)
    layer_moves = _count_moves(start, rows, gpus)
    report = {
        "loads": arguments.loads,
        "steps": steps,
        "num_layers": layers,
        "idle_layers": int((~is_used).sum()),
        "num_experts": experts,
        "gpus": gpus,
        "nodes": arguments.nodes,
        "slots": slots,
        "before": balance_report.figures(solve(start, MoEExecMode.Reuse), counts, gpus),
        "after": balance_report.figures(after, counts, gpus),
        "moves": int(layer_moves.sum()),
        "moved_fraction": layer_moves.sum() / max(is_used.sum() * slots, 1),
        "layer_moves": layer_moves.tolist(),
        "layers": counts.layers,
        "physical_to_logical": rows.tolist(),
        "other_layers": other_layers,
    }
    if arguments.output:
        by_layer = dict(zip(counts.numbers, rows.tolist(), strict=True)) | other_layers
        text, written = layout_files.format_layout(runtime, by_layer, counts)
        write_output("layout", arguments.output, text.encode())
    if arguments.plot:
        balance_report.draw(report, counts, Path(arguments.loads).name, arguments.plot)
    if arguments.json:
        print(json.dumps(report))
        return
    balance_report.print_report(report, arguments.previous)
    if arguments.nodes > 1 and arguments.groups % arguments.nodes and arguments.worker != "decode":
        print("Experts may go to any node. To keep each group on one, give --groups.")
    if arguments.output:
        print(f"Wrote {arguments.output}, for layers {written[0]} to {written[-1]}.")
        print(_how_to_start(runtime, arguments.output, gpus, slots - experts))


def _read_previous(
    arguments: argparse.Namespace, counts: Counts
) -> tuple[NDArray[np.int64] | None, layout_files.Rows]:
    """The layout in use: for the layers of the loads, and for any others."""
    if not (path := arguments.previous):
        return None, {}
    with naming(path):
        if Path(path).is_file() and sglang_recorder.is_torch_file(Path(path)):
            raise ValueError(f"it is torch's: save its {layout_files.SGLANG_KEY} as JSON")
        rows, other_layers = layout_files.parse_layout(read_text(path), counts)
        if arguments.slots not in (None, slots := rows.shape[1]):
            raise ValueError(f"it has {slots} slots a layer, but --slots is {arguments.slots}")
    return rows, other_layers


def _runtime(arguments: argparse.Namespace) -> RuntimeType:
    suffix = Path(arguments.output or "").suffix
    name = arguments.runtime or ("trtllm" if suffix in (".yaml", ".yml") else "sglang")
    if name.lower() not in ("sglang", "trtllm", "tensorrt-llm"):
        hint = ". vLLM starts from no file: set MOEPLACE_BALANCE=1" if name == "vllm" else ""
        raise ValueError(f"--runtime must be sglang or trtllm, got {name!r}{hint}")
    return RuntimeType.from_str(name)


def _with_flags(message: str) -> str:
    """An error of `balance_experts`, in the command line's words."""
    message = re.sub(r"^(slots|nodes|groups|previous|max_moves)|\bgpus\b", r"--\g<0>", message)
    return message.replace("max_moves", "max-moves")


def _count_moves(old: NDArray[Any], new: NDArray[Any], gpus: int) -> NDArray[np.int64]:
    """By layer, the slots whose expert is new to their GPU."""
    # Each GPU of each layer gets a range of ids of its own.
    offsets = np.arange(old.size).reshape(old.shape) // (old.shape[1] // gpus) * old.shape[1]
    return np.asarray(np.isin(new + offsets, old + offsets, invert=True).sum(axis=1))


def _how_to_start(runtime: RuntimeType, path: str, gpus: int, spare: int) -> str:
    if runtime == RuntimeType.Trtllm:
        return "Name it in TensorRT-LLM's option moe_config.load_balancer."
    if not path.endswith(".json"):
        return "SGLang only reads it under a name that ends in .json."
    flags = ["--ep-size", gpus, "--ep-num-redundant-experts", spare, "--init-expert-location", path]
    return f"Start SGLang with:\n  {shlex.join(map(str, flags))}"
