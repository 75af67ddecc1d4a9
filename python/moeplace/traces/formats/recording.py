"""What every reader returns, and the limits that all keep to."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from moeplace.traces.errors import ShapeError

MAX_IDS = 1 << 29
"""The most ids in a trace file. One that claims more is refused before they are allocated."""
MAX_BYTES = 1 << 32
"""The largest file, after gzip."""


def check_ids(shape: tuple[int, ...]) -> None:
    if (count := math.prod(max(length, 1) for length in shape)) > MAX_IDS:
        raise ValueError(f"it claims {count:,} ids; the limit is {MAX_IDS:,}")


def padding(tokens: int, layers: int, top_k: int) -> NDArray[np.int32]:
    """Ids with nothing recorded yet."""
    check_ids((tokens, layers, top_k))
    return np.full((tokens, layers, top_k), -1, np.int32)


class Shape(NamedTuple):
    """What the user says of a file that does not say it itself."""

    num_layers: int | None
    top_k: int | None

    def applied_to(self, ids: NDArray[Any]) -> NDArray[Any]:
        """`ids` as `[tokens, layers, top_k]`, if they have fewer dimensions."""
        if ids.ndim not in (1, 2):
            return ids
        top_k = self.top_k or (ids.shape[1] if ids.ndim == 2 else None)
        if not self.num_layers or not top_k:
            raise ShapeError("it does not say its shape", *self._fields)
        if ids.size % (self.num_layers * top_k):
            raise ValueError(
                f"its {ids.size} ids are not whole tokens of {self.num_layers} layers x "
                f"top-{top_k}; num_layers counts dense layers too"
            )
        return ids.reshape(-1, self.num_layers, top_k)


@dataclass
class Recording:
    """The arguments of `Trace`, as far as a file has them."""

    experts: NDArray[Any]
    num_experts: int | None = None
    step: NDArray[Any] | None = None
    request: NDArray[Any] | None = None
    prefill: NDArray[Any] | None = None
    is_native: bool = False
    notices: list[str] = field(default_factory=list)

    def drop_zeros(self) -> None:
        """Engines start from zeros, which dense layers and cached tokens never write."""
        if self.is_native or self.experts.ndim != 3 or not self.experts.size:
            return
        is_dense = (self.experts <= 0).all(axis=(0, 2)) & (self.experts == 0).any(axis=(0, 2))
        if is_dense.all():
            raise ValueError("every id is zero: the engine did not capture its routing")
        if is_dense.any():
            layers = ", ".join(map(str, np.flatnonzero(is_dense)))
            self.notices.append(f"dropped layers that are all zeros, as dense ones are: {layers}")
            self.experts = self.experts[:, ~is_dense]
        is_blank = ~self.experts.any(axis=(1, 2))
        if self.experts.shape[2] > 1 and is_blank.any():
            self.notices.append(f"dropped {is_blank.sum()} tokens whose ids are all zeros")
            for name in ("experts", "step", "request", "prefill"):
                if (array := getattr(self, name)) is not None:
                    setattr(self, name, array[~is_blank])


def prompts_as_steps(request: NDArray[Any], prefill: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Steps for requests that ran one at a time: a prompt is one, and so is each decode token."""
    continues = np.zeros(len(prefill), bool)
    continues[1:] = prefill[1:] & prefill[:-1] & (request[1:] == request[:-1])
    steps: NDArray[np.int64] = np.cumsum(~continues) - 1
    return steps
