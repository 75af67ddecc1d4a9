"""The files that several commands take."""

import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from moeplace import Trace


@contextmanager
def naming(path: str) -> Iterator[None]:
    """Adds a file's name to what is wrong with it."""
    try:
        yield
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}: its JSON is not valid: {error}") from error
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def read_text(path: str) -> str:
    """UTF-8 or UTF-16, with any line endings."""
    data = Path(path).read_bytes()
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        raise ValueError(f"byte {error.start} is not text: save the file as UTF-8") from error


def check_writable(path: str | Path) -> None:
    """Before long work, so that its result is not lost."""
    path = Path(path)
    if path.is_dir():
        raise ValueError(f"{path}: it is a folder; give the name of a file to write")
    if not path.parent.is_dir():
        raise ValueError(f"{path}: there is no folder {path.parent}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"{path}: it cannot be written")


def load_trace(path: str, **keywords: Any) -> Trace:
    """A trace that is worth replaying. The keywords are those of `Trace.load`."""
    trace = Trace.load(path, **keywords)
    with naming(path):
        if trace.prefill.all():
            raise ValueError("it has no decode tokens, and only those are counted")
        if trace.num_experts > 1 and trace.experts.max() <= 0:
            raise ValueError("every id is zero or padding: nothing was captured")
    return trace
