"""One layer's loads, as the integers that the search works on."""

import sys

import numpy as np

from moeplace.reference.balance.cluster import Array, sum_in_order

TOTAL_WEIGHT = 2**27
MAX_PATTERNS = 16
COMPARED_EXPERTS = 24


class LayerLoads:
    """`fractions` are each expert's part of the load of all steps, and `weights` the same as parts
    of TOTAL_WEIGHT. `patterns` divides those among kinds of steps."""

    def __init__(self, steps: Array) -> None:
        steps = steps[steps.any(axis=1)]
        with np.errstate(all="ignore"):
            merged = _merge(steps)
        if (merged > 1e150).any():  # Their sum could overflow.
            merged = _merge(steps * 1e-160)
        sums = _add_rows(merged)
        total = sum_in_order(sums) if len(steps) else 1.0
        self.fractions = sums / total
        self.weights = (self.fractions * TOTAL_WEIGHT).astype(np.int64)
        patterns = (merged / total * TOTAL_WEIGHT).astype(np.int64)
        self.patterns = [weights for weights in patterns if weights.any() and len(steps) > 1]


def _add_rows(rows: Array) -> Array:
    return sum(rows, np.zeros(rows.shape[1]))


def _merge(steps: Array) -> Array:
    """Evenly spaced steps are the samples. Each step is added to the one with the greatest cosine,
    on the experts whose part of the load differs most between the samples."""
    if len(steps) <= MAX_PATTERNS:
        return steps
    samples = steps[np.arange(MAX_PATTERNS) * len(steps) // MAX_PATTERNS].T
    parts = samples / np.maximum(_add_rows(samples), sys.float_info.min)
    experts = np.argsort(-np.ptp(parts, axis=1), kind="stable")[:COMPARED_EXPERTS]
    norms = np.maximum(np.sqrt(_add_rows(parts[experts] ** 2)), sys.float_info.min)
    products = sum(np.outer(steps[:, expert], parts[expert] / norms) for expert in experts)
    labels = np.argmax(products, axis=1)
    return np.array([_add_rows(steps[labels == label]) for label in range(MAX_PATTERNS)])
