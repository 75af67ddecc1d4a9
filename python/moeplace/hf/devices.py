"""All that differs between the CPU and a GPU."""

import contextlib
import mmap
import os
import weakref

import torch

Fence = torch.cuda.Event | None
"""A point in the compute stream. On the CPU, all work before it is already done."""


class Device:
    """The CPU. As the faster of two tiers, it stands in for a GPU."""

    def __init__(self, place: torch.device) -> None:
        self.place = place

    def slots(self, count: int, slot_bytes: int) -> torch.Tensor:
        """Where the model computes."""
        return self.host_slots(count, slot_bytes)

    def host_slots(self, count: int, slot_bytes: int) -> torch.Tensor:
        """Whole pages, which take no memory until they are written."""
        pages = mmap.mmap(-1, count * slot_bytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        if hasattr(mmap, "MADV_HUGEPAGE"):
            with contextlib.suppress(OSError):
                pages.madvise(mmap.MADV_HUGEPAGE)
        return torch.frombuffer(pages, dtype=torch.uint8).view(count, slot_bytes)

    def fence(self) -> Fence:
        return None

    def copy(self, target: torch.Tensor, source: torch.Tensor, after: Fence) -> None:
        """Returns when the copy has ended."""
        target.copy_(source)

    def fetched(self, source: torch.Tensor) -> torch.Tensor:
        """`source` where the model computes, once it is all there."""
        return source


class CudaDevice(Device):
    """A GPU. Copies have a stream of their own, so they overlap with computing."""

    def __init__(self, place: torch.device) -> None:
        super().__init__(place)
        self._stream = torch.cuda.Stream(place)

    def slots(self, count: int, slot_bytes: int) -> torch.Tensor:
        return torch.empty((count, slot_bytes), dtype=torch.uint8, device=self.place)

    def host_slots(self, count: int, slot_bytes: int) -> torch.Tensor:
        """Pinned in place, as torch's own pinned allocator rounds up to a power of two."""
        slots, runtime = super().host_slots(count, slot_bytes), torch.cuda.cudart()
        torch.cuda.check_error(runtime.cudaHostRegister(slots.data_ptr(), slots.nbytes, 0))
        # The finalizer holds the pages, so that they outlive their registration.
        weakref.finalize(self, lambda: runtime.cudaHostUnregister(slots.data_ptr())).atexit = False
        return slots

    def fence(self) -> Fence:
        event = torch.cuda.Event()
        event.record(torch.cuda.current_stream(self.place))
        return event

    def copy(self, target: torch.Tensor, source: torch.Tensor, after: Fence) -> None:
        with torch.cuda.stream(self._stream):
            if after is not None:
                self._stream.wait_event(after)
            target.copy_(source, non_blocking=True)
        self._stream.synchronize()

    def fetched(self, source: torch.Tensor) -> torch.Tensor:
        # The memory may be that of a layer whose kernels are still queued.
        target = torch.empty_like(source, device=self.place)
        self.copy(target, source, after=self.fence())
        return target


def open_device(name: str | torch.device) -> Device:
    try:
        place = torch.device(name)
    except RuntimeError:
        place = None
    if place is None or place.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', got {name!r}")
    if place.type == "cpu":
        # oneDNN, and torch's wrapper of it, each keep 1,024 compiled kernels of about 1 MiB. Every
        # count of tokens that an expert gets makes new ones, so one long prompt would fill both.
        for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(cache, "64")
        return Device(place)
    if (place.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is {name!r}, but torch sees {torch.cuda.device_count()} GPUs")
    index = torch.cuda.current_device() if place.index is None else place.index
    return CudaDevice(torch.device("cuda", index))
