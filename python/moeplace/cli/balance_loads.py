"""The loads that `moeplace balance` reads: counts in several formats, or a trace."""

import argparse
import warnings
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from moeplace import ModelProfile, Trace, WorkerType, _native, trtllm
from moeplace.cli import count_tables
from moeplace.cli.count_tables import Counts
from moeplace.cli.inputs import naming, read_text
from moeplace.sglang import recorder
from moeplace.traces import fitting, formats
from moeplace.traces.errors import ShapeError

MAX_WINDOWS, MIN_WINDOW_TOKENS = 16, 64
"""A trace becomes up to this many steps, of at least this many tokens."""


def read_loads(arguments: argparse.Namespace) -> Counts:
    """The counts, with the layers in order and numbered as far as is known."""
    model = ModelProfile.load(arguments.model) if arguments.model else None
    num_experts = arguments.num_experts or (model.num_experts if model else None)
    with naming(arguments.loads):
        counts = _read_counts(Path(arguments.loads), num_experts) or _read_trace(arguments, model)
        _, layers, experts = counts.values.shape
        if num_experts not in (None, experts):
            raise ValueError(f"its layers have {experts} experts, not {num_experts}")
        if counts.layers:
            counts.values = counts.values[:, np.argsort(counts.layers)]
            counts.layers = sorted(counts.layers)
        if model:
            _number_as(model, counts)
        elif arguments.num_layers:
            counts.model_layers = arguments.num_layers
            if layers == counts.model_layers and not counts.layers:
                counts.layers = list(range(layers))
            if (last := (counts.layers or [layers - 1])[-1]) >= arguments.num_layers:
                raise ValueError(f"it has layer {last}, but --num-layers is {arguments.num_layers}")
    return counts


def _read_counts(path: Path, num_experts: int | None) -> Counts | None:
    if path.is_dir() or path.match("rank*.safetensors") or path.name == "meta_info.json":
        path.stat()  # A misspelt name is an error, though its folder has statistics.
        return Counts(*trtllm.read_statistics(path if path.is_dir() else path.parent))
    if not path.is_file():
        return None  # A pipe can be read only once, so it must be a trace.
    if recorder.is_torch_file(path):
        return count_tables.with_all_layers(
            count_tables.from_array(recorder.read_logical_count(path))
        )
    with path.open("rb") as file:
        start = _native.decode_text(file.read(1 << 17))[0]
    if "\0" in start or not count_tables.looks_like_counts(start, num_experts):
        return None
    return count_tables.parse(read_text(str(path)), num_experts)


def _read_trace(arguments: argparse.Namespace, model: ModelProfile | None) -> Counts:
    """`Trace.load` would forget the layers' numbers, which the engines' files need."""
    given = fitting.Given(model, arguments.num_experts, arguments.num_layers, arguments.top_k)
    try:
        file = formats.read(arguments.loads, given.shape())
        recorded = file.experts
        num_experts = fitting.fit(file, given)
        trace = Trace(file.experts, num_experts, prefill=file.prefill)
    except ShapeError as error:
        raise ValueError(error.spelled(lambda name: "--" + name.replace("_", "-"))) from error
    except TypeError as error:
        raise ValueError(error) from error
    for notice in file.notices:
        warnings.warn(f"{arguments.loads}: {notice}", stacklevel=2)

    counts = Counts(_count(trace, arguments.worker), file.layer_numbers, file.model_layers)
    is_kept = recorded.max(axis=(0, 2)) != 0
    if len(is_kept) > is_kept.sum() == trace.num_layers:
        # Dense layers were dropped. An engine that records them records every layer.
        numbers = file.layer_numbers or range(len(is_kept))
        counts.layers = np.array(numbers)[is_kept].tolist()
        counts.model_layers = counts.model_layers or numbers[-1] + 1
    return counts


def _count(trace: Trace, worker: str) -> NDArray[np.int64]:
    """`[windows, layers, experts]`, of the tokens that this kind of worker runs."""
    ids = trace.experts
    if worker != WorkerType.Regular:
        ids = ids[trace.prefill == (worker == WorkerType.Prefill)]
    if not len(ids):
        raise ValueError(f"it has no tokens for a {worker} worker")
    windows = np.array_split(ids, min(max(len(ids) // MIN_WINDOW_TOKENS, 1), MAX_WINDOWS))
    counts = np.zeros((len(windows), trace.num_layers, trace.num_experts), np.int64)
    # A layer that names nothing but expert 0 is a dense one.
    for layer in np.flatnonzero(trace.experts.max(axis=(0, 2)) > 0):
        for at, window in enumerate(windows):
            routed = window[:, layer]
            counts[at, layer] = np.bincount(routed[routed >= 0], minlength=trace.num_experts)
    return counts


def _number_as(model: ModelProfile, counts: Counts) -> None:
    layers = counts.values.shape[1]
    counts.model_layers = model.num_layers
    if layers == len(model.moe_layers):
        counts.layers = model.moe_layers
    elif layers == model.num_layers:
        counts.layers = list(range(layers))
    elif not counts.layers or not set(counts.layers) >= set(model.moe_layers):
        raise ValueError(
            f"it has {layers} layers, but the model has {len(model.moe_layers)} with experts, of "
            f"{model.num_layers}: is it another model's?"
        )
