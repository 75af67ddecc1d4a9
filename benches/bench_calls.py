"""The cost of a call from Python, on real routing. Ours includes reading `.slots` and `.loads`."""

import time

import numpy as np
import pytest

import moeplace
from models import write_sparse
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


def options_for(policy, trace):
    """Room for a quarter of the experts. `predictive` gets one pool, its best and slowest case."""
    slots = trace.num_experts // 4
    if policy == "predictive":
        return {"policy": policy, "slots": slots * trace.num_layers}
    return {"policy": policy, "slots_per_layer": slots}


def in_parts(calls, size):
    return [calls[start : start + size] for start in range(0, len(calls) - size + 1, size)]


def serving(impl, pool, prefill=False):
    place = impl.place_experts

    def decode(calls):
        for layer, routing in calls:
            p = place(pool, layer, routing)
            _ = p.slots
            _ = p.loads

    def prompt(calls):
        for layer, routing in calls:
            p = place(pool, layer, routing, prefill=True)
            _ = p.slots
            _ = p.loads

    return prompt if prefill else decode


def rival_serving(place):
    def run(calls):
        for layer, routing in calls:
            place(layer, routing)

    return run


def percentile_99(pool, calls, prefill):
    """Nanoseconds, with one reading of the clock included."""
    clock, place, times = time.perf_counter_ns, moeplace.place_experts, []
    for layer, routing in calls:
        start = clock()
        p = place(pool, layer, routing, prefill=prefill)
        _ = p.slots
        _ = p.loads
        times.append(clock() - start)
    return np.percentile(times, 99)


@pytest.fixture
def compare(race, report, trace):
    """Makes one pass over `calls`, in 96 parts. A policy that learns would gain from a second."""

    def run(name, calls, rivals, prefill=False, **options):
        def new_pool(impl):
            return impl.ExpertPool(trace.num_layers, trace.num_experts, **options)

        pool, size = new_pool(moeplace), max(len(calls) // 96, trace.num_layers)
        parts, steps = in_parts(calls, size), in_parts(calls, trace.num_layers)
        sides = {
            "ours": (serving(moeplace, pool, prefill), parts),
            **{rival: (rival_serving(place), parts) for rival, place in rivals.items()},
            "reference": (serving(reference, new_pool(reference), prefill), steps),
        }
        seconds = race(sides, len(parts))
        ns = {side: seconds[side] / len(work[0]) * 1e9 for side, (_, work) in sides.items()}
        p99 = percentile_99(new_pool(moeplace), calls, prefill)
        for rival in rivals:
            report(
                f"Cost of a call, top-{trace.top_k} of {trace.num_experts}",
                call=name,
                ours=f"{ns['ours']:,.0f} ns",
                p99=f"{p99:,.0f} ns",
                other_side=f"{rival}, {ns[rival]:,.0f} ns",
                speed_up=f"{ns[rival] / ns['ours']:.1f}x",
                over_reference=f"{ns['reference'] / ns['ours']:.0f}x",
            )
        assert pool.stats().loads > 0
        assert pool.stats().hits > 0

    return run


@pytest.mark.parametrize("policy", ["lru", "lfu", "predictive"])
def test_one_token(compare, trace, policy):
    slots, calls = trace.num_experts // 4, calls_of(trace.experts, 1)
    rivals = {"OrderedDict": OrderedDictLru(trace.num_layers, slots).place}
    compare(f"`{policy}`, 1 token", calls, rivals, **options_for(policy, trace))


def test_tide(compare, trace):
    slots, calls = trace.num_experts // 4, calls_of(trace.experts, 32) * 4
    rival = NumpyTide(trace.num_layers, trace.num_experts, slots)
    rivals = {"numpy with `setdiff1d`": rival.with_setdiff1d, "numpy with `set`": rival.with_sets}
    compare("`tide`, 32 tokens", calls, rivals, policy="tide", slots_per_layer=slots)


@pytest.mark.parametrize("policy", ["lru", "predictive"])
def test_prefill(compare, trace, policy):
    def count(_, routing):
        return np.bincount(routing.ravel(), minlength=trace.num_experts)

    # A router has just written its ids, so they come from a cache: four layers' arrays take turns.
    prompt = calls_of(np.resize(trace.experts, (8192, *trace.experts.shape[1:])), 8192)
    calls = [(layer, prompt[layer % 4][1]) for layer in range(trace.num_layers)] * 48
    options = options_for(policy, trace)
    compare(f"`{policy}`, prefill of 8,192", calls, {"`bincount`": count}, True, **options)


def test_growth(race, report):
    """No model spans these sizes, so the routing is uniform and the pools start full."""
    sizes = [(50, experts, 12 * experts) for experts in (8, 32, 128, 1024)]
    sizes += [(200, 1024, slots) for slots in (100, 1000, 10_000, 100_000)]
    sides, pools, rng = {}, {}, np.random.default_rng(0)
    for size in sizes:
        layers, experts, slots = size
        calls = calls_of(rng.integers(0, experts, (80_000 // layers, layers, 8)), 1)
        initial = rng.permutation(layers * experts).reshape(layers, experts) < slots
        pools[size] = moeplace.ExpertPool(
            layers, experts, slots=slots, policy="lru", initial=initial
        )
        sides[str(size)] = (serving(moeplace, pools[size]), in_parts(calls, 4000))
    seconds = race(sides, 40)
    for size, pool in pools.items():
        stats = pool.stats()
        assert stats.evictions > 0
        report(
            "Growth of an `lru` decode call",
            **dict(zip(("layers", "experts", "slots"), size, strict=True)),
            loads_a_call=f"{stats.loads / stats.calls:.1f}",
            time=f"{seconds[str(size)] / 4000 * 1e9:,.0f} ns",
        )


@pytest.mark.parametrize("policy", ["lru", "predictive"])
def test_serving_hits(race, report, trace, tmp_path, policy):
    """Both sides have room for every expert. Ours runs the loop, and reads `ready.slots`."""
    layers, experts = trace.num_layers, trace.num_experts
    shapes = {f"h.{layer}.experts.w": ("U8", [experts, 1, 64]) for layer in range(layers)}
    write_sparse(tmp_path / "model.safetensors", shapes)
    checkpoint = moeplace.Checkpoint(tmp_path, top_k=trace.top_k)
    cache = moeplace.ExpertCache(checkpoint, slots=layers * experts, policy=policy)

    def ours(calls):
        serve = cache.serve
        for layer, routing in calls:
            for ready in serve(layer, routing):
                _ = ready.slots

    calls = calls_of(trace.experts[~trace.prefill], 1)
    theirs, parts = rival_serving(OrderedDictLru(layers, experts).place), in_parts(calls, 1024)
    ours(calls), theirs(calls)
    loads = cache.stats().loads
    seconds = race({"ours": (ours, parts), "theirs": (theirs, parts)}, 300)
    assert cache.stats().loads == loads
    report(
        "`ExpertCache.serve` for one token, with only hits",
        policy=policy,
        ours=f"{seconds['ours'] / 1024 * 1e9:,.0f} ns",
        OrderedDict_LRU=f"{seconds['theirs'] / 1024 * 1e9:,.0f} ns",
        speed_up=f"{seconds['theirs'] / seconds['ours']:.1f}x",
    )
