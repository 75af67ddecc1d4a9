"""The files of layouts that the engines start from."""

import json
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moeplace import RuntimeType
from moeplace.balancing import strict_json, trtllm
from moeplace.balancing.counts import MAX_LAYERS, Counts

SGLANG_KEY = "physical_to_logical_map"
_KEYS = SGLANG_KEY, "physical_to_logical", trtllm.ASSIGNMENTS

Rows = dict[int, list[int]]
"""By layer, the expert in each slot."""


def default_layout(layers: int, experts: int, slots: int) -> NDArray[np.int64]:
    """What vLLM and SGLang start with: the experts in order, and then the first ones again."""
    return np.tile(np.arange(slots) % experts, (layers, 1))


def format_layout(runtime: RuntimeType, rows: Rows, counts: Counts) -> tuple[str, list[int]]:
    """The text of an engine's file, and the layers that are in it."""
    _, layers, experts = counts.values.shape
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
    slots = len(rows[counts.numbers[0]])
    if runtime == RuntimeType.Trtllm:
        rows = {n: rows[n] for n in sorted(rows) if n not in counts.dense_layers}
        return trtllm.format_config(rows, slots), list(rows)
    # SGLang wants a row for every layer, dense ones too, and no other key.
    if (height := max(counts.model_layers or 0, max(rows) + 1)) > MAX_LAYERS:
        raise ValueError(f"the model would have {height:,} layers; the limit is {MAX_LAYERS:,}")
    if height > (counts.model_layers or height):
        warnings.warn(
            f"the file has {height} rows, as there is a layer {height - 1}, but the model has "
            f"{counts.model_layers} layers. SGLang may want none for multi-token prediction",
            stacklevel=2,
        )
    unused = default_layout(1, experts, slots)[0].tolist()
    table = [rows.get(number, unused) for number in range(height)]
    return json.dumps({SGLANG_KEY: table}) + "\n", list(range(height))


def parse_layout(text: str, counts: Counts) -> tuple[NDArray[np.int64], Rows]:
    """Reads either engine's file or the output of `--json`, and matches its layers to the loads'
    by their numbers. If `counts` has none, it is given those of the layout.

    Returns a row for each layer of the loads, and the layers that the loads do not have.
    """
    rows, is_numbered, key = _parse(text)
    if key == trtllm.ASSIGNMENTS:
        counts.dense_layers -= set(rows)  # It has only layers with experts.
    experts, used = counts.values.shape[2], counts.used_layers
    if counts.layers is None:
        if len(rows) == len(counts.numbers):
            counts.layers = sorted(rows) if is_numbered else None
        elif sorted(rows) == used:
            counts.as_whole_model().dense_layers = set(counts.numbers) - set(rows)
        else:
            raise ValueError(
                f"it has {len(rows)} layers, and the loads have {len(counts.numbers)} without "
                "numbers: give --model, or number them"
            )
    elif not is_numbered:
        with_experts = [number for number in counts.layers if number not in counts.dense_layers]
        for numbers in (counts.layers, with_experts):
            if len(rows) == len(numbers) != counts.model_layers:
                rows = dict(zip(numbers, rows.values(), strict=True))
    if missing := [number for number in counts.used_layers if number not in rows]:
        raise ValueError(
            f"it lacks layer {missing[0]}, which the loads have. It has layers {min(rows)} to "
            f"{max(rows)}, and both must number them as the model does"
        )
    slots = len(next(iter(rows.values())))
    rows = {
        n: row for n, row in rows.items() if n not in counts.dense_layers or _holds(row, experts)
    }
    for number, row in rows.items():
        if not _holds(row, experts):
            wrong = min(set(row) ^ set(range(experts)))
            cause = "has a slot for" if wrong in row else "has no slot for"
            raise ValueError(
                f"its layer {number} {cause} expert {wrong}, and the loads have {experts} experts"
            )
    unused = default_layout(1, experts, slots)[0].tolist()
    own = np.array([rows.pop(number, unused) for number in counts.numbers])
    if changed := [n for n, row in rows.items() if row != unused and n not in counts.dense_layers]:
        warnings.warn(
            f"the loads lack layers of --previous, which stay as they are: "
            f"{', '.join(map(str, sorted(changed)))}",
            stacklevel=2,
        )
    return own, rows


def _holds(row: list[int], experts: int) -> bool:
    return set(row) == set(range(experts))


def _parse(text: str) -> tuple[Rows, bool, str]:
    """The rows, whether the file numbers them (if not, they count from 0), and their key."""
    is_json = text.lstrip().startswith(("{", "["))
    data = strict_json.loads(text) if is_json else trtllm.parse_config(text)
    fields = trtllm.balancer_section(data) if isinstance(data, dict) else {_KEYS[1]: data}
    keys = [key for key in _KEYS if key in fields]
    if not keys or not isinstance(rows := fields[keys[0]], list | dict) or not rows:
        raise ValueError(
            f"it has neither {SGLANG_KEY} nor {trtllm.ASSIGNMENTS}, so it is no layout"
        )
    if any(fields[key] != rows for key in keys):
        raise ValueError(f"it has two layouts, under {keys[0]} and {keys[-1]}: remove one")
    labels: Any = fields.get("layers")
    if isinstance(rows, dict):
        labels, rows = list(rows), list(rows.values())
    is_numbered = isinstance(labels, list)
    if is_numbered and len(labels) != len(rows):
        raise ValueError(f"it numbers {len(labels)} layers, but has {len(rows)}")
    others = fields.get("other_layers")
    others = others if isinstance(others, dict) else {}
    numbers = strict_json.layer_numbers([*(labels if is_numbered else range(len(rows))), *others])
    rows = [*rows, *others.values()]
    if not all(_is_ids(row) and len(row) == len(rows[0]) for row in rows):
        raise ValueError("each layer must have a list of expert ids, all of one length")
    by_layer = {number: list(map(int, row)) for number, row in zip(numbers, rows, strict=True)}
    return by_layer, is_numbered or keys[0] == SGLANG_KEY, keys[0]


def _is_ids(row: Any) -> bool:
    return (
        isinstance(row, list)
        and bool(row)
        and all(type(expert) in (int, float) and expert % 1 == 0 for expert in row)
    )
