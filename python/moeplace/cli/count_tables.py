"""Tables of how often each expert was used, as CSV or JSON."""

import csv
import json
import math
import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_COUNTS = 1 << 27
_COLUMNS = {
    "step": r"step|iter|iteration|window|forwardpass(id)?",
    "layer": r"layer(id|idx|index)?",
    "expert": r"(logical)?expert(id|idx|index)?",
    "count": r"(token|logical|expert)?(counts?|loads?)|(n|num)?tokens|hits|activations|freq(uency)?",
}
_KEYS = ("logical_count", "loads", "counts")
_NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?|nan|inf", re.IGNORECASE)

Row = tuple[int, list[str]]
"""A line's number, and its cells."""


@dataclass
class Counts:
    """`values` is `[steps, layers, experts]`."""

    values: NDArray[Any]
    layers: list[int] | None
    """The model's number for each layer, if the file gives them."""
    model_layers: int | None = None
    """How many layers the model has, dense ones included, if the file says."""


def from_array(values: Any, layers: list[int] | None = None) -> Counts:
    try:
        array = np.asarray(values)
    except ValueError:
        raise ValueError("its rows of counts have different lengths") from None
    if array.ndim not in (2, 3) or not array.size or array.dtype.kind not in "iuf":
        raise ValueError(
            "its counts must be numbers, [layers, experts] or [steps, layers, experts]"
        )
    return Counts(array.reshape(-1, *array.shape[-2:]), layers)


def looks_like_counts(start: str) -> bool:
    """Whether a file that begins with this text may be a table of counts, and not a trace."""
    if start.lstrip().startswith(("{", "[")):
        keys = re.findall(r'"([^"]{1,40})"\s*:', start)
        is_by_layer = all(re.fullmatch(r"(layer_?)?\d+", key) for key in keys)
        return is_by_layer or bool(set(keys) & set(_KEYS)) or _is_long(_find_columns(keys))
    return _find_table(start.splitlines()) is not None


def parse(text: str, num_experts: int | None) -> Counts | None:
    """None if it turns out to be a trace."""
    if text.lstrip().startswith(("{", "[")):
        return _from_json(text, num_experts)
    lines = text.splitlines()
    if not (found := _find_table(lines)):
        return None
    first, delimiter = found
    (_, header), *rows = table = list(_rows(lines, first, delimiter))
    rows = [row for row in rows if row[1] != header or _NUMBER.fullmatch(header[0])]
    for line, cells in rows:
        if len(cells) != len(header):
            raise ValueError(f"line {line} has {len(cells)} cells, not {len(header)}")
    if _is_long(columns := _find_columns(header)):
        return _from_long(rows, columns, num_experts)
    return _from_wide(header, rows, table[0])


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def _find_columns(names: list[str]) -> dict[str, int]:
    return {
        role: at
        for role, pattern in _COLUMNS.items()
        for at, name in enumerate(names)
        if re.fullmatch(pattern, _plain(name))
    }


def _is_long(columns: dict[str, int]) -> bool:
    """Whether the table has a row for each layer and expert."""
    return columns.keys() >= {"layer", "expert", "count"}


def _names_experts(cells: list[str]) -> bool:
    """Whether these are the headings 0, 1, 2... or expert_0, expert_1..."""
    numbers = [re.sub(r"^(expert|e)", "", _plain(cell)) for cell in cells]
    return len(cells) > 1 and numbers == [str(number) for number in range(len(cells))]


