"""Queries a GPU through the NVIDIA Management Library (NVML). Unlike CUDA, it takes no memory."""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import pynvml


class Gpu(NamedTuple):
    name: str
    free_bytes: int | None = None
    total_bytes: int | None = None
    is_unified: bool = False


def first_visible_gpu() -> Gpu | None:
    """The GPU that CUDA calls device 0; None if there is none, or no working NVIDIA driver."""
    wanted = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            return next(map(_describe, _matching(wanted)), None)
        finally:
            pynvml.nvmlShutdown()
    return None


def _matching(wanted: str) -> Iterator[Any]:
    """The GPUs that match an entry of `CUDA_VISIBLE_DEVICES`.

    An entry is an index, a UUID prefix, or the UUID of a Multi-Instance GPU (MIG) partition.
    Anything else hides all GPUs.
    """
    if wanted.startswith("MIG-"):
        yield pynvml.nvmlDeviceGetHandleByUUID(wanted)
    for index, device in enumerate(_accessible()):
        if wanted == str(index) or (
            wanted.startswith("GPU-") and pynvml.nvmlDeviceGetUUID(device).startswith(wanted)
        ):
            yield device


def _accessible() -> Iterator[Any]:
    """The GPUs that this process may open. CUDA counts only these, but NVML counts all."""
    for index in range(pynvml.nvmlDeviceGetCount()):
        with suppress(pynvml.NVMLError):
            yield pynvml.nvmlDeviceGetHandleByIndex(index)


def _describe(device: Any) -> Gpu:
    name = pynvml.nvmlDeviceGetName(device)
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(device)
    except pynvml.NVMLError as error:
        # A GPU that shares the host's memory has none of its own to report.
        return Gpu(name, is_unified=error.value == pynvml.NVML_ERROR_NOT_SUPPORTED)
    # Report at least 1 byte, because 0 means that there is no GPU.
    return Gpu(name, max(memory.free, 1), memory.total)
