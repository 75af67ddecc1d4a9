"""The check at load time that experts give the same bits from slots as from a plain copy."""

from functools import partial
from importlib.metadata import version
from typing import Any

import mlx.core as mx
import numpy as np

from moeplace import Checkpoint
from moeplace.mlx.arithmetic import SORTED_ROWS, Arithmetic, Needs, is_on_gpu, with_weights
from moeplace.mlx.slots import PAGE, Slots
from moeplace.mlx.sources import Source, weights_of


def check(
    module: Any, sources: dict[str, Source], needs: Needs, checkpoint: Checkpoint, layer: int
) -> None:
    """Passes three of a layer's experts through two slots, so that one is overwritten."""
    profile = checkpoint.profile
    experts = np.unique([0, profile.num_experts // 2, profile.num_experts - 1])
    plain = _plain_copy(module, experts)
    slots = Slots(checkpoint, 2 * (profile.slot_bytes + PAGE))
    arithmetic = Arithmetic(module, slots.weights(layer, sources), needs, max_copied=2)
    kinds = (source.dtype for source in sources.values())
    dtype = next((kind for kind in kinds if mx.issubdtype(kind, mx.floating)), mx.bfloat16)
    rng = np.random.default_rng(0)
    with slots.cache as cache:
        # On a GPU, prompts have kernels of their own.
        for tokens in (1, SORTED_ROWS) if is_on_gpu() else (1,):
            x = mx.array(rng.standard_normal((tokens, arithmetic.width), np.float32)).astype(dtype)
            routing = rng.random((tokens, len(experts))).argsort()
            is_grouped = needs.is_grouped(routing.size, len(experts))
            found = arithmetic.compute(x, partial(cache.serve, layer, experts[routing]), is_grouped)
            wanted = _plain_result(plain, x, mx.array(routing), needs)
            if not mx.array_equal(found.flatten(), wanted.flatten(), equal_nan=True):
                raise ValueError(
                    f"the experts of layer {profile.moe_layers[layer]} give other results from "
                    f"moeplace's slots than in mlx-lm itself, with MLX {version('mlx')} on this "
                    f"{'GPU' if is_on_gpu() else 'CPU'}, so moeplace refuses to run them"
                )


def _plain_copy(module: Any, experts: Any) -> Any:
    """mlx-lm's module with only some `experts`, as mlx-lm loads them. MLX reads whole tensors, so
    `module` is made to drop each one before the next is read.
    """
    copies = {}
    for name in list(weights_of(module)):
        projection, _, key = name.partition(".")
        copies[name] = module[projection].pop(key)[mx.array(experts)]
        mx.eval(copies[name])
        module[projection][key] = copies[name][:0]
        mx.clear_cache()
    return with_weights(module, copies)


def _plain_result(plain: Any, x: mx.array, routing: mx.array, needs: Needs) -> Any:
    if not needs.widens:
        return plain(x, routing)
    plain.set_dtype(mx.float32)
    return plain(x.astype(mx.float32), routing).astype(x.dtype)
