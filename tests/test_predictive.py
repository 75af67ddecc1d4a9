"""How few experts `predictive` loads. Loads are counts, the same on every machine."""

import numpy as np
import pytest

import moeplace
from moeplace import ExpertPool, Trace, place_experts, prefetch_experts, reference, simulate
from moeplace.cli.demo import bundled_trace
from support import baselines, contents, public_trace, resident
from workloads import batched, hard_cases, one_after_another

GRANITE = bundled_trace().decode_only()
CASES = hard_cases(GRANITE, 384)


def best_rival(trace, **options):
    return min(simulate(trace, policy=p, **options).misses_per_token for p in ("lru", "class-lru"))


def test_it_is_the_default(impl):
    assert impl.ExpertPool(1, 1, slots=1).policy == "predictive"


def test_loads_on_the_public_traces():
    ratios = []
    for row in baselines():
        loads = simulate(public_trace(row["trace"]).decode_only(), slots=row["slots"]).loads
        assert loads <= 0.97 * min(row["class_lru"], row["lru_per_layer"]), row
        ratios.append(loads / row["class_lru"])
    assert np.exp(np.log(ratios).mean()) <= 0.87


@pytest.mark.parametrize("case", CASES)
def test_hard_cases(case):
    trace, options = CASES[case]
    assert simulate(trace, **options).misses_per_token < best_rival(trace, **options)


def test_a_change_of_topic_in_which_every_expert_changes_its_role():
    before, after = GRANITE.experts[:1500], GRANITE.experts[1500:1600, ::-1]
    both = one_after_another(Trace(before, 32), Trace(after, 32))
    loads = {
        policy: simulate(both, slots=384, policy=policy).loads
        - simulate(Trace(before, 32), slots=384, policy=policy).loads
        for policy in ("predictive", "lru", "class-lru")
    }
    assert loads.pop("predictive") < min(loads.values())


def test_routing_that_never_repeats_falls_back_on_frequency():
    rng = np.random.default_rng(0)
    ids = (rng.gumbel(size=(1500, 8, 64)) - np.log(np.arange(1, 65))).argsort()[..., -4:]
    assert simulate(Trace(ids, 64), slots=128).misses_per_token < best_rival(
        Trace(ids, 64), slots=128
    )


def test_a_cycle_is_learned():
    ids = np.arange(600).reshape(-1, 1, 1) % 12 + np.zeros((4, 1), int)
    loads = [
        simulate(Trace(ids, 12), slots=24, policy=p).loads for p in ("predictive", "optimal", "lru")
    ]
    assert loads[0] < 1.2 * loads[1] < loads[2]


def test_request_ids_help_when_rows_change_places():
    trace = batched(GRANITE, 3)
    order = np.lexsort([np.random.default_rng(0).random(trace.num_tokens), trace.step])
    shuffled = {"experts": trace.experts[order], "num_experts": 32, "step": trace.step}
    told = simulate(Trace(**shuffled, request=trace.request[order]), slots=500)
    assert told.loads < 0.99 * simulate(Trace(**shuffled), slots=500).loads


def test_a_layer_that_is_no_longer_called_gives_up_its_slots():
    pool = ExpertPool(2, 8, slots=5)
    for _ in range(50):
        place_experts(pool, 1, [0, 1, 2])
    for token in range(100):
        place_experts(pool, 0, [token % 5])
    assert resident(pool, 1) == []


def test_a_prefetched_expert_outlasts_the_calls_before_its_layer():
    pool, kept = ExpertPool(24, 32, slots=300), []
    for token in GRANITE.experts[:40]:
        for layer in range(24):
            if layer == 10:
                prefetch_experts(pool, 12, token[12])
            p = place_experts(pool, layer, token[layer])
            kept += [p.hits] * (layer == 12)
    assert kept == [8] * 40


def test_clear_and_resize_keep_what_was_learned():
    def loads(pool):
        return sum(
            len(place_experts(pool, *c).loads) for t in GRANITE.experts[:60] for c in enumerate(t)
        )

    pool = ExpertPool(24, 32, slots=300)
    first = loads(pool)
    pool.resize(slots=0)
    pool.resize(slots=300)
    pool.clear()
    assert loads(pool) < 0.9 * first


@pytest.mark.parametrize(
    ("layers", "experts", "tokens", "steps"),
    [(1, 32, 3, 3000), (2, 200, 70, 45), (2, 32, 150, 20), (10, 4096, 32, 36), (3, 70_000, 2, 20)],
    ids=["the ring wraps", "too many requests", "too many rows", "a short ring", "no ring"],
)
def test_the_reference_agrees_at_the_limits(layers, experts, tokens, steps):
    rng = np.random.default_rng(0)
    ids = np.resize(GRANITE.experts, (steps, tokens, layers, 8)) * (experts // 32)
    pools = {
        impl: impl.ExpertPool(layers, experts, slots=22 * layers) for impl in (moeplace, reference)
    }
    for step in ids:
        requests = rng.integers(0, 2 * tokens, tokens) if tokens > 1 else None
        for layer in np.flatnonzero(rng.random(layers) < 0.95):
            ours, theirs = (
                contents(impl.place_experts(pool, layer, step[:, layer], requests=requests))
                for impl, pool in pools.items()
            )
            assert ours == theirs
