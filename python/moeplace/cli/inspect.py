"""Show a checkpoint's layers, experts and sizes, from its headers alone."""

import argparse
import json
from itertools import groupby

from rich import box
from rich.console import Console
from rich.table import Table

from moeplace import Checkpoint, CheckpointError, ModelProfile, hub
from moeplace.sizes import format_size


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder, a file, or a model on the Hub")
    parser.add_argument(
        "--top-k",
        type=int,
        metavar="K",
        help="experts routed per token, if no config.json gives it",
    )


def run(arguments: argparse.Namespace) -> None:
    checkpoint, profile = _open(arguments.model, arguments.top_k)
    all_experts = sum(profile.expert_bytes) * profile.num_experts
    share = all_experts / max(profile.total_bytes, 1)
    if arguments.json:
        shards = checkpoint and list(map(str, checkpoint.shards))
        print(json.dumps(profile.to_dict() | {"expert_share": share, "shards": shards}))
        return

    sizes = dict.fromkeys(map(format_size, (min(profile.expert_bytes), max(profile.expert_bytes))))
    facts = Table.grid(padding=(0, 2))
    facts.add_row("MoE layers", f"{len(profile.moe_layers)} ({_ranges(profile.moe_layers)})")
    facts.add_row("MTP layers", str(profile.mtp_layers))
    facts.add_row("experts", f"{profile.num_experts} a layer, top-{profile.top_k}")
    facts.add_row("one expert", f"{' to '.join(sizes)}; a slot is {profile.slot_bytes:,} bytes")
    facts.add_row("all experts", f"{format_size(all_experts)}, {share:.1%} of the model")
    facts.add_row("all tensors", "about " * profile.estimated + format_size(profile.total_bytes))
    if checkpoint:
        facts.add_row("shards", str(len(checkpoint.shards)))
    for warning in profile.warnings:
        facts.add_row("warning", warning)
    # Tensor names come from the file, so they must not be interpreted as markup or control codes.
    console = Console(highlight=False, markup=False, emoji=False)
    console.print(facts, _parts(checkpoint) if checkpoint else "")


def _open(model: str, top_k: int | None) -> tuple[Checkpoint | None, ModelProfile]:
    """A model on the Hub is not downloaded, so like a configuration it has only a profile."""
    if hub.is_remote(model):
        return None, ModelProfile.load(model)
    try:
        checkpoint = Checkpoint(model, top_k=top_k)
    except CheckpointError:
        if top_k is not None:
            raise
        return None, ModelProfile.load(model)
    return checkpoint, checkpoint.profile


def _parts(checkpoint: Checkpoint) -> Table:
    first = checkpoint.profile.moe_layers[0]
    parts = Table(f"an expert of layer {first}", "type", "shape", "size", box=box.SIMPLE_HEAD)
    for part in checkpoint.expert_layout(0):
        parts.add_row(
            repr(part.name)[1:-1], part.encoding, str(part.shape), format_size(part.nbytes)
        )
    return parts


def _ranges(numbers: list[int]) -> str:
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda p: p[1] - p[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
