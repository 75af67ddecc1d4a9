"""A logistic regression with a few features, trained online by Newton's method."""

import numpy as np

from moeplace.reference.predictive.arithmetic import Floats, exp2, f32, total

FIRST_WEIGHTS = (0, 0.15, 0.2, 0.1, 0.65, 0.5)
FEATURES = len(FIRST_WEIGHTS)


class Regression:
    def __init__(self) -> None:
        self.weights = np.array(FIRST_WEIGHTS, f32)
        self.curvature = np.zeros((FEATURES, FEATURES), f32)

    def odds_against(self, features: Floats) -> Floats:
        return exp2(-(features * self.weights[:, None]).cumsum(axis=0)[-1])

    def learn(self, features: Floats, outcomes: Floats) -> None:
        expected = f32(1) / (self.odds_against(features) + f32(1))
        slopes = expected * (f32(1) - expected)
        lower = np.tril(total((slopes * features)[:, None] * features))
        self.curvature = self.curvature * f32(0.999) + lower * f32(np.log(2))
        self.curvature[abs(self.curvature) < f32(1e-6)] = 0
        matrix = self.curvature + np.tril(self.curvature, -1).T + np.eye(FEATURES, dtype=f32) * 100
        step = _solve(np.column_stack([matrix, total((outcomes - expected) * features)]))
        self.weights = np.where(np.isfinite(step), (self.weights + step).clip(-8, 8), self.weights)


def _solve(system: Floats) -> Floats:
    """Gauss-Jordan elimination, without pivoting."""
    for at in range(len(system)):
        pivot = system[at] * (f32(1) / system[at, at])
        system = system - system[:, at, None] * pivot
        system[at] = pivot
    return system[:, -1]
