"""The native trace file: an `.npz` without pickles."""

import io
import math
import os
import zipfile
import zlib
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from moeplace._native import write_atomically

StrPath = str | os.PathLike[str]

FIELDS = ("experts", "num_experts", "step", "request", "prefill")
MAX_ITEMS = 1 << 31
"""The most items in one array. A file that claims more is refused before any is read."""

# What zipfile and numpy's header parser raise for damage, beyond ValueError.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, SyntaxError, TokenError)


def read(path: StrPath) -> dict[str, Any]:
    """The arguments of `Trace` that the file has. Other arrays are ignored."""
    with Path(path).open("rb") as file:
        if not zipfile.is_zipfile(file):
            file.seek(0)
            raise ValueError(_why_no_archive(file.read(2)))
        try:
            with zipfile.ZipFile(file) as archive:
                _check_directory(archive, file)
                members = {m.filename.removesuffix(".npy"): m for m in archive.infolist()}
                fields = {n: _read_array(archive, members[n]) for n in FIELDS if n in members}
        except _DAMAGE as error:
            raise ValueError(f"the archive is damaged ({error})") from error
    if "experts" not in fields:
        raise ValueError(f"it has no array named 'experts', only {list(members)[:8]}")
    if "num_experts" in fields:
        if fields["num_experts"].size != 1:
            raise ValueError(f"num_experts must be one number, got {fields['num_experts'].shape}")
        fields["num_experts"] = fields["num_experts"].item()
    return fields


def write(path: StrPath, fields: dict[str, Any]) -> None:
    """Writes the arguments of `Trace`, with the ids in the smallest type that holds them."""
    experts, num_experts = fields["experts"], fields["num_experts"]
    widest = -num_experts if experts.min(initial=0) < 0 else num_experts - 1
    stored = fields | {"experts": experts.astype(np.min_scalar_type(widest))}
    file = io.BytesIO()
    np.savez_compressed(file, **stored)
    write_atomically(path, file.getvalue())


def _why_no_archive(start: bytes) -> str:
    if not start:
        return "the file is empty"
    if start == b"PK":
        return "the archive is cut short"
    if start.startswith(b"\x80"):
        return "it is a pickle, which moeplace never opens"
    return "it is not an .npz archive"


def _check_directory(archive: zipfile.ZipFile, file: IO[bytes]) -> None:
    """No checksum covers the list of members, and damage to it could hide an optional array."""
    for member in archive.infolist():
        archive.open(member).close()  # This compares the two copies of its name.
    file.seek(-len(archive.comment) - 22, os.SEEK_END)
    end = file.read(22)
    count = int.from_bytes(end[10:12], "little")
    if end.startswith(b"PK\5\6") and count not in (len(archive.infolist()), 0xFFFF):
        raise zipfile.BadZipFile("some members are not listed")


def _read_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Any:
    with archive.open(member) as file:
        _check_header(file, member)
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)


def _check_header(file: IO[bytes], member: zipfile.ZipInfo) -> None:
    """numpy allocates whatever a header claims, so the claim is checked first."""
    is_first_version = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    items = math.prod(shape)
    if dtype.hasobject:
        raise ValueError(f"{member.filename} holds pickled objects, which moeplace never opens")
    if items > MAX_ITEMS:
        raise ValueError(f"{member.filename} claims {items:,} items; the limit is {MAX_ITEMS:,}")
    if items * dtype.itemsize > member.file_size - file.tell():
        raise ValueError(f"{member.filename} is too short for its shape {shape}")
