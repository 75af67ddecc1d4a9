"""How fast traces replay, and how that grows."""

import sys
import time

import numpy as np
import pytest

from moeplace import Trace, simulate
from peak import measure
from support import public_trace


@pytest.mark.parametrize("options", [{}, {"hashpower": 14}], ids=["default", "tuned"])
def test_lru_against_libcachesim(tmp_path, report, options):
    """Theirs reads its fastest format, fixed binary records, from the page cache."""
    libcachesim = pytest.importorskip("libcachesim")
    trace, slots = public_trace("qwen3-30b-wiki"), 1536
    records = np.zeros(
        trace.experts.size, [("time", "<u4"), ("id", "<u8"), ("size", "<u4"), ("next", "<i8")]
    )
    records["id"] = (
        trace.experts + np.arange(trace.num_layers)[:, None] * trace.num_experts
    ).ravel()
    records["size"] = 1
    records.tofile(tmp_path / "ids")
    seconds = []
    for _ in range(9):
        reader = libcachesim.TraceReader(
            str(tmp_path / "ids"), libcachesim.TraceType.ORACLE_GENERAL_TRACE
        )
        cache, start = libcachesim.LRU(slots, **options), time.perf_counter()
        miss_ratio, _ = cache.process_trace(reader)
        middle = time.perf_counter()
        result = simulate(trace, slots=slots, policy="lru")
        seconds.append((time.perf_counter() - middle, middle - start))
    # Theirs takes one id at a time, so it may evict what the same token is about to use.
    assert 1 - result.hit_rate == pytest.approx(miss_ratio, rel=0.02)
    ours, theirs = trace.experts.size / np.median(seconds, axis=0) / 1e6
    report(
        "Replay with `lru`, million ids a second",
        their_hash_table="sized to the cache" if options else "default",
        ours=f"{ours:.0f}",
        libcachesim=f"{theirs:.1f}",
        speed_up=f"{ours / theirs:.1f}x",
    )


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's count of resident memory")
@pytest.mark.parametrize("times", [1, 10])
def test_a_whole_sweep(tmp_path, report, times):
    ids = np.tile(public_trace("qwen3-30b-wiki").experts, (times, 1, 1))
    Trace(ids, 128).save(tmp_path / "t.npz")
    code = 'assert main(["simulate", sys.argv[1], "--json"]) == 0'
    seconds, busy, mib, output = measure("from moeplace.cli import main", code, tmp_path / "t.npz")
    assert output.count('"policy"') == 40
    report(
        "`moeplace simulate` with no flags",
        ids=f"{ids.size:,}",
        time=f"{seconds:.1f} s",
        cores_busy=f"{busy / seconds:.1f}",
        peak_memory=f"{mib:.0f} MiB",
    )
