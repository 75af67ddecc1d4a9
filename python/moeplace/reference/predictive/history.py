"""The routing of recent tokens. A token has a serial, and while remembered a place in the ring."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from moeplace.reference.predictive.arithmetic import exp2, f32

BUCKETS = 32
"""A search finds the best token in each. A line is a run of places with one in each bucket."""
BLOCK = 16 * BUCKETS
"""Tokens are forgotten this many at a time."""
MAX_BLOCKS = 16
ALIKE = 1 << 14
"""The likeness of two tokens that routed the same experts."""
UNFIT = -(1 << 15)
"""The bonus of a token that nothing has followed yet, or that is forgotten."""

Integers = NDArray[np.int64]


@dataclass(slots=True)
class Likeness:
    """How like one request's latest token the remembered ones are."""

    overlaps: Integers
    """By place: a moving average over the layers that were searched."""
    window: Integers = field(init=False)
    """The places that this step searches, oldest block first, and their `priors`."""
    priors: Integers = field(init=False)


class History:
    @staticmethod
    def blocks_for(layers: int, experts: int) -> int:
        """As many as fit in the core's memory budget, in the core's layout."""
        block_bytes = layers * (experts * 64 + BLOCK * -(-experts // 64) * 32)
        return 0 if block_bytes > 48 << 20 else min(max((32 << 20) // block_bytes, 2), MAX_BLOCKS)

    def __init__(self, layers: int, experts: int, blocks: int) -> None:
        self.capacity = capacity = blocks * BLOCK
        self.experts = experts
        self.added = 0
        self.routed = np.zeros((layers, experts, capacity), bool)
        self.soonness = np.zeros((layers, capacity, experts), np.uint8)
        """From 0 to 15: higher the sooner the token's request routed the expert afterwards."""
        self.gaps = np.zeros(capacity, np.int64)
        """How many tokens ago the request's token before was added, or 0."""
        self.usual_gaps = np.zeros(capacity // BUCKETS, np.int64)
        """By line: the latest gap that is not 0."""
        self.bonuses = np.zeros(capacity, np.int64)

    @property
    def oldest(self) -> int:
        return max(-(-self.added // BLOCK) * BLOCK - self.capacity, 0)

    def add(self, previous: int | None) -> int:
        """Makes room for a token that follows the token `previous`, and returns its serial."""
        serial, place = self.added, self.added % self.capacity
        self.added += 1
        if place % BLOCK == 0:
            self.bonuses[place : place + BLOCK] = UNFIT
        if serial >= self.capacity:
            self.soonness[:, place] = 0
            if place % BLOCK == 0:
                self.routed[:, :, place : place + BLOCK] = False
        if serial % 16 == 0:
            self.bonuses -= np.maximum(self.bonuses, 0) >> 5
        self.gaps[place] = 0
        if previous is not None and previous >= self.oldest:
            self.gaps[place] = self.usual_gaps[place // BUCKETS] = serial - previous
            self.bonuses[previous % self.capacity] = ALIKE // 7
        return serial

    def record(self, layer: int, serials: list[int], ids: list[int], by_distance: Integers) -> None:
        """The first of `serials` routed `ids`; the rest came before it, latest first. `by_distance`
        has the soonness of a use that comes 1, 2, ... tokens later."""
        place, *earlier = (serial % self.capacity for serial in serials)
        self.routed[layer, ids, place] = True
        cells = np.ix_(earlier, ids)
        known = self.soonness[layer][cells]
        self.soonness[layer][cells] = np.where(known, known, by_distance[: len(earlier), None])

    def write_priors(self, likeness: Likeness, blocks: int, last_search: bool) -> None:
        """Starts a token's searches, in the latest `blocks`. A token's prior is its bonus and, if
        the `last_search` was for the token before, a share of its predecessor's likeness."""
        end = -(-self.added // BLOCK) * BLOCK
        places = np.arange(max(end - blocks * BLOCK, self.oldest), end) % self.capacity
        priors = self.bonuses[places]
        if last_search:
            gaps = self.usual_gaps[places // BUCKETS]
            in_step = (self.gaps[places] == gaps) & (gaps > 0) & (gaps <= places & -BUCKETS)
            priors += (likeness.overlaps[places - gaps] >> 4) * 6 * in_step
        # The lowest bits say in which line of its block a token is, and so break ties.
        likeness.window, likeness.priors = places, priors & ~15 | places // BUCKETS % 16

    def search(
        self, layer: int, ids: list[int], inertia: int, likeness: Likeness
    ) -> tuple[Integers, Integers]:
        """Updates `likeness`, and returns the place and the score of each bucket's best token."""
        places = likeness.window
        old, counts = likeness.overlaps[places], self.routed[layer, ids].sum(axis=0)[places]
        new = old - (old >> inertia) + counts * ((ALIKE >> inertia) // len(ids))
        likeness.overlaps[places] = new
        # Ties go to the latest block.
        scores = ((new & ~15) + likeness.priors).reshape(-1, BUCKETS)[::-1]
        best = scores.argmax(axis=0), np.arange(BUCKETS)
        return places.reshape(-1, BUCKETS)[::-1][best], scores[best] & ~15

    def choose(self, places: Integers, scores: Integers, count: int) -> tuple[Integers, Integers]:
        """The places and the weights of the best of each of `count` groups of buckets."""
        best = scores.reshape(-1, count).argmax(axis=0) * count + np.arange(count)
        halvings = f32(10) + f32(self.added - self.oldest) * f32(4 / (MAX_BLOCKS * BLOCK))
        behind = (scores.max() - scores[best]).astype(f32)
        weights = np.rint(exp2(behind * (-halvings / f32(ALIKE))) * f32(128)).astype(np.int64)
        return places[best], weights * (scores[best] >= 0)
