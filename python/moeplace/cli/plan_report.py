"""A plan, for people."""

from itertools import accumulate, pairwise

from rich.console import Console
from rich.table import Table
from rich.text import Text

from moeplace import ModelProfile, Plan
from moeplace.planning.fields import Allocation
from moeplace.sizes import format_size

_BAR_WIDTH = 60
# Letters keep the bar readable without colour, and in any encoding.
_CONTENTS = {
    "weights": ("W", "other weights", "blue"),
    "mtp": ("M", "MTP layers", "magenta"),
    "kv_cache": ("K", "KV cache", "yellow"),
    "experts": ("E", "experts", "green"),
    "staging": ("S", "staging", "cyan"),
    "rounding": ("R", "rounding of pinned buffers", "red"),
}
_LEVEL_STYLES = {"decision": "green", "warning": "yellow", "rejection": "dim"}


def print_plan(
    plan: Plan, profile: ModelProfile, expected: dict[str, float] | None, command: str
) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    size = f"{'about ' * profile.estimated}{format_size(profile.total_bytes)}"
    console.print(
        f"{size}: {len(profile.moe_layers)} MoE layers, top-{profile.top_k} of "
        f"{profile.num_experts} experts of {format_size(profile.slot_bytes)}"
    )
    runtime, context = plan.runtime or "moeplace", f"{plan.context_tokens:,} tokens"
    console.print(f"{plan.residency} on {runtime}, {plan.worker} worker, {context}", style="bold")
    if plan.hardware.unified and plan.device_budget_bytes:
        _print_tier(console, "unified", plan.device_budget_bytes, list(plan.allocations))
    else:
        for tier in ("device", "host"):
            if parts := [part for part in plan.allocations if part.tier == tier]:
                _print_tier(console, tier, getattr(plan, f"{tier}_budget_bytes"), parts)

    reasons = Table.grid(padding=(0, 2))
    for reason in plan.explanation:
        reasons.add_row(Text(reason.level, _LEVEL_STYLES[reason.level]), reason.detail)
    if expected:
        rate, loads = expected["hit_rate"], expected["loads_per_token"]
        reasons.add_row("expected", f"a hit rate of {rate:.1%}, and {loads:.1f} loads per token")
    console.print("", reasons, "", sep="\n")
    # Not through the console: a wrapped line cannot be pasted.
    print(command)


def _print_tier(console: Console, name: str, budget: int, parts: list[Allocation]) -> None:
    ends = list(accumulate((part.bytes for part in parts), initial=0))
    bar, legend = Text(), Table.grid(padding=(0, 1, 0, 2), pad_edge=True)
    for part, (start, end) in zip(parts, pairwise(ends), strict=True):
        letter, label, style = _CONTENTS[part.content]
        bar.append(letter * (end * _BAR_WIDTH // budget - start * _BAR_WIDTH // budget), style)
        legend.add_row(Text(letter, style), label, format_size(part.bytes))
    console.print(f"\n{name}: {format_size(ends[-1])} of a budget of {format_size(budget)}")
    console.print(Text.assemble("[", bar, ("." * (_BAR_WIDTH - len(bar)), "dim"), "]"), legend)
