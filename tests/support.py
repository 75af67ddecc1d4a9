"""What several test and benchmark files need."""

import csv
import os
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from moeplace import Trace

ROOT = Path(__file__).parent.parent
PUBLIC_TRACES = Path(os.environ.get("MOEPLACE_TRACES", ROOT.parent / "shared" / "traces"))
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
POLICIES = ("predictive", "lru", "lfu", "tide", "static")


def public_file(name):
    """A file of public data, which is not part of the project. Skips if it is absent."""
    if not (PUBLIC_TRACES / name).exists():
        pytest.skip("needs the public traces; see docs/benchmarks.md")
    return PUBLIC_TRACES / name


@cache
def public_trace(name):
    return Trace.load(public_file(f"{name}.npz"))


def baselines():
    """Rows of loads that other people's replays counted on the public traces."""
    with public_file("baselines.csv").open() as file:
        rows = list(csv.DictReader(file))
    return [{key: text if key == "trace" else int(text) for key, text in r.items()} for r in rows]


def mask(shape, *experts):
    """A bool array that is true at each (layer, expert)."""
    chosen = np.zeros(shape, bool)
    for expert in experts:
        chosen[expert] = True
    return chosen


def resident(pool, layer=0):
    return np.flatnonzero(pool.slot_map()[layer] >= 0).tolist()


def contents(placement):
    """All of a placement, as plain values."""
    arrays = {name: getattr(placement, name) for name in ("slots", "loads", "evicted", "unplaced")}
    plain = {name: (array.dtype, array.shape, array.tolist()) for name, array in arrays.items()}
    return plain | {"hits": placement.hits, "mode": placement.mode}


def granite_folder():
    """A real MoE model of 2.5 GiB. It is downloaded, unless `MOEPLACE_GRANITE` names a copy."""
    from huggingface_hub import snapshot_download

    return Path(os.environ.get("MOEPLACE_GRANITE") or snapshot_download(GRANITE))
