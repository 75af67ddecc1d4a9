"""Reads the non-expert weights from a checkpoint into torch tensors."""

from collections.abc import Callable

import torch

from moeplace import Checkpoint
from moeplace.hf.layout import torch_dtype


class Reader:
    """Reads tensors, and counts the bytes read. With `direct`, it bypasses the page cache."""

    def __init__(self, checkpoint: Checkpoint, direct: bool) -> None:
        self.checkpoint, self._direct = checkpoint, direct
        self._kinds: dict[str, tuple[torch.dtype, tuple[int, ...]]] = {}
        self.bytes_read = 0

    def start(self, name: str) -> Callable[[], torch.Tensor]:
        """Starts a background read. Returns a function that waits for it and gives the tensor."""
        if name not in self._kinds:
            view = self.checkpoint.tensor(name)
            self._kinds[name] = torch_dtype(view.dtype), view.shape
        dtype, shape = self._kinds[name]
        tensor = torch.empty(shape, dtype=dtype)
        out = tensor.view(-1).view(torch.uint8).numpy()
        pending = self.checkpoint.read_tensor(name, out, direct=self._direct, wait=False)

        def finish() -> torch.Tensor:
            pending.wait()
            self.bytes_read += tensor.nbytes
            return tensor

        return finish

    def tensor(self, name: str) -> torch.Tensor:
        return self.start(name)()
