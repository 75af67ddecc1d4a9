"""The types that all trace readers share: the user's `Shape`, and the resulting `Recording`."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from moeplace.traces.errors import ShapeError


class Shape(NamedTuple):
    """The dimensions that the user gave, for a file that does not state them."""

    num_layers: int | None
    top_k: int | None

    def applied_to(self, ids: NDArray[Any]) -> NDArray[Any]:
        """Reshapes `ids` to `[tokens, layers, top_k]`, if they have fewer dimensions."""
        if ids.ndim not in (1, 2):
            return ids
        top_k = self.top_k or (ids.shape[1] if ids.ndim == 2 else None)
        if not self.num_layers or not top_k:
            raise ShapeError("it does not say its shape", *self._fields)
        token = f"{self.num_layers} layers x top-{top_k}"
        if ids.ndim == 2 and ids.shape[1] not in (top_k, self.num_layers * top_k):
            raise ValueError(
                f"its rows of {ids.shape[1]} ids are neither one layer nor one token of {token}"
            )
        if ids.size % (self.num_layers * top_k):
            raise ValueError(
                f"its {ids.size} ids are not whole tokens of {token}; num_layers counts dense "
                "layers too"
            )
        return ids.reshape(-1, self.num_layers, top_k)


@dataclass
class Recording:
    """A file's contents: the arguments of `Trace` that it has, plus metadata and notices."""

    experts: NDArray[Any]
    num_experts: int | None = None
    step: NDArray[Any] | None = None
    request: NDArray[Any] | None = None
    prefill: NDArray[Any] | None = None
    is_native: bool = False
    layer_numbers: list[int] | None = None
    """The model's numbers of the recorded layers, if the file names them."""
    model_layers: int | None = None
    """The model's total number of layers, if the file records only some but states the total."""
    dense_layers: list[int] = field(default_factory=list)
    """The numbers of the layers that were dropped from `experts`, as they are all zeros."""
    notices: list[str] = field(default_factory=list)


def prompts_as_steps(request: NDArray[Any], prefill: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Numbers the steps of requests that ran one at a time: one per prompt and per decode token."""
    continues = np.zeros(len(prefill), bool)
    continues[1:] = prefill[1:] & prefill[:-1] & (request[1:] == request[:-1])
    steps: NDArray[np.int64] = np.cumsum(~continues) - 1
    return steps


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
