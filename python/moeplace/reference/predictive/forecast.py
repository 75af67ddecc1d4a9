"""A logistic regression from what is known of each expert to the steps until its next use."""

import numpy as np

from moeplace.reference.predictive.arithmetic import HORIZON, Floats, exp2, f32, log2, powers

LANES = 16


class Forecast:
    def __init__(self, layers: int, experts: int) -> None:
        self.weights = np.array([0, 0.15, 0.2, 0.1, 0.65], f32)
        self.squares = np.full(5, 10, f32)
        self.calls = [0] * layers
        self.decode_calls = [0] * layers
        self.averages = np.zeros((layers, 2, experts), f32)
        """Of use in a call: a fast one and a slow one."""
        self.samples = np.zeros((layers, 5, experts), f32)
        """The features of one decode call in `HORIZON`."""
        self.outcomes = np.full((layers, experts), HORIZON)
        """Calls between the sample and each expert's next use, or `HORIZON` if none came."""

    def update(
        self,
        layer: int,
        used: Floats,
        average: np.float32,
        unneeded: Floats,
        prefill: bool,
        discount: np.float32,
    ) -> Floats:
        """Takes in a call, and returns each expert's expected wait in steps, beyond the next."""
        self.calls[layer] += 1
        shares = np.maximum(np.array([[0.08], [0.003]], f32), f32(1) / f32(self.calls[layer]))
        old = self.averages[layer]
        self.averages[layer] = np.maximum(old + (used - old) * shares, f32(1e-9))
        features = np.vstack(
            [
                np.ones_like(used),
                used,
                log2(self.averages[layer] * (f32(1) / average) + f32(0.1)),
                log2((f32(1.01) - unneeded) / (unneeded + f32(0.01))),
            ]
        )
        if not prefill:
            self.decode_calls[layer] += 1
            since = (self.decode_calls[layer] + layer - 1) % HORIZON
            np.minimum(self.outcomes[layer], since, out=self.outcomes[layer], where=used > 0)
            if since == HORIZON - 1:
                if self.decode_calls[layer] > HORIZON:
                    self._learn(
                        self.samples[layer],
                        np.append(powers(discount), f32(0))[self.outcomes[layer]],
                    )
                self.samples[layer], self.outcomes[layer] = features, HORIZON
        return self._odds_against(features) * (f32(1) / (f32(1) - discount))

    def _odds_against(self, features: Floats) -> Floats:
        # Unlike `sum`, `cumsum` adds in order.
        return exp2(-(features * self.weights[:, None]).cumsum(axis=0)[-1])

    def _learn(self, features: Floats, soonness: Floats) -> None:
        errors = soonness - f32(1) / (self._odds_against(features) + f32(1))
        terms = np.pad(errors * features, [(0, 0), (0, -len(errors) % LANES)])
        lanes = terms.reshape(len(features), -1, LANES).cumsum(axis=1)[:, -1]
        gradients = lanes.cumsum(axis=1)[:, -1]
        self.squares = np.maximum(self.squares * f32(0.995) + gradients * gradients, f32(1))
        self.weights += f32(0.2) * gradients / np.sqrt(self.squares)
