"""The routing of recent tokens. A token has a serial, and while remembered a place in the ring."""

import numpy as np
from numpy.typing import NDArray

BLOCK = 256
"""Tokens are forgotten this many at a time."""
NEIGHBOURS = 32
ALIKE = 1 << 14
"""The likeness of two tokens that routed the same experts."""
UNFIT = -(1 << 15)
"""The standing of a token that nothing has followed yet, or that is forgotten."""

Integers = NDArray[np.int64]


class History:
    @staticmethod
    def blocks_for(layers: int, experts: int) -> int:
        """As many as fit in the core's memory budget, in the core's layout."""
        block_bytes = layers * (experts + BLOCK * -(-experts // 64)) * 32
        return 0 if block_bytes > 24 << 20 else min(max((14 << 20) // block_bytes, 2), 8)

    def __init__(self, layers: int, experts: int, blocks: int) -> None:
        self.capacity = capacity = blocks * BLOCK
        self.experts = experts
        self.added = 0
        self.routed = np.zeros((layers, experts, capacity), bool)
        self.soonness = np.zeros((layers, capacity, experts), np.uint8)
        """From 0 to 15: higher the sooner the token's request routed the expert afterwards."""
        self.previous = np.full(capacity, capacity)
        self.standing = np.full(capacity, UNFIT)

    @property
    def oldest(self) -> int:
        return max(-(-self.added // BLOCK) * BLOCK - self.capacity, 0)

    def place(self, serial: int) -> int:
        turn, bucket = divmod(serial % self.capacity, NEIGHBOURS)
        return turn * NEIGHBOURS + (bucket + turn * (turn + 1) // 2) % NEIGHBOURS

    def add(self, previous: int | None) -> int:
        """Makes room for a token that follows the token `previous`, and returns its serial."""
        serial, place = self.added, self.place(self.added)
        self.added += 1
        if serial >= self.capacity and serial % BLOCK == 0:
            block = slice(serial % self.capacity, serial % self.capacity + BLOCK)
            self.routed[:, :, block], self.soonness[:, block], self.standing[block] = 0, 0, UNFIT
        if serial % 16 == 0:
            self.standing -= np.maximum(self.standing, 0) >> 5
        self.previous[place] = self.capacity
        if previous is not None and previous >= self.oldest:
            self.previous[place] = self.place(previous)
            self.standing[self.place(previous)] = ALIKE // 7
        return serial

    def record(self, layer: int, serials: list[int], ids: list[int], ladder: Integers) -> None:
        """The first of `serials` routed `ids`; the rest came before it, latest first."""
        place, *earlier = map(self.place, serials)
        self.routed[layer, ids, place] = True
        cells = np.ix_(earlier, ids)
        known = self.soonness[layer][cells]
        self.soonness[layer][cells] = np.where(known, known, ladder[: len(earlier), None])

    def priors(self, likeness: Integers | None) -> Integers:
        """Each token's standing, plus a share of the `likeness` of the token before it."""
        before = 0 if likeness is None else np.append(likeness, 0)[self.previous]
        priors: Integers = (self.standing + (before >> 4) * 6) & ~63
        return priors

    def search(
        self, layer: int, ids: list[int], inertia: int, likeness: Integers, priors: Integers
    ) -> tuple[Integers, Integers]:
        """Updates `likeness`, and returns the place and the score of each bucket's best token."""
        overlap = self.routed[layer, ids].sum(axis=0)
        likeness += overlap * ((ALIKE >> inertia) // len(ids)) - (likeness >> inertia)
        scores = ((likeness & ~63) + priors).reshape(-1, NEIGHBOURS)
        turns = len(scores) - 1 - scores[::-1].argmax(axis=0)  # Ties go to the last.
        return turns * NEIGHBOURS + np.arange(NEIGHBOURS), scores.max(axis=0)
