"""The files of layouts that the engines start from."""

import json
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moeplace import RuntimeType, trtllm
from moeplace._native import write_output
from moeplace.cli.count_tables import Counts
from moeplace.cli.inputs import naming, read_text

SGLANG_KEY = "physical_to_logical_map"
MAX_LAYERS = 4096


def default_layout(layers: int, experts: int, slots: int) -> NDArray[np.int64]:
    """What vLLM and SGLang start with: the experts in order, and then the first ones again."""
    return np.tile(np.arange(slots) % experts, (layers, 1))


def write_layout(path: str, runtime: RuntimeType, rows: NDArray[Any], counts: Counts) -> None:
    """`rows` has a row of slots for each layer of `counts`."""
    _, layers, experts = counts.values.shape
    numbers = counts.layers or list(range(layers))
    if counts.layers is None and (counts.model_layers or layers) != layers:
        raise ValueError(
            f"the loads have {layers} of {counts.model_layers} layers, and do not say which: "
            "give --model"
        )
    if counts.layers is None:
        warnings.warn(
            f"the loads do not number their layers, so they are written as 0 to {layers - 1}. If "
            "the model has dense layers too, give --model",
            stacklevel=2,
        )
    by_layer = dict(zip(numbers, rows.tolist(), strict=True))
    if runtime == RuntimeType.Trtllm:
        is_dense = ~counts.is_used & counts.values.any()
        for at in np.flatnonzero(is_dense):
            del by_layer[numbers[at]]
        text = trtllm.format_config(by_layer, rows.shape[1])
    else:
        # SGLang wants a row for every layer, dense ones too, and no other key.
        if (height := counts.model_layers or numbers[-1] + 1) > MAX_LAYERS:
            raise ValueError(f"the model would have {height:,} layers; the limit is {MAX_LAYERS:,}")
        unused = default_layout(1, experts, rows.shape[1])[0].tolist()
        text = json.dumps({SGLANG_KEY: [by_layer.get(n, unused) for n in range(height)]}) + "\n"
    write_output("layout", path, text.encode())


def read_layout(path: str, counts: Counts) -> NDArray[np.int64]:
    """A row of slots for each layer of `counts`, from either engine's file or from `--json`."""
    _, layers, experts = counts.values.shape
    with naming(path):
        by_layer = _parse(read_text(path))
        numbers = counts.layers or list(range(layers))
        is_idle = ~counts.is_used
        if len(by_layer) == layers:
            numbers = sorted(by_layer) if not counts.layers or 0 in by_layer else numbers
        elif not counts.layers:
            raise ValueError(f"it has {len(by_layer)} layers, and the loads {layers}: give --model")
        if missing := [
            n for n, idle in zip(numbers, is_idle, strict=True) if n not in by_layer and not idle
        ]:
            raise ValueError(f"it lacks layer {missing[0]}, which the loads have")
        unused = default_layout(1, experts, len(next(iter(by_layer.values()))))[0]
        return np.array([by_layer.get(number, unused) for number in numbers])


def _parse(text: str) -> dict[int, NDArray[np.int64]]:
    if text.lstrip().startswith(("{", "[")):
        rows = data = json.loads(text)
        if isinstance(data, dict):
            keys = SGLANG_KEY, "physical_to_logical", trtllm.ASSIGNMENTS
            rows = next((data[key] for key in keys if key in data), None)
            if isinstance(rows, list) and isinstance(data.get("layers"), list):
                rows = dict(zip(map(str, data["layers"]), rows, strict=True))
    else:
        rows = trtllm.parse_config(text)
    if not isinstance(rows, list | dict) or not rows:
        raise ValueError(f"it has neither {SGLANG_KEY} nor {trtllm.ASSIGNMENTS}")
    rows = rows if isinstance(rows, dict) else dict(enumerate(rows))
    values = list(rows.values())
    is_table = all(isinstance(row, list) and len(row) == len(values[0]) for row in values)
    if not is_table or (array := np.array(values)).dtype.kind != "i" or array.ndim != 2:
        raise ValueError("each layer must have a list of expert ids, all of one length")
    return {int(str(layer)): row for layer, row in zip(rows, array, strict=True)}
