"""Reads and appends to the `--run-records` file, which holds measurements of earlier runs."""

import fcntl
import json
import re
from pathlib import Path

from moeplace import RunRecord, _native
from moeplace.cli.inputs import naming, read_text

_NOT_SPACE = re.compile(r"\S")


def read_run_records(path: str) -> list[RunRecord]:
    """Reads a file of concatenated JSON values, each a record or a list of records."""
    records: list[RunRecord] = []
    with naming(path):
        text, decoder, end = read_text(path), json.JSONDecoder(), 0
        while found := _NOT_SPACE.search(text, end):
            value, end = decoder.raw_decode(text, found.start())
            values = value if isinstance(value, list) else [value]
            records += (RunRecord.from_json(json.dumps(record)) for record in values)
    return records


def add_run_record(path: str, record: RunRecord) -> None:
    """Appends a line in the file's own encoding, under a lock, as several runs may share it.

    If the write fails, the partial line is removed.
    """
    with Path(path).open("a+b", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        before = file.readall()
        text, encoding, _ = _native.decode_text(before)
        is_mid_line = text[-1:] not in ("", "\n")
        rest = ("\n" * is_mid_line + record.to_json() + "\n").encode(encoding)
        try:
            while rest:
                rest = rest[file.write(rest) :]
        except OSError as error:
            file.truncate(len(before))
            raise OSError(error.errno, error.strerror, path) from error
