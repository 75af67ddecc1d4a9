"""Which request each token of a forward pass belongs to, and whether it is part of a prompt.

mlx-lm tells its experts neither, so both are worked out from the model's arguments.
"""

import itertools
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Labeller:
    def __init__(self) -> None:
        self.prompt_tokens: int | None = None
        """The length of the current prompt, if it is known. mlx-lm passes a prompt's last token
        by itself, which looks like decoding."""
        self._numbers, self._current = itertools.count(), threading.local()
        self._histories = weakref.WeakKeyDictionary[Any, tuple[list[int], int]]()
        """By KV cache: the request of each row, and how many tokens it has been given."""

    @contextmanager
    def forward_pass(self, rows: int, length: int, kv_cache: Any) -> Iterator[None]:
        """`kv_cache` is that of the first layer, or None."""
        requests, past = ([], 0) if kv_cache is None else self._histories.get(kv_cache, ([], 0))
        # Requests have joined or left a batch, and which of them is not known.
        if len(requests) != rows:
            requests = [next(self._numbers) for _ in range(rows)]
        if kv_cache is not None:
            self._histories[kv_cache] = requests, past + length
        if self.prompt_tokens is None:
            prefill = np.full(length, length > 1 or kv_cache is None)
        else:
            prefill = np.arange(past, past + length) < self.prompt_tokens
        self._current.labels = np.repeat(requests, length), np.tile(prefill, rows)
        try:
            yield
        finally:
            self._current.labels = None

    def labels(self, tokens: int) -> tuple[NDArray[np.int64] | None, NDArray[np.bool_]]:
        """The requests, and the marks of prompts, for a layer's call in this thread."""
        labels = getattr(self._current, "labels", None)
        if labels is None or len(labels[0]) != tokens:
            return None, np.full(tokens, tokens > 1)
        return labels[0], labels[1]
