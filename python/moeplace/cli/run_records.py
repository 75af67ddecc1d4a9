"""The file of `--run-records`."""

import fcntl
import json
from pathlib import Path

from moeplace import RunRecord
from moeplace.cli.inputs import naming, read_text


def read_run_records(path: str) -> list[RunRecord]:
    """From JSON values one after another, each a record or a list of them."""
    records = []
    with naming(path):
        text, decoder, end = read_text(path), json.JSONDecoder(), 0
        while rest := text[end:].lstrip():
            value, end = decoder.raw_decode(text, len(text) - len(rest))
            records += value if isinstance(value, list) else [value]
        return [RunRecord.from_json(json.dumps(record)) for record in records]


def add_run_record(path: str, record: RunRecord) -> None:
    """Appends a line in the file's own encoding: all of it, or none. Runs may share the file."""
    with Path(path).open("a+b", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        before = file.readall()
        encoding = json.detect_encoding(before)
        is_mid_line = before.decode(encoding)[-1:] not in ("", "\n")
        line = ("\n" * is_mid_line + record.to_json() + "\n").encode(encoding)
        rest = line.removeprefix("".encode(encoding))
        try:
            while rest:
                rest = rest[file.write(rest) :]
        except OSError as error:
            file.truncate(len(before))
            raise OSError(error.errno, error.strerror, path) from error
