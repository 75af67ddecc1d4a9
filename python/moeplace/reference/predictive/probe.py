"""A linear probe: from one layer's router input to the error of the rest of the forecast."""

import numpy as np

from moeplace.reference.predictive.arithmetic import HORIZON, LANES, Floats, f32, total

MIN_VARIANCE = f32(1e-12)


class Probe:
    @staticmethod
    def inputs_for(layers: int, experts: int) -> int:
        """How many values the router's input is folded into; 0 if the model is too large."""
        if layers > 128 or experts > 1024:
            return 0
        return min((1 << 16) // (-(-experts // LANES) * LANES), 1024) // LANES * LANES

    def __init__(self, inputs: int, experts: int) -> None:
        self.weights = np.zeros((inputs, experts), f32)
        self.count = 0
        self.means = np.zeros(inputs, f32)
        self.variances = np.full(inputs, MIN_VARIANCE)
        self.waiting: dict[int, tuple[int, Floats, Floats]] = {}
        """By its number modulo `HORIZON`: a call's number, its input, and what was forecast."""

    def consult(self, hidden: Floats, call: int, outcomes: Floats) -> tuple[Floats, Floats]:
        """Learns the `outcomes` of the call `HORIZON` before this one. Returns a hint for each
        expert, and an array for the caller to fill with its forecast."""
        new = self._standardised(self._folded(hidden))
        if (old := self.waiting.get(call % HORIZON)) and old[0] + HORIZON == call:
            rate = max(f32(0.43) / np.sqrt(f32(1) + f32(self.count) * f32(0.001)), f32(0.1))
            self.weights += old[1][:, None] * ((outcomes - old[2]) * rate)
        expectations = np.zeros_like(outcomes)
        self.waiting[call % HORIZON] = call, new, expectations
        a, b, c, d = (self.weights * new[:, None]).reshape(-1, 4, len(outcomes)).cumsum(axis=0)[-1]
        return (a + b) + (c + d), expectations

    def _folded(self, hidden: Floats) -> Floats:
        inputs = len(self.means)
        parts = np.pad(hidden, [(0, 0), (0, -hidden.shape[1] % inputs)]).reshape(-1, inputs)
        folded: Floats = (parts * (f32(1) / f32(len(hidden)))).cumsum(axis=0)[-1]
        return folded

    def _standardised(self, values: Floats) -> Floats:
        self.count += 1
        share = max(f32(0.002), f32(1) / f32(self.count))
        reach = np.sqrt(self.variances) * f32(8 if self.count > HORIZON else np.inf)
        deviations = (values - self.means).clip(-reach, reach)
        self.variances += (deviations * deviations - self.variances) * share
        self.variances = np.maximum(self.variances, MIN_VARIANCE)
        self.means += deviations * share
        standard = deviations / np.sqrt(self.variances)
        scaled: Floats = standard * (f32(1) / np.sqrt(total(standard * standard) + f32(1)))
        return scaled
