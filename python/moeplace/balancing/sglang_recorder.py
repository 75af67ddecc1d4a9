"""The `.pt` files of SGLang's expert distribution recorder, read without unpickling them."""

import math
import pickletools
import zipfile
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moeplace.balancing.labels import names_layers

_DTYPES = {
    "torch IntStorage": "<i4",
    "torch LongStorage": "<i8",
    "torch FloatStorage": "<f4",
    "torch DoubleStorage": "<f8",
}
_MAX_BYTES = 1 << 30


def is_torch_file(path: Path) -> bool:
    """`torch.save` writes a zip archive with a pickle, and the bytes of each tensor beside it."""
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith("/data.pkl") for name in archive.namelist())
    except zipfile.BadZipFile:
        return False


def read_logical_count(path: Path) -> NDArray[Any]:
    """The tensor `logical_count`. The pickle's instructions are only listed, never run."""
    try:
        with zipfile.ZipFile(path) as archive:
            if any(member.file_size > _MAX_BYTES for member in archive.infolist()):
                raise ValueError(f"it has a tensor of more than {_MAX_BYTES:,} bytes")
            name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
            dtype, key, offset, shape, strides = _describe(archive.read(name))
            items = np.frombuffer(archive.read(f"{name.removesuffix('.pkl')}/{key}"), dtype)
        if math.prod(shape) > len(items):
            raise ValueError("its logical_count has more items than the file holds")
        steps = [stride * items.itemsize for stride in strides]
        return np.ndarray(shape, dtype, items, offset * items.itemsize, steps)
    except (zipfile.BadZipFile, KeyError, TypeError) as error:
        raise ValueError(f"it is damaged ({error})") from error


def _describe(pickled: bytes) -> tuple[str, str, int, list[int], list[int]]:
    """The dtype, the name of the storage, the offset in it, the shape and the strides."""
    for code, name, _ in pickletools.genops(pickled):
        if code.name == "BINUNICODE" and names_layers(str(name)):
            raise ValueError(f"it has {name!r}, which SGLang does not write: save it as JSON")
    instructions = ((code.name, value) for code, value, _ in pickletools.genops(pickled))
    if ("BINUNICODE", "logical_count") not in instructions:
        raise ValueError("it has no logical_count: record with the recorder's mode `stat`")
    # The search has used up the instructions before the tensor's, which end at its first flag.
    own = takewhile(lambda instruction: instruction[0] not in ("NEWFALSE", "NEWTRUE"), instructions)
    match [value for name, value in own if value is not None and not name.endswith("PUT")]:
        case [_, "storage", str(kind), str(key), _device, _length, int(offset), *sizes] if (
            kind in _DTYPES
        ):
            rank = len(sizes) // 2
            return _DTYPES[kind], key, offset, sizes[:rank], sizes[rank:]
    raise ValueError("its logical_count is not as SGLang's recorder writes it: save it as JSON")
