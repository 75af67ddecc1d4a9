"""Reading trace files. The format is told from the content, never from the name."""

import codecs
import gzip
import io
import os
import zlib
from pathlib import Path

from moeplace.traces.formats import arrays, llama_cpp, responses, tables
from moeplace.traces.formats.recording import MAX_BYTES, Recording, Shape

StrPath = str | os.PathLike[str]


def read(path: StrPath, shape: Shape) -> Recording:
    """What the file holds. `shape` is used only where the format has none of its own."""
    data = _read_bytes(Path(path))
    if data.startswith(b"PK"):
        return arrays.read_npz(data)
    if data.startswith(arrays.NPY_MAGIC):
        return Recording(shape.applied_to(arrays.read_npy(data)))
    if data.startswith(llama_cpp.MAGIC):
        return llama_cpp.read(data)
    if data.startswith(b"\x80"):
        raise ValueError(arrays.PICKLE)
    text = _decode(data).strip()
    if not text:
        raise ValueError("the file is empty")
    is_json = text.startswith(("{", "[", "data:"))
    return responses.read(text, shape) if is_json else tables.read(text)


def _read_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        _check_size(os.fstat(file.fileno()).st_size)
        data = _read_within_limit(file)
    if not data.startswith(b"\x1f\x8b"):
        return data
    try:
        return _read_within_limit(gzip.GzipFile(fileobj=io.BytesIO(data)))
    except (EOFError, OSError, zlib.error) as error:
        raise ValueError(f"its gzip data is cut short or damaged ({error})") from error


def _read_within_limit(file: io.BufferedIOBase) -> bytes:
    """Neither a pipe nor gzip data says beforehand how long it is."""
    buffer = io.BytesIO()
    while chunk := file.read(1 << 24):
        _check_size(buffer.tell() + len(chunk))
        buffer.write(chunk)
    return buffer.getvalue()


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"it holds more than the limit of {MAX_BYTES:,} bytes")


def _decode(data: bytes) -> str:
    start = data[:256]
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif start.count(0) > len(start) // 3:
        encoding = "utf-16-le" if start[0] else "utf-16-be"
    else:
        encoding = "utf-8-sig"
    # All that is read is ASCII. A title in another code page may come out garbled.
    return data.decode(encoding, errors="replace")