def _rows(lines: list[str], first: int, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(lines[first:], delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            while cells and not cells[-1]:
                cells.pop()
            if cells and not cells[0].startswith("#"):
                yield first + reader.line_num, cells
    except csv.Error as error:
        raise ValueError(f"line {first + reader.line_num}: {error}") from error


def _find_table(lines: list[str]) -> tuple[int, str] | None:
    """The index of a table's first line, and its delimiter. Titles may come before it."""
    for index, line in enumerate(lines[:50]):
        for delimiter in ";\t|, ":
            for _, cells in _rows([line[:100_000]], 0, delimiter):
                columns = _find_columns(cells)
                has_labels = not cells[0] or columns.get("layer") == 0
                is_wide = _names_experts(cells[has_labels:])
                is_bare = len(cells) > 1 and all(map(_NUMBER.fullmatch, cells))
                if _is_long(columns) or is_wide or is_bare:
                    return index, delimiter
                if "layer" in columns and len(cells) > 1 and delimiter != " ":
                    return None  # The header of a trace.
    return None


def _numbers(cells: Iterable[tuple[int, str]], what: str) -> NDArray[np.float64]:
    """A column of numbers, from pairs of a line and a cell, as spreadsheets write them too."""
    lines, texts = zip(*cells, strict=True)
    # Were the mark a decimal one, all cells would have three decimals, and only the scale would be off.
    has_thousands = all(re.fullmatch(r"0|[1-9]\d{0,2}([.,'\s]\d{3})*", text) for text in texts)
    numbers = []
    for line, text in zip(lines, texts, strict=True):
        plain = re.sub(r"\D", "", text) if has_thousands else text.replace(",", ".")
        try:
            numbers.append(float(plain))
        except ValueError:
            raise ValueError(f"line {line}: the {what} is {text!r}, not a number") from None
        if not 0 <= numbers[-1] < math.inf:
            raise ValueError(f"line {line}: the {what} must be finite and not negative, got {text}")
    return np.array(numbers)


def _indices(rows: list[Row], column: int, what: str) -> NDArray[np.int64]:
    cells = [(line, re.sub(f"(?i)^{what}[ _]?", "", row[column])) for line, row in rows]
    numbers = _numbers(cells, what)
    for at in np.flatnonzero((numbers % 1 != 0) | (numbers > 2**53))[:1]:
        raise ValueError(f"line {cells[at][0]}: the {what} is {cells[at][1]!r}, not a whole number")
    return numbers.astype(np.int64)


def _from_long(rows: list[Row], columns: dict[str, int], num_experts: int | None) -> Counts:
    """Rows with the same step, layer and expert are added, as those of several ranks must be."""
    if not rows:
        raise ValueError("it has a header but no rows")
    expert = _indices(rows, columns["expert"], "expert")
    layers, layer = np.unique(_indices(rows, columns["layer"], "layer"), return_inverse=True)
    step = np.zeros(len(rows), np.int64)
    if "step" in columns:
        step = np.unique(_indices(rows, columns["step"], "step"), return_inverse=True)[1]
    shape = int(step.max()) + 1, len(layers), max(int(expert.max()) + 1, num_experts or 0)
    if math.prod(shape) > MAX_COUNTS:
        raise ValueError(f"it describes {math.prod(shape):,} counts; the limit is {MAX_COUNTS:,}")
    values = np.zeros(shape)
    counts = _numbers(((line, cells[columns["count"]]) for line, cells in rows), "count")
    np.add.at(values, (step, layer, expert), counts)
    if not num_experts and len(set(zip(layer, expert, strict=True))) < shape[1] * shape[2]:
        warnings.warn(
            f"some experts have no row, and count as unused. If a layer has more than {shape[2]} "
            "experts, give --num-experts",
            stacklevel=2,
        )
    return Counts(values, layers.tolist())


def _from_wide(header: list[str], rows: list[Row], first: Row) -> Counts | None:
    """A row for each layer, and a column for each expert."""
    layers = None
    if _names_experts(header[1:]) and not _NUMBER.fullmatch(header[0]) and rows:
        layers = _indices(rows, 0, "layer").tolist()
        if len(set(layers)) < len(layers):
            return None  # A row for each token and layer, with a column for each routed expert.
        rows = [(line, cells[1:]) for line, cells in rows]
    elif not _names_experts(header):
        rows = [first, *rows]
    if not rows:
        raise ValueError("it has a header but no rows")
    counts = _numbers(((line, cell) for line, cells in rows for cell in cells), "count")
    return from_array(counts.reshape(len(rows), -1), layers)


def _from_json(text: str, num_experts: int | None) -> Counts | None:
    try:
        data = json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise
        data = [json.loads(line) for line in text.splitlines() if line.strip()]
    key = next((key for key in _KEYS if isinstance(data, dict) and key in data), None)
    data = data[key] if key else data
    if isinstance(data, dict):
        return _from_layers(data, num_experts)
    if isinstance(data, list) and data and all(isinstance(record, dict) for record in data):
        if not _is_long(columns := _find_columns(names := list(data[0]))):
            return None
        rows = [(at, [_cell(row.get(name)) for name in names]) for at, row in enumerate(data, 1)]
        return _from_long(rows, columns, num_experts)
    counts = from_array(data)
    if key == "logical_count":
        return with_all_layers(counts)
    if not key and not num_experts and _may_be_ids(np.asarray(data)):
        raise ValueError("its lists look like routed ids. If they are counts, give --num-experts")
    return counts


def with_all_layers(counts: Counts) -> Counts:
    """For counts that are known to have every layer of the model, as SGLang's do."""
    layers = counts.values.shape[1]
    return Counts(counts.values, list(range(layers)), layers)


def _cell(value: object) -> str:
    """A JSON value, in a form that cannot be taken for a number with a thousands mark."""
    return f"{value:.17e}" if isinstance(value, float) else str(value)


def _from_layers(by_layer: dict[str, Any], num_experts: int | None) -> Counts:
    """Each layer has a list of counts, or an object of them by expert."""
    if all(isinstance(counts, dict) for counts in by_layer.values()):
        cells = ([layer, e, _cell(n)] for layer, row in by_layer.items() for e, n in row.items())
        columns = {"layer": 0, "expert": 1, "count": 2}
        return _from_long(list(enumerate(cells, 1)), columns, num_experts)
    layers = _indices([(at, [name]) for at, name in enumerate(by_layer, 1)], 0, "layer")
    counts = from_array(list(by_layer.values()), layers.tolist())
    if counts.values.shape[:2] != (1, len(set(layers))):
        raise ValueError("each layer must come once, with one flat list of counts")
    return counts


def _may_be_ids(array: NDArray[Any]) -> bool:
    """Whether it could be `[tokens, layers, top_k]`: short rows, with no id twice."""
    if array.ndim != 3 or array.dtype.kind == "f" or array.shape[2] > 16 or array.max() >= 1024:
        return False
    return bool(np.diff(np.sort(array[array.any(axis=2)])).all())
