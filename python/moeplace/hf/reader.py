"""All reads of a model's weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Lock

import numpy as np
import torch
from numpy.typing import NDArray

from moeplace import Checkpoint, CheckpointError
from moeplace.hf.layout import torch_dtype


class Reader:
    """Reads from any thread, and counts. With `direct`, it reads past the page cache."""

    def __init__(
        self, checkpoint: Checkpoint, reopen: Callable[[], Checkpoint], direct: bool
    ) -> None:
        self._checkpoint, self._reopen, self._direct = checkpoint, reopen, direct
        self.profile = checkpoint.profile
        self._expert_bytes = self.profile.expert_bytes
        self.leads = checkpoint.direct_leads() if direct else None
        self._lock = Lock()
        self.bytes_read = 0
        self._has_failed = False

    def expert(self, layer: int, expert: int, slot: NDArray[np.uint8]) -> None:
        with self._reading(self._expert_bytes[layer]):
            self._checkpoint.read_into(
                np.array([[layer, expert, 0]]), slot[None], direct=self._direct
            )

    def tensor(self, name: str) -> torch.Tensor:
        with self._reading(0):
            view = self._checkpoint.tensor(name)
        raw = torch.empty(view.nbytes, dtype=torch.uint8)
        with self._reading(view.nbytes):
            self._checkpoint.read_tensor(name, raw.numpy(), direct=self._direct)
        return raw.view(torch_dtype(view.dtype)).view(view.shape)

    def recover(self, read_again: Callable[[], None]) -> None:
        """If a read has failed, opens the files anew. Mending them may have changed them, so
        `read_again` must replace all that came from them: two versions are never mixed.
        """
        if not self._has_failed:
            return
        fresh = self._reopen()
        if _contents(fresh) != _contents(self._checkpoint):
            raise CheckpointError(f"{self.profile.name}: it now holds another model: load it again")
        self._checkpoint = fresh
        read_again()
        self._has_failed = False

    @contextmanager
    def _reading(self, count: int) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            self._has_failed = True
            raise
        with self._lock:
            self.bytes_read += count


def _contents(checkpoint: Checkpoint) -> object:
    layouts = map(checkpoint.expert_layout, range(len(checkpoint.profile.moe_layers)))
    parts = [(part.name, part.dtype, part.shape) for layout in layouts for part in layout]
    return checkpoint.profile, checkpoint.tensor_names(), parts
