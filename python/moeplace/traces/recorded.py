"""What the core has recorded, as a `Trace`."""

import io

import numpy as np

from moeplace._native import Recorded
from moeplace.traces.trace import Trace


def as_trace(recorded: Recorded) -> Trace:
    with np.load(io.BytesIO(recorded.to_bytes())) as arrays:
        fields = dict(arrays)
    return Trace(fields.pop("experts"), fields.pop("num_experts").item(), **fields)
