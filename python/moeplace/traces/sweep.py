"""Replaying one trace with many policies and sizes."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from itertools import product
from threading import Event
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moeplace.traces.replay import replay
from moeplace.traces.trace import Trace

POLICIES = ("predictive", "lru", "lru-per-layer", "lfu", "tide", "static", "class-lru", "optimal")


def most_routed(trace: Trace, slots: int) -> NDArray[np.bool_]:
    """A mask of the most-routed experts, over all layers, in the first tenth of the trace."""
    shape = (trace.num_layers, trace.num_experts)
    profile, counts = trace.experts[: -(-trace.num_tokens // 10)], np.zeros(shape, int)
    np.add.at(counts, (np.arange(trace.num_layers)[:, None], profile), profile >= 0)
    return (-counts).argsort(axis=None, kind="stable").argsort().reshape(shape) < slots


def pool_keywords(trace: Trace, policy: str, slots: int) -> dict[str, Any]:
    """How one of `POLICIES` is run with this many slots in all."""
    if policy in ("lru-per-layer", "tide"):
        each, spare = divmod(slots, trace.num_layers)
        shares = [each + (layer < spare) for layer in range(trace.num_layers)]
        return {"policy": policy.removesuffix("-per-layer"), "slots_per_layer": shares}
    initial = most_routed(trace, slots) if policy == "static" else None
    return {"policy": policy, "slots": slots, "initial": initial}


def sweep(
    trace: Trace,
    policies: Sequence[str],
    sizes: Sequence[int],
    intervals: Sequence[int],
    on_miss: str,
) -> Iterator[dict[str, Any]]:
    """A row for each combination, in the order that they finish. It uses all cores."""

    has_ended = Event()

    def pause() -> None:
        if has_ended.is_set():
            raise CancelledError

    def run(policy: str, slots: int, interval: int) -> dict[str, Any]:
        keywords = pool_keywords(trace, policy, slots)
        result = replay(trace, keywords | {"refresh_interval": interval, "on_miss": on_miss}, pause)
        return {"policy": policy, "slots": slots, "refresh_interval": interval, **result.to_dict()}

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = ThreadPoolExecutor(cores)
    try:
        runs = [threads.submit(run, *case) for case in product(policies, sizes, intervals)]
        yield from (finished.result() for finished in as_completed(runs))
    finally:
        has_ended.set()
        threads.shutdown(cancel_futures=True)
