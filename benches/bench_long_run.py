"""`predictive` at the size of DeepSeek-V3: memory and time must not grow with the tokens seen."""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from moeplace import ExpertPool, place_step

LAYERS, EXPERTS, STRETCH = 58, 256, 2000
STATUS = Path("/proc/self/smaps_rollup")


def resident_mib():
    (line,) = (line for line in STATUS.read_text().splitlines() if line.startswith("Anonymous:"))
    return int(line.split()[1]) / 1024


def long_run():
    """No public trace is this large, so the routing is random, with a skew."""
    rng = np.random.default_rng(0)
    ids = np.empty((STRETCH, 1, LAYERS, 8), np.int32)
    for token in ids:
        token[:] = rng.random(token.shape) ** 2 * EXPERTS
    before, pool = resident_mib(), ExpertPool(LAYERS, EXPERTS, slots=3712)
    for _ in range(25):
        start = time.perf_counter()
        for token in rng.integers(len(ids), size=STRETCH):
            place_step(pool, ids[token])
        print(time.perf_counter() - start, resident_mib() - before)


@pytest.mark.skipif(not STATUS.exists(), reason="reads Linux's count of resident memory")
def test_long_run(report):
    # In this process the pool could live in memory that other benchmarks have freed.
    output = subprocess.check_output([sys.executable, __file__], text=True)
    seconds, mib = np.loadtxt(output.splitlines()).T
    assert mib[0] > 0
    for stretches in (5, 25):
        report(
            "A long run of `predictive`, 58 layers x 256 experts",
            tokens=f"{stretches * STRETCH:,}",
            resident_memory=f"{mib[stretches - 1]:.1f} MiB",
            time_a_layer=f"{seconds[:stretches][-4:].min() / STRETCH / LAYERS * 1e9:,.0f} ns",
        )


if __name__ == "__main__":
    long_run()
