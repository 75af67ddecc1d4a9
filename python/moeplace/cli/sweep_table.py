"""The table of a sweep."""

from itertools import groupby, zip_longest
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from moeplace import Trace
from moeplace.sizes import format_size

COLUMNS = {
    "misses_per_token": ("misses\n/token", ".1f"),
    "loads_per_token": ("loads\n/token", ".1f"),
    "hit_rate": ("hit\nrate", ".1%"),
    "stall_free_tokens": ("stall-\nfree", ".1%"),
    "estimated_stall_ms": ("est. stall\nms/token", ".1f"),
}


def print_sweep(trace: Trace, rows: list[dict[str, Any]]) -> None:
    """`rows` are in order of size, and ranked within each."""
    columns = {name: column for name, column in COLUMNS.items() if name in rows[0]}
    table = Table("slots", "policy", box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
    for heading, _ in columns.values():
        table.add_column(heading, justify="right")
    for slots, group in groupby(rows, lambda row: row["slots"]):
        ranked = list(group)
        sizes = [f"{slots:,} ({slots / (trace.num_layers * trace.num_experts):.0%})"]
        if memory := ranked[0]["memory_bytes"]:
            sizes.append(format_size(memory))
        for size, row in zip_longest(sizes, ranked):
            table.add_row(size, *_cells(row, columns) if row else ())
        table.add_section()

    console = Console(highlight=False)
    console.print(
        f"{rows[0]['tokens']:,} decode tokens, {trace.num_layers} layers, "
        f"top-{trace.top_k} of {trace.num_experts} experts"
    )
    console.print(table)
    console.print(
        "Misses are loads plus unplaced experts, and include first uses. optimal knows the "
        "future, and class-lru is llama.cpp's policy: both are yardsticks."
    )
    if "estimated_stall_ms" in columns:
        console.print("The stall is an estimate: each miss is one copy, and none overlaps compute.")


def _cells(row: dict[str, Any], columns: dict[str, tuple[str, str]]) -> list[str]:
    every = f", every {row['refresh_interval']}" if row["refresh_interval"] > 1 else ""
    return [
        row["policy"] + every,
        *(format(row[name], spec) for name, (_, spec) in columns.items()),
    ]
