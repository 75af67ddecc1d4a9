"""What `moeplace balance` shows: figures, a table and a picture."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from moeplace import ExpertLayout
from moeplace._native import write_output
from moeplace.balancing.counts import Counts


def figures(layout: ExpertLayout, counts: Counts, gpus: int) -> dict[str, Any]:
    """Layers without any load, such as dense ones, are left out of the means."""
    is_used = counts.is_used
    balance = layout.balance[is_used]
    by_step = None
    if len(counts.values) > 1:
        means = peaks = 0.0
        for layer in np.flatnonzero(is_used):
            shares = counts.values[:, layer] / layout.replicas[layer]
            loads = shares[:, layout.physical_to_logical[layer]].reshape(len(shares), gpus, -1)
            means += loads.sum() / gpus
            peaks += loads.sum(axis=2).max(axis=1).sum()
        by_step = means / peaks
    return {
        "balance": balance.mean(),
        "worst_balance": balance.min(),
        "step_balance": by_step,
        "layer_balance": layout.balance.tolist(),
    }


def print_report(report: dict[str, Any], previous: str | None) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    layers, idle = report["num_layers"], report["idle_layers"]
    console.print(
        f"Loads: {_some(layers, 'layer')}{f' ({idle} without load)' if idle else ''} of "
        f"{_some(report['num_experts'], 'expert')}, in {_some(report['steps'], 'step')}\n"
        f"Layout: {_some(report['slots'], 'slot')} a layer, on {_some(report['gpus'], 'GPU')} in "
        f"{_some(report['nodes'], 'node')}\n"
        "Balance is the mean GPU load over the largest; 1 is best.",
        soft_wrap=True,
    )
    columns = {"balance": "mean balance", "worst_balance": "worst layer"}
    if report["after"]["step_balance"] is not None:
        columns["step_balance"] = "step by step"
    table = Table("layout", *columns.values(), "slots moved", box=box.SIMPLE_HEAD)
    moved = f"{report['moves']:,} ({report['moved_fraction']:.1%})"
    for side, name, moves in [
        ("before", "before" if previous else "before (in order)", ""),
        ("after", "after", moved),
    ]:
        table.add_row(name, *(f"{report[side][key]:.3f}" for key in columns), moves)
    console.print(table)


def _some(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def draw(report: dict[str, Any], counts: Counts, title: str, path: str) -> None:
    """Each layer's balance before and after, above its moves."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(8, 5), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    is_used = counts.is_used
    layers = counts.used_layers
    for side, style in [("before", "s--"), ("after", ".-")]:
        balance = np.array(report[side]["layer_balance"])[is_used]
        top.plot(layers, balance, style, label=side, markerfacecolor="none")
    top.set_ylabel("mean GPU load / largest (1 is best)")
    top.set_title(title, parse_math=False)
    top.grid(alpha=0.3)
    figure.legend(loc="outside right upper")
    bottom.bar(layers, np.array(report["layer_moves"])[is_used], color="gray")
    bottom.set(xlabel="layer", ylabel="slots moved")
    bottom.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.savefig(picture := io.BytesIO(), format=Path(path).suffix[1:] or "png", dpi=130)
    write_output("plot", path, picture.getvalue())
