"""What every reader returns, and what it is told."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from moeplace.traces.errors import ShapeError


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
        token = f"{self.num_layers} layers x top-{top_k}"
        if ids.ndim == 2 and ids.shape[1] not in (top_k, self.num_layers * top_k):
            raise ValueError(f"its rows of {ids.shape[1]} ids are no layer and no token of {token}")
        if ids.size % (self.num_layers * top_k):
            raise ValueError(
                f"its {ids.size} ids are not whole tokens of {token}; num_layers counts dense "
                "layers too"
            )
        return ids.reshape(-1, self.num_layers, top_k)


@dataclass
class Recording:
    """The arguments of `Trace`, as far as a file has them, and what else it says."""

    experts: NDArray[Any]
    num_experts: int | None = None
    step: NDArray[Any] | None = None
    request: NDArray[Any] | None = None
    prefill: NDArray[Any] | None = None
    is_native: bool = False
    layer_numbers: list[int] | None = None
    """The model's numbers of the recorded layers, if the file names them."""
    model_layers: int | None = None
    """All of the model's layers, if the file is of only some and says how many there are."""
    notices: list[str] = field(default_factory=list)


def prompts_as_steps(request: NDArray[Any], prefill: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Steps for requests that ran one at a time: a prompt is one, and so is each decode token."""
    continues = np.zeros(len(prefill), bool)
    continues[1:] = prefill[1:] & prefill[:-1] & (request[1:] == request[:-1])
    steps: NDArray[np.int64] = np.cumsum(~continues) - 1
    return steps


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
