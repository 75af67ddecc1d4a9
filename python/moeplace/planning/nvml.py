"""A GPU's memory, from the driver's own library. Unlike CUDA, asking takes none of it."""

import ctypes
import os
from typing import NamedTuple

LIBRARY = "libnvidia-ml.so.1"
_NOT_SUPPORTED = 3
_TEXT_BYTES = 96


class Gpu(NamedTuple):
    name: str | None
    free_bytes: int | None = None
    total_bytes: int | None = None
    is_unified: bool = False


def first_visible_gpu() -> Gpu | None:
    """The one that CUDA calls device 0; None without a working NVIDIA driver."""
    try:
        nvml = ctypes.CDLL(LIBRARY)
    except OSError:
        return None
    if nvml.nvmlInit_v2():
        return None
    try:
        wanted = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
        if (device := _find(nvml, wanted)) is None:
            return None
        name, memory = _text(nvml, "nvmlDeviceGetName", device), (ctypes.c_ulonglong * 3)()
        if status := nvml.nvmlDeviceGetMemoryInfo(device, memory):
            # A GPU that shares the host's memory has none of its own to report.
            return Gpu(name, is_unified=status == _NOT_SUPPORTED)
        total, free, _ = memory
        # A GPU that is full is still there, and zero would say that it is not.
        return Gpu(name, max(free, 1), total)
    finally:
        nvml.nvmlShutdown()


def _find(nvml: ctypes.CDLL, wanted: str) -> ctypes.c_void_p | None:
    """By an index, the start of a UUID, or a MIG instance's UUID. Anything else hides all GPUs."""
    device, count = ctypes.c_void_p(), ctypes.c_uint()
    if wanted.startswith("MIG-"):
        failed = nvml.nvmlDeviceGetHandleByUUID(os.fsencode(wanted), ctypes.byref(device))
        return None if failed else device
    nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    for index in range(count.value):
        if nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(device)):
            continue
        if wanted.isdecimal() and int(wanted) == index:
            return device
        uuid = _text(nvml, "nvmlDeviceGetUUID", device) or ""
        if wanted.startswith("GPU-") and uuid.startswith(wanted):
            return device
    return None


def _text(nvml: ctypes.CDLL, function: str, device: ctypes.c_void_p) -> str | None:
    text = ctypes.create_string_buffer(_TEXT_BYTES)
    if not hasattr(nvml, function) or nvml[function](device, text, _TEXT_BYTES):
        return None
    return text.value.decode(errors="replace")
