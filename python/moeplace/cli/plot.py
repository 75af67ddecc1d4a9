"""The picture of a sweep."""

import io
from pathlib import Path
from typing import Any

from moeplace._native import write_atomically

YARDSTICKS: dict[str, dict[str, Any]] = {
    "class-lru": {"linestyle": "--"},
    "optimal": {"linestyle": ":", "color": "black"},
}


def draw(rows: list[dict[str, Any]], title: str, path: str) -> None:
    """Misses against memory, with a line for each policy and refresh interval."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    in_bytes = rows[0]["memory_bytes"] is not None
    lines: dict[tuple[str, int], list[tuple[float, float]]] = {}
    for row in rows:
        memory = row["memory_bytes"] / 2**30 if in_bytes else row["slots"]
        lines.setdefault((row["policy"], row["refresh_interval"]), []).append(
            (memory, row["misses_per_token"])
        )
    for (policy, interval), points in lines.items():
        style: dict[str, Any] = {"linewidth": 2.6 if policy == "predictive" else 1.2}
        label = policy if interval == 1 else f"{policy}, refresh every {interval}"
        axes.plot(
            *zip(*points, strict=True),
            marker=".",
            label=label,
            **style | YARDSTICKS.get(policy, {}),
        )
    axes.set_xlabel("fast memory for experts (GiB)" if in_bytes else "slots")
    axes.set_ylabel("misses per token (lower is better)")
    axes.set_title(title, parse_math=False)
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(picture := io.BytesIO(), format=Path(path).suffix[1:] or "png", dpi=130)
    write_atomically(path, picture.getvalue())
