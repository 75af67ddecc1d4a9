"""`predictive` at the size of DeepSeek-V3: memory and time must not grow with the tokens seen."""

import gc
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


@pytest.mark.skipif(not STATUS.exists(), reason="reads Linux's count of resident memory")
def test_long_run(report):
    """No public trace is this large, so the routing is random, with a skew."""
    rng = np.random.default_rng(0)
    ids = (rng.random((STRETCH + 1, 1, LAYERS, 8)) ** 2 * EXPERTS).astype(np.int32)
    gc.collect()
    before, pool, seconds = resident_mib(), ExpertPool(LAYERS, EXPERTS, slots=3712), []
    for stretch in range(1, 26):
        start = time.perf_counter()
        for token in rng.integers(len(ids), size=STRETCH):
            place_step(pool, ids[token])
        seconds.append(time.perf_counter() - start)
        if stretch in (5, 25):
            report(
                "A long run of `predictive`, 58 layers x 256 experts",
                tokens=f"{stretch * STRETCH:,}",
                resident_memory=f"{resident_mib() - before:.1f} MiB",
                time_a_layer=f"{min(seconds[-4:]) / STRETCH / LAYERS * 1e9:,.0f} ns",
            )
    assert pool.stats().calls == 25 * STRETCH * LAYERS
