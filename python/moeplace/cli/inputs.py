"""Reading the files that several commands take."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from moeplace import RunRecord, Trace


@contextmanager
def naming(path: str) -> Iterator[None]:
    """Adds a file's name to what is wrong with it."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def load_trace(path: str, **keywords: Any) -> Trace:
    """A trace that is worth replaying. The keywords are those of `Trace.load`."""
    trace = Trace.load(path, **keywords)
    with naming(path):
        if trace.prefill.all():
            raise ValueError("it has no decode tokens, and only those are counted")
        if trace.num_experts > 1 and trace.experts.max() <= 0:
            raise ValueError("every id is zero or padding: nothing was captured")
    return trace


def read_run_records(path: str) -> list[RunRecord]:
    """From JSON values one after another, each a record or a list of them."""
    data, records = Path(path).read_bytes(), []
    with naming(path):
        text, decoder, end = data.decode(json.detect_encoding(data)), json.JSONDecoder(), 0
        while rest := text[end:].lstrip():
            value, end = decoder.raw_decode(text, len(text) - len(rest))
            records += value if isinstance(value, list) else [value]
        return [RunRecord.from_json(json.dumps(record)) for record in records]
