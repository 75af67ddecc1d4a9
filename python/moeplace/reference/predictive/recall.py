"""Follows each request through its tokens, and asks the history what it will route next."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moeplace.reference.arguments import Batch
from moeplace.reference.predictive.arithmetic import HORIZON, Floats, discount, exp2, f32, powers
from moeplace.reference.predictive.history import ALIKE, History, Integers

MOST_ROWS = 128
MOST_REQUESTS = 64
MOST_IDS = 15


@dataclass(slots=True)
class Stream:
    """A request that is being followed."""

    likeness: Integers
    priors: Integers = field(init=False)
    request: int | None = None
    call: int = 0
    """The latest call that it took part in, and its `rows` there."""
    rows: list[int] = field(default_factory=list)
    layer: int = 0
    trail: list[int] = field(default_factory=list)
    """The serials of its latest tokens. The last `step_len` are the step in progress."""
    step_len: int = 0
    searches: int = 0


class Recall:
    def __init__(self, history: History) -> None:
        self.history = history
        self.streams = [Stream(np.zeros(history.capacity, np.int64)) for _ in range(MOST_REQUESTS)]
        self.calls = 0

    def consult(self, layer: int, ids: NDArray[Any], batch: Batch, turnover: np.float32) -> Floats:
        """Remembers a call's tokens, and returns one less each expert's expected soonness."""
        prefill = batch.prefill or [batch.is_prefill] * len(ids)
        requests = batch.requests or [0 if flag else row for row, flag in enumerate(prefill)]
        unneeded = np.ones(self.history.experts, f32)
        for stream in self._assign_rows(requests):
            if layer <= stream.layer or len(stream.rows) != stream.step_len:
                self._begin_step(stream)
            stream.layer = layer
            rows = [[expert for expert in row if expert >= 0] for row in ids[stream.rows].tolist()]
            tokens_a_step = 1 if prefill[stream.rows[0]] else stream.step_len
            self._record(stream, rows, discount(turnover * f32(tokens_a_step)))
            if rows[-1]:
                left = self._vote(stream, rows[-1][:MOST_IDS])
                unneeded = np.maximum(unneeded * left, f32(1e-6))
        return unneeded

    def _assign_rows(self, requests: list[int]) -> list[Stream]:
        self.calls += 1
        active = []
        for row in range(max(len(requests) - MOST_ROWS, 0), len(requests)):
            stream = next((s for s in self.streams if s.request == requests[row]), None)
            if stream is None:
                stream = min(self.streams, key=lambda s: s.call)
                if stream.call == self.calls:
                    continue
                stream.request, stream.trail = requests[row], []
                stream.step_len = stream.searches = 0
            if stream.call != self.calls:
                stream.call, stream.rows = self.calls, []
                active.append(stream)
            stream.rows.append(row)
        return active

    def _begin_step(self, stream: Stream) -> None:
        del stream.trail[:-HORIZON]
        for _ in stream.rows:
            stream.trail.append(self.history.add(stream.trail[-1] if stream.trail else None))
        follows_last_search = len(stream.rows) == 1 and stream.searches > 0
        stream.priors = self.history.priors(stream.likeness if follows_last_search else None)
        stream.step_len, stream.searches = len(stream.rows), 0

    def _record(self, stream: Stream, rows: list[list[int]], discount: np.float32) -> None:
        ladder, oldest = np.rint(powers(discount) * f32(15)).astype(np.int64), self.history.oldest
        for at, ids in enumerate(rows, len(stream.trail) - stream.step_len):
            serials = [serial for serial in stream.trail[at::-1][: HORIZON + 1] if serial >= oldest]
            if serials:
                self.history.record(stream.layer, serials, ids, ladder)

    def _vote(self, stream: Stream, ids: list[int]) -> Floats:
        stream.searches += 1
        inertia = min(stream.searches.bit_length() - 1, 3)
        places, scores = self.history.search(
            stream.layer, ids, inertia, stream.likeness, stream.priors
        )
        behind = (scores.max() - scores).astype(f32)
        weights = np.rint(exp2(behind * f32(-10 / ALIKE)) * f32(128)).astype(np.int64) * (
            scores >= 0
        )
        votes = weights @ self.history.soonness[stream.layer, places]
        scale = f32(-1) / ((f32(weights.sum()) + f32(16)) * f32(15))
        left: Floats = votes.astype(f32) * scale + f32(1)
        return left
