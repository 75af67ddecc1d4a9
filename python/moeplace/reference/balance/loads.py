"""One layer's loads, as the integers that the search works on."""

import sys

import numpy as np

from moeplace.reference.balance.cluster import Array, sum_in_order

TOTAL_WEIGHT = 2**27
MAX_PATTERNS = 16


class LayerLoads:
    """`fractions` are each expert's part of the load of all steps, and `weights` the same as parts
    of TOTAL_WEIGHT. `patterns` divides those among kinds of steps."""

    def __init__(self, steps: Array) -> None:
        scale = 1e-160 if steps.max() > 1e150 else 1.0  # Their sum would overflow.
        steps = steps[steps.any(axis=1)]
        sums = _add_rows(steps * scale)
        total = sum_in_order(sums) if len(steps) else 1.0
        self.fractions = sums / total
        self.weights = (self.fractions * TOTAL_WEIGHT).astype(np.int64)
        self.patterns: list[Array] = []
        if len(steps) > 1:
            labels = _group_by_likeness(steps * scale, total)
            merged = (_add_rows(steps[labels == label] * scale) for label in range(MAX_PATTERNS))
            patterns = ((sums / total * TOTAL_WEIGHT).astype(np.int64) for sums in merged)
            self.patterns = [weights for weights in patterns if weights.any()]


def _add_rows(rows: Array) -> Array:
    return sum(rows, np.zeros(rows.shape[1]))


def _group_by_likeness(steps: Array, total: float) -> Array:
    """Evenly spaced steps are the samples. Each step joins the one with the greatest cosine."""
    if len(steps) <= MAX_PATTERNS:
        return np.arange(len(steps))
    steps = steps * (1 / max(total, sys.float_info.min))
    samples = steps[np.arange(MAX_PATTERNS) * len(steps) // MAX_PATTERNS]
    norms = np.sqrt([[sum_in_order(sample * sample)] for sample in samples])
    samples = (samples / np.maximum(norms, sys.float_info.min)).astype(np.float32)
    products = np.zeros((len(steps), MAX_PATTERNS), np.float32)
    for loads, values in zip(steps.astype(np.float32).T, samples.T, strict=True):
        products += np.outer(loads, values)
    return np.asarray(products.argmax(axis=1))
