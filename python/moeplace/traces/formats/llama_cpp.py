"""The file that llama.cpp writes to `LLAMA_MOE_CACHE_TRACE`: a header, then a record per lookup."""

import struct
from array import array

import numpy as np

from moeplace.traces.formats.recording import Recording, padding

MAGIC = b"MCT1"
_RECORD = struct.Struct("<3i")


def read(data: bytes) -> Recording:
    """A step ends where the layer stops rising. Layers without records are left out."""
    try:
        num_experts, start = _read_header(data)
        records = _find_records(data, start)
    except struct.error as error:
        raise ValueError("it is cut short") from error
    if not records:
        raise ValueError("it has no records: llama.cpp writes them only with --moe-cache-mib")
    layer, top_k, count, offset = np.frombuffer(records, np.int64).reshape(-1, 4).T
    starts_step = np.diff(layer, prepend=layer[0]) <= 0
    step_of = np.cumsum(starts_step) - 1
    sizes = np.maximum.reduceat(count // top_k, np.flatnonzero(starts_step))
    layers, layer = np.unique(layer, return_inverse=True)

    experts = padding(int(sizes.sum()), len(layers), int(top_k.max()))
    # The last layer may run on only the last of a step's tokens.
    ends = np.cumsum(sizes)[step_of]
    for end, at, width, ids, first in np.stack([ends, layer, top_k, count, offset], 1).tolist():
        rows = np.frombuffer(data, "<i4", ids, first).reshape(-1, width)
        experts[end - len(rows) : end, at, :width] = rows
    return Recording(experts, num_experts, step=np.repeat(np.arange(len(sizes)), sizes))


def _read_header(data: bytes) -> tuple[int | None, int]:
    """The most experts in any group of layers, and where the records start."""
    _, _, groups = struct.unpack_from("<3I", data, len(MAGIC))
    most, at = 0, 16
    for _ in range(groups):
        _, experts, layers = struct.unpack_from("<3I", data, at)
        at += 12 + 4 * layers + 2 * 8 + 3 * 8  # Its layers, two splits and three sizes.
        (tensors,) = struct.unpack_from("<I", data, at)
        most, at = max(most, experts), at + 4 + 8 * tensors
    return most or None, at


def _find_records(data: bytes, at: int) -> "array[int]":
    """Each record's layer, top-k, number of ids, and where those are."""
    records = array("q")
    while at < len(data):
        layer, top_k, count = _RECORD.unpack_from(data, at)
        if layer < 0 or top_k <= 0 or count < 0 or count % top_k:
            raise ValueError(f"the record at byte {at} is damaged")
        records.extend((layer, top_k, count, at + _RECORD.size))
        at += _RECORD.size + 4 * count
    if at > len(data):
        raise ValueError("it is cut short")
    return records
