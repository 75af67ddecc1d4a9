"""Finding slots for misses, and counting what came of a call."""

from collections.abc import Iterator
from itertools import chain

from moeplace.reference.pool import ExpertPool
from moeplace.reference.results import Placement
from moeplace.reference.table import Slot


def by_priority(pool: ExpertPool, wanted: list[int], contested: bool) -> list[int]:
    """Pinned misses first and, if not all may load, the worthiest next."""
    pinned = [key for key in wanted if key in pool.table.pinned]
    others = [key for key in wanted if key not in pool.table.pinned]
    if contested:
        others.sort(key=pool.chooser.worth, reverse=True)
    return pinned + others


def load(
    pool: ExpertPool,
    placement: Placement,
    wanted: list[int],
    routed: set[int],
    budget: int,
    *,
    optional: bool,
    prefill: bool,
) -> None:
    """Loads `wanted` in order. With `optional`, the policy may refuse a miss."""
    table, chooser = pool.table, pool.chooser
    vacancies: dict[int, Iterator[Slot]] = {}
    moves: list[tuple[int, int, Slot]] = []
    for key in wanted:
        if len(moves) == budget:
            break
        region = table.region_of(key // table.experts)
        if region not in vacancies:
            vacancies[region] = _vacancies(pool, region, routed)
        slot = next(vacancies[region], None)
        if slot is None:
            continue
        victim = slot.holder
        must = victim is None or not optional or key in table.pinned
        if must or (victim is not None and chooser.admits(key, victim)):
            moves.append((key, region, slot))
        else:
            vacancies[region] = iter(())

    for key, region, slot in moves:
        if slot.holder is not None:
            chooser.moved(region, [slot.holder], [])
            placement.evicted_rows.append(table.vacate(region, slot.holder))
            pool.counters[key // table.experts][prefill].evictions += 1
        placement.load_rows.append(table.fill(region, slot, key, placement.ticket))


def _vacancies(pool: ExpertPool, region: int, routed: set[int]) -> Iterator[Slot]:
    """Free slots, then victims' slots, without those that calls in flight use."""
    table = pool.table
    victims = map(table.slot_of.__getitem__, pool.chooser.victims(region, routed))
    slots = chain(table.regions[region].free_slots(), victims)
    return (slot for slot in slots if slot.busy_until <= pool.now)


def settle(
    pool: ExpertPool, placement: Placement, layer: int, keys: list[int], prefill: bool
) -> None:
    """Counts a layer's routed experts, and marks their slots as in use."""
    table, counters = pool.table, pool.counters[layer][prefill]
    busy_until = pool.now + pool.in_flight
    served = []
    for key in keys:
        slot = table.slot_of.get(key)
        if slot is None:
            placement.unplaced_ids.append(key % table.experts)
            counters.unplaced += 1
            continue
        slot.busy_until = busy_until
        if slot.loaded_by is placement.ticket:
            counters.loads += 1
        else:
            placement.hits += 1
            counters.hits += 1
            counters.prefetch_hits += slot.prefetched
            slot.prefetched = False
        if key not in table.pinned:
            served.append(key)
    pool.chooser.moved(table.region_of(layer), [], served)
