import json

import numpy as np
import pytest

from models import write_family
from moeplace import Trace, simulate
from moeplace.sizes import parse_size
from moeplace.traces.sweep import POLICIES

TRACE = Trace(np.random.default_rng(0).random((200, 4, 16)).argsort()[..., :2], 16)


@pytest.fixture
def run(command):
    TRACE.save("$t$.npz")
    np.save("ids.npy", np.pad(TRACE.experts % 4, [(0, 0), (1, 0), (0, 0)]))
    return lambda line: command(f"simulate {line}")


def test_the_default_sweep_is_ranked_and_equals_simulate(run):
    rows = json.loads(run("$t$.npz --json")[1])["results"]
    assert {(r["slots"], r["policy"]) for r in rows} == {
        (n, p) for n in (4, 8, 16, 32, 48) for p in POLICIES
    }
    assert rows == sorted(rows, key=lambda row: (row["slots"], row["misses_per_token"]))
    found = {row["policy"]: row["loads"] for row in rows if row["slots"] == 16}
    assert found["predictive"] == simulate(TRACE, slots=16).loads
    assert found["lru-per-layer"] == simulate(TRACE, slots_per_layer=4, policy="lru").loads


def test_sizes_intervals_and_the_stall(run):
    flags = "$t$.npz --slots 10,25% 30M --expert-size 1MiB --policy LRU "
    flags += "--refresh-interval 1 4 --bandwidth 1G/s"
    rows = json.loads(run(flags + " --json")[1])["results"]
    assert {(r["slots"], r["refresh_interval"]) for r in rows} == {
        (n, i) for n in (10, 16, 30) for i in (1, 4)
    }
    assert all(
        r["estimated_stall_ms"] == pytest.approx(r["misses_per_token"] / 1.024) for r in rows
    )
    status, table, _ = run(flags + " --plot p.svg")
    assert (status, "is an estimate" in table, "30 MiB" in table) == (0, True, True)
    with open("p.svg") as picture:  # noqa: PTH123
        assert "lru, refresh every 4" in picture.read()


def test_a_model_gives_the_experts_and_their_size(run, tmp_path):
    write_family(tmp_path)
    status, output, notices = run("--json --model . --slots 7680B ids.npy")
    assert (status, {row["slots"] for row in json.loads(output)["results"]}) == (0, {10})
    assert notices == "moeplace: ids.npy: dropped layers that are all zeros, as dense ones are: 0\n"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("absent", "absent"),
        ("--json", "give TRACE"),
        ("ids.npy", "give --num-experts or --model"),
        ("$t$.npz --slots 1G", "needs --expert-size"),
        ("$t$.npz --slots 1.5", "'1.5'"),
        ("$t$.npz --policy fifo", "'fifo'"),
        ("$t$.npz --refresh-interval 0", "from 1"),
        ("$t$.npz --bandwidth 1G", "needs --expert-size"),
        ("$t$.npz --expert-size lots", "not a size"),
    ],
)
def test_a_mistake_is_one_line(run, line, cause):
    status, output, error = run(line)
    assert (status, output, error.count("\n"), cause in error) == (2, "", 1, True)


def test_sizes():
    texts = ["24G", "24GB", "24 GiB", "1.5t", "100", ".5kb"]
    assert list(map(parse_size, texts)) == [24 << 30, 24 * 10**9, 24 << 30, 3 << 39, 100, 500]
