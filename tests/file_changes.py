"""What can happen to a model's file while it is served."""

import os
import shutil
from contextlib import contextmanager


@contextmanager
def times_kept(path):
    before = path.stat()
    yield
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def rewrite(path, data):
    """As `cp -p` does, from a file with the same modification time."""
    with times_kept(path):
        path.write_bytes(data)


def flip(path, offset):
    """Changes one byte in place."""
    with times_kept(path), path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)


def replace(path, data):
    """As `rsync -t` does: another file gets the name."""
    with times_kept(path):
        path.with_suffix(".new").write_bytes(data)
        path.with_suffix(".new").replace(path)


HARMLESS = {
    "touch": os.utime,
    "chmod": lambda path: path.chmod(0o400),
    "link": lambda path: path.with_suffix(".link").hardlink_to(path),
    "rename": lambda path: path.rename(path.with_suffix(".old")),
    "delete": lambda path: path.unlink(),
    "copy over": lambda path: rewrite(path, path.read_bytes()),
    "replace": lambda path: shutil.copy(path, path.with_suffix(".new")).replace(path),
    "replace with other bytes": lambda path: replace(path, path.read_bytes()[::-1]),
}
"""After each of these, the same bytes must go on being served."""
