"""Reads MCT1, llama.cpp's `LLAMA_MOE_CACHE_TRACE` file: a header, then a record per lookup."""

import struct
from array import array

import numpy as np

from moeplace.traces.formats.limits import check_array
from moeplace.traces.formats.recording import Recording

MAGIC = b"MCT1"
_RECORD = struct.Struct("<3i")


def read(data: bytes) -> Recording:
    """Reads a trace. A new step starts where the layer number stops rising.

    Layers without records are left out.
    """
    try:
        model_layers, num_experts, start = _read_header(data)
    except struct.error as error:
        raise ValueError("it is cut short within its header") from error
    records, is_cut = _find_records(data, start)
    is_cut |= _drop_unfinished_step(records)
    if not records:
        cause = "llama.cpp writes them only with --moe-cache-mib"
        raise ValueError(f"it has no records: {'it is cut short' if is_cut else cause}")
    layer, top_k, count, offset = np.frombuffer(records, np.int64).reshape(-1, 4).T
    starts_step = np.diff(layer, prepend=layer[0]) <= 0
    step_of = np.cumsum(starts_step) - 1
    sizes = np.maximum.reduceat(count // top_k, np.flatnonzero(starts_step))
    layers, layer = np.unique(layer, return_inverse=True)

    shape = int(sizes.sum()), len(layers), int(top_k.max())
    check_array(shape, 4)
    experts = np.full(shape, -1, np.int32)
    # The last layer may run on only the last of a step's tokens.
    ends = np.cumsum(sizes)[step_of]
    columns = (column.copy().data for column in (ends, layer, top_k, count, offset))
    for end, at, width, ids, first in zip(*columns, strict=True):
        rows = np.frombuffer(data, "<i4", ids, first).reshape(-1, width)
        experts[end - len(rows) : end, at, :width] = rows
    return Recording(
        experts,
        num_experts,
        step=np.repeat(np.arange(len(sizes)), sizes),
        layer_numbers=layers.tolist(),
        model_layers=model_layers,
        # llama.cpp does not flush the file before it exits.
        notices=["it is cut short, as a running server's trace is: read its whole steps"] * is_cut,
    )


def _read_header(data: bytes) -> tuple[int, int | None, int]:
    """The model's layers, the most experts in any group of layers, and where the records start."""
    model_layers, _, groups = struct.unpack_from("<3I", data, len(MAGIC))
    most, at = 0, 16
    for _ in range(groups):
        _, experts, layers = struct.unpack_from("<3I", data, at)
        at += 12 + 4 * layers + 2 * 8 + 3 * 8  # Its layers, two splits and three sizes.
        (tensors,) = struct.unpack_from("<I", data, at)
        most, at = max(most, experts), at + 4 + 8 * tensors
    return model_layers, most or None, at


def _find_records(data: bytes, at: int) -> tuple["array[int]", bool]:
    """Returns each whole record's layer, top-k, id count and offset, and whether bytes remain."""
    records = array("q")
    while at + _RECORD.size <= len(data):
        layer, top_k, count = _RECORD.unpack_from(data, at)
        if layer < 0 or top_k <= 0 or count < 0 or count % top_k:
            raise ValueError(f"the record at byte {at} is damaged")
        if at + _RECORD.size + 4 * count > len(data):
            break
        records.extend((layer, top_k, count, at + _RECORD.size))
        at += _RECORD.size + 4 * count
    return records, at != len(data)


def _drop_unfinished_step(records: "array[int]") -> bool:
    """Drops the last step if it stops at an earlier layer than the step before it."""
    layers = records[::4]
    start = next((at for at in reversed(range(1, len(layers))) if layers[at] <= layers[at - 1]), 0)
    if is_unfinished := start > 0 and layers[-1] < layers[start - 1]:
        del records[4 * start :]
    return is_unfinished
