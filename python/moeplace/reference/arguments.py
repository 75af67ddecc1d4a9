"""Checks on what callers pass."""

import math
import operator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

MAX_SIZE = 1 << 22
"""The most experts, and the most slots, in a pool."""
MAX_HIDDEN_TOKENS = 8


class Batch(NamedTuple):
    """What a call says about its tokens."""

    is_prefill: bool
    """Whether all tokens are prefill."""
    prefill: list[bool] | None = None
    """A flag per token, if they were given."""
    requests: list[int] | None = None


DECODE = Batch(is_prefill=False)


def integer(name: str, value: Any) -> int:
    if isinstance(value, bool | np.bool_) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    return operator.index(value)


def within(name: str, value: Any, lowest: int, highest: int = 2**64 - 1) -> int:
    number = integer(name, value)
    if not lowest <= number <= highest:
        raise ValueError(f"{name} must be from {lowest} to {highest}, got {number}")
    return number


def choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value.lower() not in choices:
        error = ValueError if isinstance(value, str) else TypeError
        raise error(f"{name} must be one of {', '.join(choices)}, got {value!r}")
    return value.lower()


def integers(name: str, value: ArrayLike) -> NDArray[Any]:
    if isinstance(value, list | tuple | range):
        items = np.array(value, object)
        if any(isinstance(item, list | tuple) for item in items.flat):
            raise ValueError(f"{name} has rows of different lengths")
        numbers = [within(name, item, -(2**63), 2**63 - 1) for item in items.flat]
        return np.array(numbers, np.int64).reshape(items.shape)
    array = np.asarray(value)
    if array.dtype.kind not in "iu":
        raise TypeError(f"{name} must be made of integers, got dtype {array.dtype}")
    return array


def bools(name: str, value: ArrayLike, shape: tuple[int, ...]) -> NDArray[np.bool_]:
    array = np.asarray(value)
    if array.size and array.dtype != bool:
        raise TypeError(f"{name} must be made of bools, got dtype {array.dtype}")
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}")
    return array.astype(bool)


def batch(tokens: int, prefill: ArrayLike, requests: ArrayLike | None) -> Batch:
    if prefill is False and requests is None:
        return DECODE
    labels = None
    if requests is not None:
        array = integers("requests", requests)
        if array.shape != (tokens,):
            raise ValueError(f"requests must have shape ({tokens},), got {array.shape}")
        labels = array.astype(np.int64).tolist()
    if np.ndim(prefill) == 0:
        return Batch(bool(bools("prefill", prefill, ())), None, labels)
    flags = bools("prefill", prefill, (tokens,)).tolist()
    return Batch(all(flags), flags, labels)


def router_input(hidden: Any, tokens: int, is_prefill: bool) -> NDArray[np.float32] | None:
    """Checks `hidden`, and returns its rows if the call is one to learn from."""
    shape = tuple(hidden.shape if hasattr(hidden, "shape") else np.asarray(hidden, "f4").shape)
    if not shape:
        raise ValueError("hidden must have shape (tokens, hidden size), got ()")
    if (rows := math.prod(shape[:-1])) != tokens:
        raise ValueError(f"hidden has {rows} rows, but routing has {tokens} tokens")
    if is_prefill or tokens > MAX_HIDDEN_TOKENS or 0 in shape:
        return None
    if hasattr(hidden, "requires_grad"):
        hidden = hidden.detach().cpu().float().numpy()
    return np.asarray(hidden, np.float32).reshape(tokens, -1)


def distinct(name: str, ids: NDArray[Any], num_experts: int) -> list[int]:
    """The experts among `ids`, in order of first appearance."""
    flat = ids.ravel()
    small = flat.size < 512
    experts: list[int] = list(dict.fromkeys(flat.tolist())) if small else []
    low, high = (min(experts, default=0), max(experts, default=0)) if small else _span(flat)
    if low < -1 or high >= num_experts:
        bad = low if low < -1 else high
        raise ValueError(f"{name} holds {bad}, but expert ids run from 0 to {num_experts - 1}")
    if not small:
        first = np.full(num_experts + 1, flat.size)
        np.minimum.at(first, flat.astype(np.intp, copy=False), np.arange(flat.size))
        found = np.flatnonzero(first[:-1] < flat.size)
        experts = found[np.argsort(first[found])].tolist()
    elif low < 0:
        experts.remove(-1)
    return experts


def _span(ids: NDArray[Any]) -> tuple[int, int]:
    return int(ids.min()), int(ids.max())
