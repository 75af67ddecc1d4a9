"""Turns the bytes of a slot into an expert's weights, in the form that its module expects.

Slots hold the bytes as they are on disk. A weight that needs converting is converted at each use.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from torch import Tensor

from moeplace import Checkpoint, CheckpointError, ExpertPart
from moeplace.hf.skeleton import Skeleton
from moeplace.hf.sources import Source


def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)
    return found


@dataclass
class Weight:
    """One of an expert's weights."""

    parts: list[str]
    """The parts of a slot that are concatenated to make it, such as gate and up projections."""
    shape: tuple[int, ...]
    dtype: torch.dtype


def match_parts(
    skeleton: Skeleton, checkpoint: Checkpoint, sources: dict[str, Source]
) -> list[dict[str, Weight]]:
    """Matches the checkpoint's expert parts to the model's parameters.

    Returns, for each MoE layer, an expert's weights by parameter name.
    """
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
                    f"{profile.name}: {prefix}.{name}, of shape {tuple(wanted.shape)}, is missing, "
                    "has another shape, or needs a conversion at load time that moeplace does not "
                    "support"
                )
            weights[name] = Weight([part.name for part in found], wanted.shape[1:], wanted.dtype)
        layers.append(weights)
    return layers


def _joined_shape(parts: list[ExpertPart]) -> tuple[int, ...]:
    return (sum(part.shape[0] for part in parts), *parts[0].shape[1:])


def scratch_bytes(weights: dict[str, Weight], layout: list[ExpertPart]) -> int:
    """The temporary memory for one expert in use: its weights that must be converted or copied."""
    by_name = {part.name: part for part in layout}

    def is_viewed(weight: Weight) -> bool:
        parts = [by_name[name] for name in weight.parts]
        return all(torch_dtype(part.dtype) == weight.dtype for part in parts) and all(
            a.offset + a.nbytes == b.offset for a, b in pairwise(parts)
        )

    sizes = (math.prod(w.shape) * w.dtype.itemsize for w in weights.values() if not is_viewed(w))
    return sum(sizes)


class SlotViews:
    """Gives an expert's weights from its slot, using one layer's part views `[slots, ...]`."""

    def __init__(self, weights: dict[str, Weight], parts: dict[str, Tensor]) -> None:
        self._pieces = {
            name: _merge_adjacent([parts[part] for part in weight.parts])
            for name, weight in weights.items()
        }

    def weights(self, slot: int, dtype: torch.dtype) -> dict[str, Tensor]:
        def join(pieces: list[Tensor]) -> Tensor:
            whole = torch.cat([piece[slot] for piece in pieces]) if pieces[1:] else pieces[0][slot]
            return whole if whole.dtype == dtype else whole.to(dtype)

        return {name: join(pieces) for name, pieces in self._pieces.items()}


def _merge_adjacent(parts: list[Tensor]) -> list[Tensor]:
    """Merges `parts` into one view if they are adjacent in the slot, so that no copy is needed."""
    are_adjacent = all(
        (a.data_ptr() + a[0].nbytes, a.dtype) == (b.data_ptr(), b.dtype) for a, b in pairwise(parts)
    )
    if len(parts) == 1 or not are_adjacent:
        return parts
    first = parts[0]
    shape = (len(first), sum(part.shape[1] for part in parts), *first.shape[2:])
    if not first.is_cpu:
        return [first.as_strided(shape, first.stride())]
    # A cache's parts have separate storages, which torch would not let a view reach beyond.
    raw = first.view(torch.uint8).numpy()
    wider = as_strided(raw, (*shape[:-1], shape[-1] * first.itemsize), raw.strides)
    return [torch.from_numpy(wider).view(first.dtype)]
