"""Which request each token of a forward pass belongs to, and whether it is part of a prompt.

transformers tells its experts neither, so both are worked out from the decoder's arguments.
"""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Labels(NamedTuple):
    """By token, row after row."""

    requests: NDArray[np.int64]
    prefill: NDArray[np.bool_]


class Labeller:
    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._expected: dict[int, list[int]] = {}
        """By the position that they go on from: the latest packed requests that got that far."""

    def label(
        self, inputs: Mapping[str, Any], known_rows: list[int], prompt_length: int | None
    ) -> Labels | None:
        """`known_rows` are the requests of the pass that filled the KV cache in `inputs`.
        `prompt_length` is that of the call to `generate` that is under way.
        """
        given = (inputs.get(name) for name in ("input_ids", "inputs_embeds"))
        if (tokens := next((value for value in given if value is not None), None)) is None:
            return None
        rows, length = tokens.shape[:2]
        cache = kv_cache(inputs)
        past = 0 if cache is None else int(cache.get_seq_length())
        if not past and prompt_length is None and (starts := _starts(inputs, rows, length)):
            return self._packed(starts, rows * length)

        if not past or len(known_rows) != rows:
            known_rows = [next(self._numbers) for _ in range(rows)]
        if prompt_length is None or cache is None:
            # Outside `generate`, only a single token after earlier ones is taken as decoding.
            prefill = np.full(length, length > 1 or not past)
        else:
            prefill = np.arange(past, past + length) < prompt_length
        return Labels(np.repeat(known_rows, length), np.tile(prefill, rows))

    def _packed(self, starts: dict[int, int], count: int) -> Labels:
        labels = Labels(np.empty(count, np.int64), np.empty(count, np.bool_))
        reached: dict[int, list[int]] = {}
        for (first, position), end in zip(starts.items(), [*starts, count][1:], strict=True):
            earlier = self._expected.get(position) if position else None
            request = earlier.pop(0) if earlier else next(self._numbers)
            labels.requests[first:end] = request
            labels.prefill[first:end] = end - first > 1 or not position
            reached.setdefault(position + end - first, []).append(request)
        self._expected |= reached
        return labels


def kv_cache(values: Any) -> Any:
    """The KV cache among a model's inputs or outputs. A paged one, which has no length, is none."""
    found = values.values() if isinstance(values, Mapping) else values
    return next((value for value in found if hasattr(value, "get_seq_length")), None)


def _starts(inputs: Mapping[str, Any], rows: int, length: int) -> dict[int, int]:
    """If requests are packed end to end: by the index of each one's first token, its position."""
    positions, mask = inputs.get("position_ids"), inputs.get("attention_mask")
    is_padded = getattr(mask, "ndim", 0) == 2 and mask is not None and not mask.all()
    if positions is None or positions.ndim != 2 or is_padded:
        return {}
    positions = np.broadcast_to(positions.cpu().numpy(), (rows, length))
    is_start = np.diff(positions, prepend=positions[:, :1]).ravel() != 1
    if (bounds := inputs.get("cu_seq_lens_q")) is not None:
        is_start[[first for first in bounds.tolist() if first < len(is_start)]] = True
    return {int(first): int(positions.flat[first]) for first in np.flatnonzero(is_start)}
