"""The function that transformers calls in place of each layer's experts."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from threading import Lock
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface

from moeplace.hf.arithmetic import ExpertSum
from moeplace.hf.layout import SlotViews
from moeplace.hf.skeleton import Skeleton
from moeplace.hf.tiers import Tier

IMPLEMENTATION = "moeplace"

Observer = Callable[[int, NDArray[np.int64], NDArray[np.int64], bool], None]
"""Takes a layer, its routing, each token's row in the batch, and whether it is a prompt."""


@dataclass
class SlottedExperts:
    """All of one model's routed experts."""

    tier: Tier
    views: list[SlotViews]
    """By MoE layer."""
    routers: list[Any]
    """By MoE layer: the router whose choices are worth fetching a layer early, or None."""
    observers: list[Observer] = field(default_factory=list)
    _length: int = 1
    """The tokens of each request in this pass. The experts get a batch's tokens as one list."""
    _lock: Lock = field(default_factory=Lock)

    def install(self, skeleton: Skeleton) -> None:
        for layer, module in enumerate(skeleton.experts.values()):
            module.moeplace_compute = functools.partial(self.compute, layer)
        for module in skeleton.layers.values():
            module.register_forward_pre_hook(self._note_length, with_kwargs=True)
        skeleton.model.set_experts_implementation(IMPLEMENTATION)

    def compute(
        self, layer: int, module: Any, states: Tensor, ids: Tensor, scores: Tensor
    ) -> Tensor:
        result, views = ExpertSum(module, states, ids, scores), self.views[layer]
        prefill, requests = self._length > 1, np.arange(len(ids)) // self._length
        router = None if prefill or layer + 1 == len(self.routers) else self.routers[layer + 1]
        with self._lock:
            self.tier.serve(
                layer,
                result.routing,
                lambda expert, slot: result.add(expert, views.weights(expert, slot, states.dtype)),
                prefill=prefill,
                requests=requests,
                guess=router and (lambda: _likely(router, states, ids.shape[1])),
            )
        for observe in self.observers:
            observe(layer, result.routing, requests, prefill)
        return result.total()

    def _note_length(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._length = (args[0] if args else kwargs["hidden_states"]).shape[1]


def find_router(skeleton: Skeleton, experts_name: str) -> Any:
    """The module beside a layer's experts that has a row of weights for each of them, or None."""
    experts, block = skeleton.experts[experts_name], experts_name.rpartition(".")[0]
    size = skeleton.model.config.get_text_config().hidden_size
    for name, module in skeleton.model.get_submodule(block).named_modules():
        shape = getattr(getattr(module, "weight", None), "shape", None)
        if name.partition(".")[0] in ("gate", "router") and shape == (experts.num_experts, size):
            return module
    return None


def _likely(router: Any, states: Tensor, top_k: int) -> NDArray[np.int64]:
    """The next layer's experts, best guess first. A layer changes its input only a little."""
    scores = nn.functional.linear(
        states.to(router.weight.dtype), router.weight, getattr(router, "bias", None)
    )
    # The last of a top-k are wrong so often that their reads cost more than they save.
    best: NDArray[np.int64] = scores.topk(top_k - top_k // 4).indices.cpu().numpy()
    return best.T.ravel()


class _WithoutGradient(torch.autograd.Function):
    """By the time of a backward pass, the slots would hold other experts."""

    @staticmethod
    def forward(_: Any, module: Any, states: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
        return _compute(module, states, ids, scores)

    @staticmethod
    def backward(*_: Any) -> None:
        raise RuntimeError("a model from moeplace.hf.load is for inference: it has no gradients")


def _compute(module: Any, states: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
    compute: Callable[..., Tensor] = module.moeplace_compute
    return compute(module, states, ids, scores)


def _forward(module: Any, *args: Tensor, **kwargs: Tensor) -> Any:
    # Families that pass keywords name them differently, but keep their order.
    compute = _WithoutGradient.apply if torch.is_grad_enabled() else _compute
    return compute(module, *args, *kwargs.values())


ExpertsInterface.register(IMPLEMENTATION, _forward)
