"""Times the sides of a comparison in turns, and prints their ratios at the end of the run."""

import gc
import itertools
import statistics
import time
from collections import defaultdict

import pytest

import moeplace

TABLES = defaultdict(list)


def warmed(calls):
    for _, routing in calls:
        routing.tobytes()
    return calls


@pytest.fixture
def report():
    """Adds a row, given as keywords, to the table with this title."""
    return lambda title, **row: TABLES[title].append(row)


@pytest.fixture
def race(benchmark):
    """Returns the median seconds that each side takes for a part of the work.

    Each side is a function and a list of parts for it. pytest-benchmark times the first side. The
    others run between its rounds, off its clock, so that a machine whose speed drifts treats all
    alike. Each finds its routing in the cache, as it would just after the router has written it.
    """

    def run(sides, rounds):
        (ours, (our_side, our_parts)), *others = sides.items()
        times, turns = defaultdict(list), itertools.count()

        def run_others():
            turn = next(turns)
            for name, (side, parts) in others:
                part = warmed(parts[turn % len(parts)])
                start = time.perf_counter()
                side(part)
                times[name].append(time.perf_counter() - start)
            return (warmed(our_parts[turn % len(our_parts)]),), {}

        gc.collect()
        gc.freeze()  # The prepared inputs must not slow the collections of a side that makes some.
        benchmark.pedantic(our_side, setup=run_others, rounds=rounds)
        gc.unfreeze()
        medians = {name: statistics.median(seconds) for name, seconds in times.items()}
        benchmark.extra_info.update(medians)
        return {ours: benchmark.stats.stats.median} | medians

    return run


def pytest_terminal_summary(terminalreporter):
    write = terminalreporter.write_line
    write(f"moeplace {moeplace.__version__}, {moeplace.INSTRUCTION_SET} kernels")
    for title, rows in TABLES.items():
        cells = [
            [name.replace("_", " ") for name in rows[0]],
            *(map(str, r.values()) for r in rows),
        ]
        cells = [list(row) for row in cells]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        cells.insert(1, ["-" * width for width in widths])
        write(f"\n{title}\n")
        for row in cells:
            write(f"| {' | '.join(map(str.ljust, row, widths))} |")
