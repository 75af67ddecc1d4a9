"""Which moves earn their cost.

A layer's *par* is the score that EPLB's greedy packing reaches when it may move everything.
A *price* is the least gain that is accepted for moving all of a layer's slots.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from moeplace.reference.balance.cluster import Array, sum_in_order
from moeplace.reference.balance.packing import Packing

SWING = 0.16
LOW_PRICE, HIGH_PRICE = 0.01, 0.7
NOISE = 0.0045
MODEL_TOLERANCE = 0.003
LAYER_TOLERANCE = 0.03


class Score(NamedTuple):
    """The mean GPU load over the largest, and over a soft maximum: the 32-norm, in which a GPU with
    heavy shares counts for more."""

    balance: float
    outlook: float

    @classmethod
    def of(cls, packing: Packing, mean: float) -> "Score":
        if mean == 0:
            return cls(1.0, 1.0)
        loads, scale = packing.loads, 1 / mean
        squares = (packing.shares**2).reshape(len(loads), -1).sum(axis=1)
        powers = (loads + SWING * scale * squares) * scale
        for _ in range(5):
            powers *= powers
        soft_peak = sum_in_order(powers) / len(loads)
        for _ in range(5):
            soft_peak = math.sqrt(soft_peak)
        return cls(mean / max(int(loads.max()), 1), 1 / soft_peak)

    @property
    def value(self) -> float:
        return 0.4 * self.balance + 0.6 * self.outlook


ILLEGAL = Score(-1000.0, -1000.0)


class Offer(NamedTuple):
    """A layout that a layer could be given. A layer's first offer is to stay as it is."""

    moves: int
    score: Score
    row: Array


class Standing:
    """How far the layers that have a par are below it."""

    def __init__(self, pars: Sequence[Score | None], scores: Sequence[Score]) -> None:
        self.pars, self.behind = pars, Score(0.0, 0.0)
        self.layer_weight = 1 / max(sum(par is not None for par in pars), 1)
        for layer, score in enumerate(scores):
            self.change(layer, pars[layer] or score, score)
        self.is_noise = max(self.behind) <= NOISE

    def change(self, layer: int, old: Score, new: Score) -> None:
        if self.pars[layer]:
            parts = zip(self.behind, old, new, strict=True)
            self.behind = Score(*(behind + (a - b) * self.layer_weight for behind, a, b in parts))

    def price(self, layer: int, score: Score) -> float:
        par = self.pars[layer]
        lags = par and par.balance - score.balance > LAYER_TOLERANCE
        if lags or (not self.is_noise and max(self.behind) > MODEL_TOLERANCE):
            return LOW_PRICE
        return HIGH_PRICE


def choose(layers: list[list[Offer]], standing: Standing, slots: int, budget: float) -> list[Offer]:
    """An offer for each layer. The next one taken always gains the most for each move."""
    taken = [offers[0] for offers in layers]
    upgrades = [_best_upgrade(offers, offers[0], budget) for offers in layers]
    while True:
        layer = max(range(len(layers)), key=lambda layer: upgrades[layer][0])
        now, (rate, offer) = taken[layer], upgrades[layer]
        if rate <= 0:
            return taken
        if rate * slots < standing.price(layer, now.score):
            upgrades[layer] = 0.0, now
            continue
        if offer.moves - now.moves <= budget:
            standing.change(layer, now.score, offer.score)
            budget, taken[layer] = budget - offer.moves + now.moves, offer
        upgrades[layer] = _best_upgrade(layers[layer], taken[layer], budget)


def _best_upgrade(offers: list[Offer], now: Offer, budget: float) -> tuple[float, Offer]:
    best = 0.0, now
    for offer in offers:
        added = offer.moves - now.moves
        rate = (offer.score.value - now.score.value) / max(added, 0.5)
        if offer.score.balance > now.score.balance and added <= budget and rate > best[0]:
            best = rate, offer
    return best
