"""The two ways that slots are filled: from disk, and from a tier in host memory."""

from concurrent.futures import Future

import numpy as np
import torch

from moeplace.hf.devices import Device, Fence
from moeplace.hf.reader import Reader
from moeplace.hf.tiers import Rows, Tier
from moeplace.hf.workers import Workers

# Each read has threads of its own. A second read keeps the drive busy while the first ends.
_READS_AT_ONCE = 2


class DiskCopier:
    """Reads each expert by itself, so that it can be used as soon as it is there."""

    def __init__(self, reader: Reader, slots: torch.Tensor) -> None:
        self._read, self._slots = reader.expert, slots.numpy()
        self._workers = Workers(_READS_AT_ONCE)

    def start(self, loads: Rows, prefill: bool) -> list[Future[None]]:
        return [self._workers.submit(self._read, load, self._slots) for load in loads[:, None]]

    def stop(self) -> None:
        self._workers.stop()


class UploadCopier:
    """Asks the host's tier for the device's loads. One thread does all of that tier's work."""

    def __init__(
        self, host: Tier, host_slots: torch.Tensor, device: Device, slots: torch.Tensor
    ) -> None:
        self._host, self._host_slots, self._device, self._slots = host, host_slots, device, slots
        self._workers = Workers(1)

    def start(self, loads: Rows, prefill: bool) -> list[Future[None]]:
        copies: list[Future[None]] = [Future() for _ in loads]
        # Kernels that are queued by now may still have to read these slots.
        self._workers.submit(self._upload, loads, prefill, self._device.fence(), copies)
        return copies

    def stop(self) -> None:
        self._workers.stop()

    def _upload(self, loads: Rows, prefill: bool, fence: Fence, copies: list[Future[None]]) -> None:
        places = dict(
            zip(loads[:, 1].tolist(), zip(loads[:, 2].tolist(), copies, strict=True), strict=True)
        )

        def upload(expert: int, host_slot: int) -> None:
            slot, copy = places[expert]
            self._device.copy(self._slots[slot], self._host_slots[host_slot], after=fence)
            copy.set_result(None)

        try:
            self._host.serve(
                int(loads[0, 0]), loads[:, 1].astype(np.int64), upload, prefill=prefill
            )
        except Exception as error:
            for copy in copies:
                if not copy.done():
                    copy.set_exception(error)
