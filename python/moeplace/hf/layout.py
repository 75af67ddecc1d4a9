"""An expert's weights, as its module expects them, from the bytes of a slot.

Slots hold the bytes as they are on disk. Where those need converting, it is done at each use.
"""

import functools
import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moeplace import Checkpoint, CheckpointError, ExpertPart
from moeplace.hf.skeleton import Skeleton
from moeplace.hf.slots import Slots
from moeplace.hf.sources import Source


def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)
    return found


@dataclass
class Weight:
    """One of an expert's weights."""

    parts: list[str]
    """The parts of a slot that are joined to make it."""
    shape: tuple[int, ...]
    dtype: torch.dtype


def match_parts(
    skeleton: Skeleton, checkpoint: Checkpoint, sources: dict[str, Source]
) -> list[dict[str, Weight]]:
    """For each MoE layer, its experts' weights by name."""
    profile, layers = checkpoint.profile, []
    if profile.moe_layers != skeleton.moe_layers():
        raise CheckpointError(f"{profile.name}: its MoE layers are not those of its configuration")
    for layer, (prefix, module) in enumerate(skeleton.experts.items()):
        parts = dict(zip(checkpoint.expert(layer, 0), checkpoint.expert_layout(layer), strict=True))
        weights = {}
        for name, wanted in module.named_parameters():
            source = sources.get(f"{prefix}.{name}")
            found = [parts[piece] for piece in (source and source.pieces()) or [] if piece in parts]
            if not found or wanted.shape != (profile.num_experts, *_joined_shape(found)):
                raise CheckpointError(
                    f"{profile.name}: its tensors do not make {prefix}.{name}, of shape "
                    f"{tuple(wanted.shape)}, by joining alone"
                )
            weights[name] = Weight([part.name for part in found], wanted.shape[1:], wanted.dtype)
        layers.append(weights)
    return layers


def _joined_shape(parts: list[ExpertPart]) -> tuple[int, ...]:
    return (sum(part.shape[0] for part in parts), *parts[0].shape[1:])


class SlotLayout:
    """Where one layer's weights are in a slot."""

    def __init__(self, weights: dict[str, Weight], parts: list[ExpertPart]) -> None:
        by_name = {part.name: part for part in parts}
        self._weights = weights
        self._runs = {
            name: _runs([by_name[part] for part in w.parts]) for name, w in weights.items()
        }

    def scratch_bytes(self) -> int:
        """What one expert takes beside its slot while it is used."""
        return sum(
            math.prod(weight.shape) * weight.dtype.itemsize
            for name, weight in self._weights.items()
            if [torch_dtype(run[0].dtype) for run in self._runs[name]] != [weight.dtype]
        )

    def pieces(self, slots: Tensor) -> dict[str, list[Tensor]]:
        """By weight: views of its pieces in all `slots`, with the slot as the first axis."""

        def view(run: list[ExpertPart]) -> Tensor:
            raw = slots[:, run[0].offset : run[-1].offset + run[-1].nbytes]
            return raw.view(torch_dtype(run[0].dtype)).view(-1, *_joined_shape(run))

        return {name: list(map(view, runs)) for name, runs in self._runs.items()}


class SlotViews:
    """One layer's experts, as they lie in a tier's slots."""

    def __init__(self, layer: int, layout: SlotLayout, slots: Slots) -> None:
        self._lead = functools.partial(slots.lead, layer)
        self._pieces = functools.cache(lambda lead: layout.pieces(slots.after(lead)))

    def weights(self, expert: int, slot: int, dtype: torch.dtype) -> dict[str, Tensor]:
        def join(pieces: list[Tensor]) -> Tensor:
            return torch.cat([piece[slot] for piece in pieces]) if pieces[1:] else pieces[0][slot]

        by_name = self._pieces(self._lead(expert))
        return {name: join(pieces).to(dtype) for name, pieces in by_name.items()}


def _runs(parts: list[ExpertPart]) -> list[list[ExpertPart]]:
    """One run if the parts are neighbours, so that joining them is free; else each alone."""
    touch = all((a.offset + a.nbytes, a.dtype) == (b.offset, b.dtype) for a, b in pairwise(parts))
    return [parts] if touch else [[part] for part in parts]
