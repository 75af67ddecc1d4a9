"""At the size of DeepSeek-V3: memory and time must not grow with the calls that a pool has seen."""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from moeplace import ExpertPool, place_experts

LAYERS, EXPERTS, STRETCH, STRETCHES = 58, 256, 2000, 90
STATUS = Path("/proc/self/smaps_rollup")


def resident_mib():
    (line,) = (line for line in STATUS.read_text().splitlines() if line.startswith("Anonymous:"))
    return int(line.split()[1]) / 1024


def long_run(policy):
    """No public trace is this large, so the routing is random, with a skew."""
    rng = np.random.default_rng(0)
    ids = np.empty((STRETCH, LAYERS, 8), np.int32)
    for token in ids:
        token[:] = rng.random(token.shape) ** 2 * EXPERTS
    size = {"slots_per_layer": 64} if policy == "tide" else {"slots": 64 * LAYERS}
    before, pool = resident_mib(), ExpertPool(LAYERS, EXPERTS, policy=policy, **size)
    for _ in range(STRETCHES):
        start = time.perf_counter()
        for token in rng.integers(len(ids), size=STRETCH):
            for layer, routing in enumerate(ids[token]):
                place_experts(pool, layer, routing)
        print(time.perf_counter() - start, resident_mib() - before)


@pytest.mark.skipif(not STATUS.exists(), reason="reads Linux's count of resident memory")
@pytest.mark.parametrize("policy", ["predictive", "lru", "lfu", "tide"])
def test_long_run(report, policy):
    # In this process the pool could live in memory that other benchmarks have freed.
    output = subprocess.check_output([sys.executable, __file__, policy], text=True)
    seconds, mib = np.loadtxt(output.splitlines()).T
    early = STRETCHES // 10
    report(
        f"{STRETCHES * STRETCH * LAYERS:,} calls, {LAYERS} layers x {EXPERTS} experts",
        policy=f"`{policy}`",
        memory_after_a_tenth=f"{mib[early]:.1f} MiB",
        at_the_end=f"{mib[-1]:.1f} MiB",
        late_time_over_early=f"{seconds[-early:].min() / seconds[:early].min():.2f}",
    )
    # A leak of two bytes a token would fail this.
    assert mib[early:].max() - mib[early] < 0.25


if __name__ == "__main__":
    long_run(sys.argv[1])
