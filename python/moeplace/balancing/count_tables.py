"""Tables of how often each expert was used. The core reads CSV, and JSON records by way of it."""

import csv
import io
import json
import re
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moeplace import _native
from moeplace.balancing import strict_json
from moeplace.balancing.counts import Counts

# A log line above a table may start with a bracket too. Comments above JSON are refused as JSON.
_JSON = re.compile(r'(?:\s*(?:#|//|```).*+)*+\s*(\{\s*"|\[\s*[\[{])')
_KEYS = ("logical_count", "loads", "counts")
_LAYERS_KEY = re.compile(r"(moe_)?layers?(_?(ids?|idx|index|indices|num(ber)?s))?|index")
_START_BYTES = 1 << 17
_MAX_TOP_K = 16


def read(data: bytes, num_experts: int | None) -> Counts | None:
    """None if the file is no table of counts. It may be a trace."""
    if "\0" in (start := _native.decode_text(data[:_START_BYTES])[0]):
        return None
    if not _JSON.match(start):
        return _from_csv(data, num_experts, is_from_json=False)
    keys = list(dict.fromkeys(re.findall(r'"([^"]{1,40})"\s*:', start)))
    if any(key.startswith(("physical_to_logical", "initial_global")) for key in keys):
        raise ValueError("it is a layout, and has no loads: give it as --previous")
    is_by_layer = all(re.fullmatch(r"(?i)(layer[ _]?)?\d+", key) for key in keys)
    is_counted = is_by_layer or set(keys) & set(_KEYS) or _native.names_counts(keys)
    if "routed_experts" in keys or not is_counted:
        return None
    return _from_json(_native.decode_text(data)[0], num_experts)


def _from_csv(data: bytes, num_experts: int | None, *, is_from_json: bool) -> Counts | None:
    if (table := _native.read_counts(data, num_experts, is_from_json)) is None:
        return None
    for notice in table["notices"]:
        warnings.warn(notice, stacklevel=2)
    return Counts(table["values"], table["layers"])


def _from_json(text: str, num_experts: int | None) -> Counts | None:
    try:
        data = strict_json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise
        data = [strict_json.loads(line) for line in text.splitlines() if line.strip()]
    key = layers = None
    if isinstance(data, dict) and (key := _only_key(data, _KEYS, "counts")):
        lists = {name: value for name, value in data.items() if isinstance(value, list)}
        names = tuple(filter(_LAYERS_KEY.fullmatch, lists))
        data, layers = data[key], lists.get(_only_key(lists, names, "layers' numbers"))
    if isinstance(data, dict):
        return _from_layers(data, num_experts)
    if isinstance(data, list) and data and all(isinstance(record, dict) for record in data):
        return _from_records(data, num_experts)
    counts = Counts.from_array(data)
    if layers is not None:
        return counts.numbered(strict_json.layer_numbers(layers))
    if not key and num_experts != counts.values.shape[2] and _may_be_ids(np.asarray(data)):
        otherwise = "" if num_experts else "; if they are counts, give --num-experts"
        raise ValueError(f"its lists look like routed ids: save those as .npy{otherwise}")
    if not key and np.ndim(data) == 2 and (counts.values >= 0).all():
        _from_rows(data, num_experts)  # It refuses a column that may hold the layers' numbers.
    return counts.as_whole_model() if key == "logical_count" else counts


def _only_key(data: dict[str, Any], keys: tuple[str, ...], what: str) -> str:
    """The one of `keys` that `data` has, or an empty string."""
    match [key for key in keys if key in data]:
        case [first, second, *_]:
            raise ValueError(
                f"both its keys {first!r} and {second!r} may hold the {what}: remove one"
            )
        case found:
            return "".join(found)


def _from_layers(by_layer: dict[str, Any], num_experts: int | None) -> Counts | None:
    """Each layer has a list of counts, or an object of them by expert."""
    layers, rows = strict_json.layer_numbers(by_layer), list(by_layer.values())
    if rows and all(isinstance(row, dict) for row in rows):
        records = [
            {"layer": layer, "expert": expert, "count": count}
            for layer, row in zip(layers, rows, strict=True)
            for expert, count in (row or {0: 0}).items()
        ]
        return _from_records(records, num_experts)
    if (counts := Counts.from_array(rows)).values.shape[:2] != (1, len(layers)) or np.ndim(
        rows
    ) > 2:
        raise ValueError("each layer must have one flat list of counts")
    return counts.numbered(layers)


def _from_records(records: list[dict[str, Any]], num_experts: int | None) -> Counts | None:
    records = list(map(_spread, records))
    names = list(dict.fromkeys(name for record in records for name in record))
    rows = ([record.get(name) for name in names] for record in records)
    return _from_rows([names, *rows], num_experts)


def _from_rows(rows: list[list[Any]], num_experts: int | None) -> Counts | None:
    csv.writer(table := io.StringIO()).writerows(map(_cell, row) for row in rows)
    return _from_csv(table.getvalue().encode(errors="replace"), num_experts, is_from_json=True)


def _spread(record: dict[str, Any]) -> dict[str, Any]:
    """Turns a layer's list of counts into a field for each expert."""
    counts = record.get(_only_key(record, _KEYS, "counts"))
    if not isinstance(counts, list):
        return record
    if any(isinstance(count, list) for count in counts):
        raise ValueError(
            "it has several recordings: give one, or one list of [steps, layers, experts]"
        )
    others = {name: value for name, value in record.items() if value is not counts}
    return others | {str(expert): count for expert, count in enumerate(counts)}


def _cell(value: object) -> str:
    """A JSON value on one line, which is taken for neither a comment nor a group of thousands."""
    if isinstance(value, float):
        return f"{value:.17e}"
    return " ".join(str(value).lstrip("#{").split())


def _may_be_ids(array: NDArray[Any]) -> bool:
    """Whether it could be `[tokens, layers, top_k]`: short rows, with no id twice."""
    is_small = array.ndim == 3 and array.shape[2] <= _MAX_TOP_K and 0 < array.max() < 1024
    if not is_small or array.dtype.kind == "f":
        return False
    return bool(np.diff(np.sort(array[array.any(axis=2)])).all())
