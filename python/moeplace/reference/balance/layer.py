"""The searches that are run for one layer."""

import numpy as np

from moeplace.reference.balance import greedy, groups, search, steps
from moeplace.reference.balance.cluster import Array, Cluster
from moeplace.reference.balance.loads import LayerLoads
from moeplace.reference.balance.packing import Packing
from moeplace.reference.balance.pricing import ILLEGAL, LAYER_TOLERANCE, LOW_PRICE, Offer, Score

FRESH_MARGIN = 0.0008
MARGINS = 0.003, 0.007
IDLE_NODE_RELIEF = 0.75
SHARE_RATIO = 1.4


class Layer:
    """`previous` is the row of slots in use, if there is one."""

    def __init__(self, cluster: Cluster, loads: LayerLoads, previous: Array | None) -> None:
        self.cluster, self.loads, self.previous = cluster, loads, previous
        self.group_weights = loads.weights.reshape(cluster.groups, -1).sum(axis=1)
        self.mean = int(loads.weights.sum()) / cluster.gpus
        self.greedy_homes = greedy.homes(cluster, self.group_weights)
        self.greedy_score = self.score(greedy.fill(cluster, loads.weights, self.greedy_homes, None))
        self.par = self.greedy_score if self.mean > 0 else None
        self.has_patterns = len(loads.patterns) > 1 and not cluster.is_roomy

    def score(self, row: Array) -> Score:
        is_legal = groups.are_whole(self.cluster, row)
        return Score.of(self._packing(row), self.mean) if is_legal else ILLEGAL

    def arrange(self) -> Array:
        """The best layout that is found, when there is none in use."""
        first, *others = groups.exchanges(self.group_weights, self.greedy_homes)
        best = min(map(self._level, [first, *others[-1:]]), key=lambda packing: packing.peak)
        return max(self.step_offers(best.row), key=lambda offer: offer.score.balance).row

    def offers(self, previous: Array, is_noise: bool, is_tight: bool) -> list[Offer]:
        """What `previous` could become. After mere noise, a layer near its best is not searched.
        For a tight budget of moves, swaps alone are tried too."""
        offers = [Offer(0, self.score(previous), previous)]
        presence = groups.presence(self.cluster, previous)
        nearest = groups.assign(presence)
        hope = max(self._best_possible(nearest), self.greedy_score.balance)
        if is_noise and hope - offers[0].score.balance <= LAYER_TOLERANCE:
            return offers
        if is_tight:
            offers += map(self._offer, self._search(nearest, [None]))
        options = groups.exchanges(self.group_weights, nearest)
        if (greedy_homes := groups.renumbered(presence, self.greedy_homes)) not in options:
            options.append(greedy_homes)
        for homes in options:
            cost = LOW_PRICE * groups.displaced(presence, homes) / self.cluster.slots
            if self._best_possible(homes) - cost > max(offer.score.balance for offer in offers):
                offers += map(self._offer, self._search(homes, [SHARE_RATIO, 1.0]))
        return offers

    def step_offers(self, row: Array) -> list[Offer]:
        """What `row` could become to suit each kind of step."""
        if self.has_patterns and groups.are_whole(self.cluster, row):
            return steps.offers(self._packing(row), self.loads.patterns)
        return [Offer(0, Score(1.0, 1.0), row)]

    def _offer(self, packing: Packing) -> Offer:
        return Offer(max(packing.moves, 1), Score.of(packing, self.mean), packing.row)

    def _packing(self, row: Array) -> Packing:
        return Packing(self.cluster, self.loads.weights, row, self.previous)

    def _node_means(self, homes: list[int]) -> Array:
        return groups.node_loads(self.group_weights, homes) / self.cluster.gpus_per_node

    def _best_possible(self, homes: list[int]) -> float:
        """The balance if each node's GPUs shared its load equally."""
        return self.mean / float(self._node_means(homes).max()) if self.mean > 0 else 1.0

    def _start(self, homes: list[int]) -> Packing:
        if self.cluster.is_roomy:
            return self._packing(greedy.mirror(self.cluster, homes))
        row = greedy.fill(self.cluster, self.loads.weights, homes, self.previous)
        return self._packing(row).without_duplicates()

    def _level(self, homes: list[int]) -> Packing:
        """Evens out each node, whatever that moves."""
        path = [self._start(homes)]
        if self.cluster.is_roomy:
            return path[0]
        greedy_excess = self._best_possible(homes) / self.greedy_score.balance - 1
        margin = np.clip(greedy_excess / 4, 0, FRESH_MARGIN)
        caps = (self._node_means(homes) * (1 + margin)).astype(np.int64)
        search.descend(path, caps)
        return search.shake(path[-1], caps)

    def _search(self, homes: list[int], passes: list[float | None]) -> list[Packing]:
        """The layouts on the way from the one in use, with the groups at `homes`."""
        path = [self._start(homes)]
        if self.cluster.is_roomy:
            return path
        means = self._node_means(homes)
        busiest, greedy_peak = means.max(), self.mean / self.greedy_score.balance
        cap = np.clip(greedy_peak * 0.999, busiest * (1 + MARGINS[0]), busiest * (1 + MARGINS[1]))
        caps = (cap - (busiest - means) * IDLE_NODE_RELIEF).astype(np.int64)
        for ratio in passes:
            if ratio is not None:
                search.adjust_replicas(path, caps, ratio)
            search.descend(path, caps)
            if path[-1].peak <= max(cap, greedy_peak):
                break
        return path
