"""The two ways that slots are filled: from disk, and from a tier in host memory."""

import numpy as np

from moeplace.hf.devices import Device, Fence
from moeplace.hf.reader import Reader
from moeplace.hf.slots import Slots
from moeplace.hf.tiers import Rows, Tier
from moeplace.hf.workers import Future, Workers

# A second read keeps the drive busy while the first ends. More take time from computing.
_READS_AT_ONCE = 2


class DiskCopier:
    """Reads each expert by itself, so that it can be used as soon as it is there."""

    def __init__(self, reader: Reader, slots: Slots) -> None:
        self._reader, self._slots = reader, slots
        self._workers = Workers(_READS_AT_ONCE)

    def start(self, loads: Rows, prefill: bool) -> list[Future[None]]:
        read, place = self._reader.expert, self._slots.of
        return [
            self._workers.submit(read, layer, expert, place(layer, expert, slot).numpy())
            for layer, expert, slot in loads.tolist()
        ]

    def stop(self) -> None:
        self._workers.stop()


class UploadCopier:
    """Asks the host's tier for the device's loads. One thread does all of that tier's work."""

    def __init__(self, host: Tier, host_slots: Slots, device: Device, slots: Slots) -> None:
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
        layer, experts = int(loads[0, 0]), loads[:, 1].tolist()

        def upload(expert: int, host_slot: int) -> None:
            row = experts.index(expert)
            target = self._slots.of(layer, expert, int(loads[row, 2]))
            self._device.copy(target, self._host_slots.of(layer, expert, host_slot), after=fence)
            copies[row].end()

        try:
            self._host.serve(layer, np.array(experts), upload, prefill=prefill)
        except Exception as error:
            for copy in copies:
                if not copy.has_ended:
                    copy.end(error=error)
