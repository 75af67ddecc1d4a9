"""Placement, balancing and the shard cache in plain Python and numpy, with the core's results.

It is the oracle of the tests and the other side of the benchmarks, and the shortest exact
statement of the rules. It refuses the same calls as the core, in fewer words. It does not
save pools.
"""

from moeplace.reference.balance import balance_experts
from moeplace.reference.calls import place_experts, place_step, place_waves, prefetch_experts
from moeplace.reference.pool import ExpertPool
from moeplace.reference.results import Placement
from moeplace.reference.shards import ShardCache

__all__ = [
    "ExpertPool",
    "Placement",
    "ShardCache",
    "balance_experts",
    "place_experts",
    "place_step",
    "place_waves",
    "prefetch_experts",
]
