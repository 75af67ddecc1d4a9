"""How many experts each policy loads. These are counts, the same on every machine."""

import numpy as np
import pytest

from moeplace import Trace, simulate
from moeplace.traces.sweep import most_routed
from support import baselines, public_trace
from workloads import hard_cases, one_after_another

HELD_OUT = ("gpt-oss-120b-mixed", "qwen3-30b-wiki", "published/qwen1.5-moe-prose")
"""The policy was not tuned on these rows; see docs/benchmarks.md."""
SOURCES = ("deepseek-v2-lite-mixed", "granite-1b-chat", "mixtral-8x7b-chat", "qwen3-30b-code")
SOURCES += HELD_OUT


def geometric_mean(ratios):
    return np.exp(np.log(ratios).mean(axis=0))


def test_loads(report):
    cases = [(row["trace"], row["slots"]) for row in baselines()]
    extra = [(HELD_OUT[-1], slots) for slots in (168, 360, 720)]
    ratios = {}
    for name, slots in cases + extra:
        trace = public_trace(name).decode_only()
        base = simulate(trace, slots=slots, policy="class-lru")
        results = [
            simulate(trace, slots_per_layer=slots // trace.num_layers, policy="lru"),
            simulate(trace, slots=slots, policy="predictive"),
            simulate(trace, slots=slots, policy="optimal"),
        ]
        assert not any(result.unplaced for result in results)
        ratios[name, slots] = [result.loads / base.loads for result in results]
        label = name.removeprefix("published/") + " (held out)" * (name in HELD_OUT)
        add_row(report, label, slots, f"{base.loads_per_token:.1f}", ratios[name, slots])
    groups = {
        "**geometric mean**, without qwen1.5": cases,
        "geometric mean, tuned on": [case for case in ratios if case[0] not in HELD_OUT],
        "geometric mean, held out": [case for case in ratios if case[0] in HELD_OUT],
    }
    for label, group in groups.items():
        add_row(report, label, "", "", geometric_mean([ratios[case] for case in group]))


def add_row(report, label, slots, base, ratios):
    names = ("lru_per_layer", "predictive", "optimal")
    columns = {name: f"{ratio:.3f}" for name, ratio in zip(names, ratios, strict=True)}
    report("Loads, ClassLRU = 1", trace=label, slots=slots, ClassLRU_loads_a_token=base, **columns)


def against_rivals(misses):
    """`predictive`'s misses over `lru`'s and over `class-lru`'s."""
    ours = misses("predictive")
    return [ours / misses("lru"), ours / misses("class-lru")]


def add_case(report, case, ratios):
    means = geometric_mean(ratios)
    report(
        "Hard cases: misses of `predictive` over those of the others",
        case=case,
        lru=f"{means[0]:.2f}",
        ClassLRU=f"{means[1]:.2f}",
        worst_against_either=f"{np.max(ratios):.3f}",
    )
    assert np.min(ratios) > 0


def test_hard_cases(report):
    ratios = {}
    for name in SOURCES:
        source = public_trace(name).decode_only()
        for part in (4, 2):
            slots = source.num_layers * source.num_experts // part
            for case, (trace, options) in hard_cases(source, slots).items():

                def misses(policy, trace=trace, options=options):
                    return simulate(trace, policy=policy, **options).misses_per_token

                ratios.setdefault(case, []).append(against_rivals(misses))
    for case, values in ratios.items():
        add_case(report, case, values)


@pytest.mark.parametrize("tokens", [16, 64, 512])
def test_a_change_of_topic(report, tokens):
    ratios, topics = [], [public_trace(f"qwen3-30b-{topic}") for topic in ("code", "wiki")]
    for old, new in (topics, topics[::-1]):
        both = one_after_another(old, Trace(new.experts[:tokens], new.num_experts))
        for slots in (1536, 3072):

            def misses(policy, traces=(both, old), slots=slots):
                after, before = (simulate(t, slots=slots, policy=policy).loads for t in traces)
                return after - before

            ratios.append(against_rivals(misses))
    add_case(report, f"{tokens} tokens after a change of topic", ratios)


@pytest.mark.parametrize("name", SOURCES)
def test_bypass(report, name):
    trace, cells = public_trace(name).decode_only(), {}
    slots = trace.num_layers * trace.num_experts // 4
    for policy in ("predictive", "lru", "class-lru", "static"):
        initial = most_routed(trace, slots) if policy == "static" else None
        result = simulate(trace, slots=slots, policy=policy, on_miss="bypass", initial=initial)
        assert result.hits > 0
        cells[policy] = f"{result.loads_per_token:.1f} + {result.unplaced / result.tokens:.1f}"
    report("Bypass: loads + unplaced a token", trace=name.removeprefix("published/"), **cells)
