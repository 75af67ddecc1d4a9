"""Tables of how often each expert was used, as CSV or JSON."""

import csv
import json
import math
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moeplace._native import known_columns

MAX_COUNTS = 1 << 27
MAX_TOP_K = 16
"""A row with more columns of experts than this holds counts, and not a token's routed ids."""
_COLUMNS = {
    "step": r"(step|iter|iteration|window|forwardpass)(id|idx|index)?",
    "layer": r"(moe)?layer(id|idx|index|num)?",
    "expert": r"(logical)?expert(id|idx|index)?",
    "count": r"(total|n|num)?(token|logical|expert)?(counts?|loads?|tokens|hits|activations)"
    r"|freq(uency)?|n|total|usage",
    "token": r"tok(en)?(id|idx|index|pos)?|pos(ition)?",
}
# A log line above a table may start with a bracket too.
_JSON = re.compile(r'\s*(\{\s*"|\[\s*[\[{])')
_DELIMITERS = ";\t|, "
# A spreadsheet's error, such as #DIV/0!, is no comment.
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]|N/A)|```")
_KEYS = ("logical_count", "loads", "counts")
_NUMBER = re.compile(r"[-+]?[\d.,'\u2019\xa0\u202f]+(e[-+]?\d+)?|nan|inf", re.IGNORECASE)
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,'\u2019\s])\d{3}(\1\d{3})*")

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

    @property
    def is_used(self) -> NDArray[np.bool_]:
        """By layer, whether it has any load. A dense layer has none."""
        return np.asarray(self.values.any(axis=(0, 2)))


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


def looks_like_counts(start: str, num_experts: int | None) -> bool:
    """Whether a file that begins with this text may be a table of counts, and not a trace."""
    if _JSON.match(start):
        keys = re.findall(r'"([^"]{1,40})"\s*:', start)
        if "routed_experts" in keys:
            return False
        is_by_layer = all(re.fullmatch(r"(layer_?)?\d+", key) for key in keys)
        return is_by_layer or bool(set(keys) & set(_KEYS)) or _is_long(_find_columns(keys))
    return _find_table(start.splitlines(), num_experts) is not None


def parse(text: str, num_experts: int | None) -> Counts | None:
    """None if it turns out to be a trace."""
    if _JSON.match(text):
        return _from_json(text, num_experts)
    lines = text.splitlines()
    if not (found := _find_table(lines, num_experts)):
        return None
    first, delimiter = found
    lines[first] = lines[first].lstrip("# ")  # numpy writes a header as a comment.
    (_, header), *rows = table = list(_rows(lines, first, delimiter))
    rows = [row for row in rows if row[1] != header or _NUMBER.fullmatch(header[0])]
    for line, cells in rows:
        if len(cells) != len(header):
            raise ValueError(f"line {line} has {len(cells)} cells, not {len(header)}")
    if _is_long(columns := _find_columns(header)):
        return _from_long(rows, columns, num_experts)
    if experts := _expert_columns(header):
        return _from_wide(header, experts, rows)
    counts = _matrix(table)
    rises = np.diff(counts[:, 0])
    if len(rises) > 2 and rises.any() and np.isin(rises, (0, 1)).all():
        raise ValueError("its first column looks like the layers' numbers: give it a header")
    return from_array(counts)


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
    """Whether the table has a row for each layer and expert. A trace has rows for each token."""
    return columns.keys() >= {"layer", "expert", "count"} and "token" not in columns


def _expert_columns(names: list[str]) -> list[int]:
    """By expert, its column, if the headings are 0, 1, 2... or expert_0, expert_1..."""
    found = [re.fullmatch(r"(?:expert|e)?(\d{1,5})", _plain(name)) for name in names]
    numbered = [(int(match[1]), at) for at, match in enumerate(found) if match]
    if _layer_column(names) is not None:
        numbered.sort()
    elif len(numbered) < len(names):
        return []
    is_wide = len(numbered) > 1 and all(n == expert for n, (expert, _) in enumerate(numbered))
    return [at for _, at in numbered] if is_wide else []


def _layer_column(names: list[str]) -> int | None:
    """pandas gives its index no heading."""
    return _find_columns(names).get("layer", None if names[0] else 0)


def _rows(lines: list[str], first: int, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(lines[first:], delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            while cells and not cells[-1]:
                cells.pop()
            if cells and not _COMMENT.match(cells[0]):
                yield first + reader.line_num, cells
    except csv.Error as error:
        raise ValueError(f"line {first + reader.line_num}: {error}") from error


def _cells(line: str, delimiter: str) -> list[str]:
    rows = _rows([line[:100_000].lstrip("# ")], 0, delimiter)
    return next((cells for _, cells in rows), [])


def _find_table(lines: list[str], num_experts: int | None) -> tuple[int, str] | None:
    """The index of a table's first line, and its delimiter. Titles may come before it."""
    for index, delimiter in product(range(min(len(lines), 50)), _DELIMITERS):
        if len(cells := _cells(lines[index], delimiter)) < 2:
            continue
        columns = _find_columns(cells)
        if _is_long(columns):
            return index, delimiter
        if experts := _expert_columns(cells):
            # A trace may have a row for each token and layer, and a column for each routed expert.
            may_be_top_k = num_experts != len(experts) <= MAX_TOP_K
            is_trace = may_be_top_k and _repeats_layers(cells, lines[index + 1 :][:999], delimiter)
            return None if is_trace else (index, delimiter)
        if "layer" in columns and delimiter != " ":
            return None
        if all(map(_NUMBER.fullmatch, cells)) and not _COMMENT.match(lines[index]):
            if any(known_columns(_cells(*pair)) for pair in product(lines[:index], _DELIMITERS)):
                return None
            if index and len(_cells(lines[index - 1], delimiter)) == len(cells):
                raise ValueError(
                    f"line {index} is neither numbers nor a header with layer, expert and count"
                )
            return index, delimiter
    return None


def _repeats_layers(header: list[str], lines: list[str], delimiter: str) -> bool:
    if (column := _layer_column(header)) is None:
        return False
    rows = (_cells(line, delimiter) for line in lines)
    layers = [cells[column] for cells in rows if len(cells) >= len(header) and cells != header]
    return len(set(layers)) < len(layers)


def _numbers(cells: Iterable[tuple[int, str]], what: str) -> NDArray[np.float64]:
    """A column of numbers, from pairs of a line and a cell, as spreadsheets write them too."""
    lines, texts = zip(*cells, strict=True)
    decimal_mark = _decimal_mark(texts)
    numbers = []
    for line, text in zip(lines, texts, strict=True):
        whole, _, fraction = text.partition(decimal_mark)
        if _GROUPED.fullmatch(whole):
            whole = re.sub(r"\D", "", whole)
        try:
            numbers.append(float(f"{whole}.{fraction}" if fraction else whole))
        except ValueError:
            raise ValueError(f"line {line}: the {what} is {text!r}, not a number") from None
        if not 0 <= numbers[-1] < math.inf:
            raise ValueError(f"line {line}: the {what} must be finite and not negative, got {text}")
    return np.array(numbers)


def _decimal_mark(texts: Sequence[str]) -> str:
    """The last mark of the first number that is not whole, such as 0,5 or 1,234.5.

    If each mark has three digits after it, it separates thousands: were it a decimal one, every
    number would have it, and only the scale would be off.
    """
    for text in texts:
        if (marks := re.findall("[.,]", text)) and not _GROUPED.fullmatch(text):
            return str(marks[-1])
    return "\0"


def _indices(rows: list[Row], column: int, what: str) -> NDArray[np.int64]:
    cells = [(line, re.sub(f"(?i)^{what}[ _]?", "", row[column])) for line, row in rows]
    if what == "layer":  # No model has thousands, so 3.000 is 3.
        cells = [(line, re.sub(r"[.,]0+$", "", text)) for line, text in cells]
    numbers = _numbers(cells, what)
    for at in np.flatnonzero((numbers % 1 != 0) | (numbers > 2**53))[:1]:
        raise ValueError(f"line {cells[at][0]}: the {what} is {cells[at][1]!r}, not a whole number")
    return numbers.astype(np.int64)


def _from_long(rows: list[Row], columns: dict[str, int], num_experts: int | None) -> Counts:
    """A row for each layer and expert."""
    if not rows:
        raise ValueError("it has a header but no rows")
    experts = _indices(rows, columns["expert"], "expert")
    width = max(int(experts.max()) + 1, num_experts or 0)
    numbers = _numbers(((line, cells[columns["count"]]) for line, cells in rows), "count")
    counts = _add_up(rows, columns, width, experts, numbers)
    listed = {(cells[columns["layer"]], cells[columns["expert"]]) for _, cells in rows}
    if not num_experts and len(listed) < counts.values[0].size:
        warnings.warn(
            f"some experts have no row, and count as unused. If a layer has more than {width} "
            "experts, give --num-experts",
            stacklevel=2,
        )
    return counts


def _from_wide(header: list[str], experts: list[int], rows: list[Row]) -> Counts:
    """A row for each layer. `experts` has the column of each expert."""
    if not rows:
        raise ValueError("it has a header but no rows")
    counts = _matrix([(line, [cells[at] for at in experts]) for line, cells in rows])
    if (layer := _layer_column(header)) is None:
        return from_array(counts)
    columns = _find_columns(header) | {"layer": layer}
    return _add_up(rows, columns, len(experts), slice(None), counts)


def _matrix(rows: list[Row]) -> NDArray[np.float64]:
    counts = _numbers(((line, cell) for line, cells in rows for cell in cells), "count")
    return counts.reshape(len(rows), -1)


def _add_up(
    rows: list[Row], columns: dict[str, int], width: int, experts: Any, counts: NDArray[np.float64]
) -> Counts:
    """Rows with the same step and layer are added, as those of several ranks must be."""
    layers, layer = np.unique(_indices(rows, columns["layer"], "layer"), return_inverse=True)
    step = np.zeros(len(rows), np.int64)
    if "step" in columns:
        step = np.unique(_indices(rows, columns["step"], "step"), return_inverse=True)[1]
    shape = int(step.max()) + 1, len(layers), width
    if math.prod(shape) > MAX_COUNTS:
        raise ValueError(f"it describes {math.prod(shape):,} counts; the limit is {MAX_COUNTS:,}")
    values = np.zeros(shape)
    np.add.at(values, (step, layer, experts), counts)
    return Counts(values, layers.tolist())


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
    if (
        array.ndim != 3
        or array.dtype.kind == "f"
        or array.shape[2] > MAX_TOP_K
        or array.max() >= 1024
    ):
        return False
    return bool(np.diff(np.sort(array[array.any(axis=2)])).all())
