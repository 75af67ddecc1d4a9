"""Functions that give the same bits everywhere, as a maths library's would not."""

import numpy as np
from numpy.typing import NDArray

f32 = np.float32
Floats = NDArray[np.float32]

LANES = 16
"""How many values the core takes at once."""
HORIZON = 16
"""How many steps ahead a use still counts."""


def log2(x: Floats) -> Floats:
    """Exact at powers of two, and linear in between."""
    return x.view(np.int32).astype(f32) * f32(2**-23) - f32(127)


def exp2(x: Floats) -> Floats:
    """The inverse of `log2`, for `x` held within ±24."""
    bits = (x.clip(f32(-24), f32(24)) + f32(383)).view(np.uint32)
    result: Floats = (bits << np.uint32(8) & np.uint32(2**31 - 1)).view(f32)
    return result


def powers(base: np.float32) -> Floats:
    factors = np.full(HORIZON, base, f32)
    factors[0] = 1
    return factors.cumprod()


def discount(turnover: np.float32) -> np.float32:
    """What a step of waiting leaves of a use's worth, if experts stay `turnover` steps."""
    return f32(f32(1) - max(f32(1) / (f32(1) + f32(0.7) * np.sqrt(turnover)), f32(0.07)))


def total(values: Floats) -> Floats:
    """The sums along the last axis, in the core's order: each of 16 lanes, then those by halves."""
    padding = [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % LANES)]
    # Unlike `sum`, `cumsum` adds in order.
    lanes = np.pad(values, padding).reshape(*values.shape[:-1], -1, LANES).cumsum(-2)[..., -1, :]
    for half in (8, 4, 2, 1):
        lanes = lanes[..., :half] + lanes[..., half:]
    return lanes[..., 0]
