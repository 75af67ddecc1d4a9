"""The cost of a call from Python, on real routing. Ours includes reading `.slots` and `.loads`."""

import time

import numpy as np
import pytest

import moeplace
from moeplace import reference
from moeplace.cli.demo import bundled_trace
from rivals import NumpyTide, OrderedDictLru
from support import PUBLIC_TRACES, public_trace


@pytest.fixture(scope="module")
def trace():
    """Qwen3-30B-A3B (top-8 of 128), or without the public traces, Granite (top-8 of 32)."""
    return public_trace("qwen3-30b-wiki") if PUBLIC_TRACES.exists() else bundled_trace()


def calls_of(ids, tokens):
    """(layer, routing) in serving order, as the int64 arrays that torch's top-k gives."""
    steps = ids[: len(ids) // tokens * tokens].reshape(-1, tokens, *ids.shape[1:]).swapaxes(1, 2)
    steps = np.ascontiguousarray(steps[:, :, 0] if tokens == 1 else steps, np.int64)
    return [call for step in steps for call in enumerate(step)]


def serving(impl, pool, calls, prefill=False):
    place = impl.place_experts

    def decode():
        for layer, routing in calls:
            p = place(pool, layer, routing)
            _ = p.slots
            _ = p.loads

    def prompt():
        for layer, routing in calls:
            p = place(pool, layer, routing, prefill=True)
            _ = p.slots
            _ = p.loads

    return prompt if prefill else decode


def rival_serving(place, calls):
    def run():
        for layer, routing in calls:
            place(layer, routing)

    return run


def percentile_99(pool, calls, prefill):
    """Nanoseconds, with one reading of the clock included."""
    clock, place, times = time.perf_counter_ns, moeplace.place_experts, []
    for layer, routing in calls * max(1, 500 // len(calls)):
        start = clock()
        p = place(pool, layer, routing, prefill=prefill)
        _ = p.slots
        _ = p.loads
        times.append(clock() - start)
    return np.percentile(times, 99)


@pytest.fixture
def compare(race, report, trace):
    def run(name, calls, rival, place, prefill=False, **options):
        pools = {
            impl: impl.ExpertPool(trace.num_layers, trace.num_experts, **options)
            for impl in (moeplace, reference)
        }
        sample = calls[: max(trace.num_layers, len(calls) // 16)]  # The reference is slow.
        sides = {
            "ours": serving(moeplace, pools[moeplace], calls, prefill),
            "rival": rival_serving(place, calls),
            "reference": serving(reference, pools[reference], sample, prefill),
        }
        seconds = race(sides)
        ours, theirs = (seconds[side] / len(calls) * 1e9 for side in ("ours", "rival"))
        report(
            f"Cost of a call, top-{trace.top_k} of {trace.num_experts}",
            call=name,
            ours=f"{ours:,.0f} ns",
            p99=f"{percentile_99(pools[moeplace], calls, prefill):,.0f} ns",
            other_side=f"{rival}, {theirs:,.0f} ns",
            speed_up=f"{theirs / ours:.1f}x",
            over_reference=f"{seconds['reference'] / len(sample) * 1e9 / ours:.0f}x",
        )
        stats = pools[moeplace].stats()
        assert stats.loads > 0
        assert stats.hits > 0

    return run


@pytest.mark.parametrize("policy", ["lru", "lfu"])
def test_one_token(compare, trace, policy):
    slots, calls = trace.num_experts // 4, calls_of(trace.experts, 1)
    rival = OrderedDictLru(trace.num_layers, slots).place
    compare(
        f"`{policy}`, 1 token", calls, "OrderedDict", rival, policy=policy, slots_per_layer=slots
    )


def test_tide(compare, trace):
    slots, calls = trace.num_experts // 4, calls_of(trace.experts, 32)
    rival = NumpyTide(trace.num_layers, trace.num_experts, slots).place
    compare("`tide`, 32 tokens", calls, "numpy", rival, policy="tide", slots_per_layer=slots)


@pytest.mark.parametrize("policy", ["lru"])
def test_prefill(compare, trace, policy):
    def count(_, routing):
        return np.bincount(routing.ravel(), minlength=trace.num_experts)

    calls = calls_of(np.resize(trace.experts, (8192, *trace.experts.shape[1:])), 8192)
    options = {"policy": policy, "slots_per_layer": trace.num_experts // 4}
    compare(f"`{policy}`, prefill of 8,192", calls, "bincount", count, prefill=True, **options)


def test_growth(race, report):
    """No model spans these sizes, so the routing is uniform and the pools start full."""
    sizes = [(48, experts, 12 * experts) for experts in (8, 32, 128, 1024)]
    sizes += [(200, 1024, slots) for slots in (100, 1000, 10_000, 100_000)]
    sides, pools, rng = {}, {}, np.random.default_rng(0)
    for size in sizes:
        layers, experts, slots = size
        ids = rng.integers(0, experts, (48_000 // layers, layers, 8))
        initial = rng.permutation(layers * experts).reshape(layers, experts) < slots
        pools[size] = moeplace.ExpertPool(
            layers, experts, slots=slots, policy="lru", initial=initial
        )
        sides[str(size)] = serving(moeplace, pools[size], calls_of(ids, 1))
    seconds = race(sides)
    for size, pool in pools.items():
        stats = pool.stats()
        assert stats.evictions > 0
        report(
            "Growth of an `lru` decode call",
            **dict(zip(("layers", "experts", "slots"), size, strict=True)),
            loads_a_call=f"{stats.loads / stats.calls:.1f}",
            time=f"{seconds[str(size)] / 48_000 * 1e9:.0f} ns",
        )
