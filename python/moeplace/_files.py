"""Writing files so that a failure never damages the one that was there."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

StrPath = str | os.PathLike[str]


@contextmanager
def replacing(path: StrPath) -> Iterator[BinaryIO]:
    """Opens a new file that takes the place of `path` once it is whole and on disk."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        # A device or a pipe must not be replaced, and a folder gives its usual error.
        with target.open("wb") as file:
            yield file
        return
    draft = target.with_name(f".moeplace-{os.urandom(8).hex()}.tmp")
    try:
        with draft.open("xb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from error
    finally:
        with suppress(OSError):
            draft.unlink()
