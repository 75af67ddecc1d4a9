"""CSV, with a row per token and layer or a row per routed expert."""

import csv
import io
import operator
import re
from array import array
from collections import Counter
from itertools import islice

import numpy as np

from moeplace.traces.formats.columns import Columns
from moeplace.traces.formats.recording import Recording, padding, prompts_as_steps

_NUM_EXPERTS = re.compile(r"\b(?:n_experts?|num_experts)\s*[=:]\s*(\d+)", re.IGNORECASE)
_LIST_ITEM = re.compile(r"[^\s,;|\[\]()]+")
_MEANS_PREFILL = {
    "phase": {"0": True, "prefill": True, "prompt": True, "1": False, "decode": False},
    "prefill": {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False},
}


def read(text: str) -> Recording:
    """Lines above the header are skipped, though they may say `n_expert=128`."""
    lines, num_experts = io.StringIO(text, newline=None), None
    for skipped, line in enumerate(islice(lines, 10_000), 1):
        if columns := Columns.from_header(line[:10_000]):
            table = _Table(columns)
            table.read(lines, skipped)
            return table.recording(num_experts)
        if found := _NUM_EXPERTS.search(line):
            num_experts = int(found[1])
    raise ValueError(
        "it is not an .npz, .npy, MCT1 or JSON trace, nor CSV with a header that names "
        "the columns layer and expert"
    )


def _whole(cell: str, what: str) -> int:
    """Spreadsheets may write 7 as 7.0 or 7,00."""
    try:
        return int(cell if cell.isdigit() else re.sub(r"[.,]0{0,2}$", "", cell.strip()))
    except ValueError:
        raise ValueError(f"{what} is {cell!r}, not a whole number") from None


class _Table:
    """Collects rows into tokens, which keep the order of their first rows."""

    def __init__(self, columns: Columns) -> None:
        self.columns = columns
        self.tokens: dict[tuple[tuple[str, int, int, bool], int], int] = {}
        """By (request, step, token, is prefill), and how often those labels were used before."""
        self.repeats = Counter[tuple[object, int, str]]()
        self.entries = array("q")
        """Token, layer and id of each routed expert."""
        self.last: tuple[object, int, int] = (None, 0, 0)
        """The labels, layer and token of the row before."""

    def read(self, lines: io.StringIO, skipped: int) -> None:
        rows = csv.reader(lines, delimiter=self.columns.delimiter, skipinitialspace=True)
        try:
            for row in rows:
                if "".join(row).strip() and not row[0].startswith("#"):
                    self._add(row)
        except (ValueError, OverflowError, csv.Error) as error:
            raise ValueError(f"line {skipped + rows.line_num}: {error}") from error

    def _add(self, row: list[str]) -> None:
        columns = self.columns
        if len(row) < columns.width:
            raise ValueError(f"it has {len(row)} of {columns.width} columns: is the file cut?")
        cells = {role: row[at].strip() for role, at in columns.named.items()}
        if not cells["layer"].isdigit() and Columns.from_header(columns.delimiter.join(row)):
            return  # The header again, where two files were joined.
        layer = _whole(cells["layer"], "layer")
        step, number = (_whole(cells.get(role, "0"), role) for role in ("step", "token"))
        labels = (cells.get("request", ""), step, number, self._is_prefill(cells))

        last_labels, last_layer, token = self.last
        # Without a rank, only being neighbours shows that two rows belong to one routing.
        if not (
            columns.is_row_per_expert
            and "rank" not in cells
            and (labels, layer) == (last_labels, last_layer)
        ):
            # Labels come again where a count restarts, or where a step has several tokens.
            seen = (labels, layer, cells.get("rank", "") if columns.is_row_per_expert else "")
            token = self.tokens.setdefault((labels, self.repeats[seen]), len(self.tokens))
            self.repeats[seen] += 1
        self.last = labels, layer, token

        items = [row[at] for at in columns.experts if row[at].strip()]
        if not columns.is_row_per_expert and len(columns.experts) == 1:
            is_last = columns.experts[0] == columns.width - 1
            items = _LIST_ITEM.findall(" ".join(items + (row[columns.width :] if is_last else [])))
        if not items:
            raise ValueError("it names no expert")
        for item in items:
            expert = _whole(item, "an expert")
            if not -1 <= expert < 2**31 or layer < 0:
                raise ValueError(f"expert {expert} of layer {layer} is out of range")
            self.entries.extend((token, layer, expert))

    @staticmethod
    def _is_prefill(cells: dict[str, str]) -> bool:
        for role, meanings in _MEANS_PREFILL.items():
            if role in cells:
                word = re.sub(r"[.,]0+$", "", cells[role].lower())
                if word not in meanings:
                    raise ValueError(f"{role} is {cells[role]!r}, not one of {', '.join(meanings)}")
                return meanings[word]
        return False

    def recording(self, num_experts: int | None) -> Recording:
        if not self.entries:
            raise ValueError("it has a header but no rows")
        token, layer, expert = np.frombuffer(self.entries, np.int64).reshape(-1, 3).T
        layers, layer = np.unique(layer, return_inverse=True)
        order = np.argsort(token * len(layers) + layer, kind="stable")
        cell = (token * len(layers) + layer)[order]
        rank = np.arange(len(cell)) - np.searchsorted(cell, cell)
        experts = padding(len(self.tokens), len(layers), int(rank.max()) + 1)
        experts[token[order], layer[order], rank] = expert[order]

        requests, steps, _, flags = zip(*(labels for labels, _ in self.tokens), strict=True)
        request, prefill = np.unique(requests, return_inverse=True)[1], np.array(flags)
        sizes = np.bincount(token)
        if (
            len(sizes) > 1
            and not prefill[-1]
            and sizes[-1] < sizes[:-1][~prefill[:-1]].min(initial=sizes[-2])
        ):
            raise ValueError("it is cut short: its last token has fewer ids than any other")
        step = prompts_as_steps(request, prefill)
        if "step" in self.columns.named:
            # A step's tokens ran together. Where it only numbers tokens, a prompt is still one.
            starts = np.array([True, *map(operator.ne, steps, steps[1:])])
            if not starts.all():
                step = np.cumsum(starts) - 1
        known = "request" in self.columns.named
        return Recording(experts, num_experts, step, request if known else None, prefill)
