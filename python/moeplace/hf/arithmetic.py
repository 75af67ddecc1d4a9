"""Computes a layer's experts in any order, bit-identically to transformers' eager loop."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

Weights = Mapping[str, Tensor]
"""One expert's weights, by the name of the module's parameter."""


class ExpertSum:
    """The output of one MoE layer, built up one expert at a time.

    Experts are computed in the order in which they arrive. Their results are kept and summed in
    order of id, as transformers does, because floating-point rounding depends on the order.
    """

    def __init__(self, module: Any, states: Tensor, ids: Tensor, scores: Tensor) -> None:
        self._module, self._states, self._scores = module, states, scores
        self._results: dict[int, tuple[Tensor | None, Tensor]] = {}
        routing = ids.cpu().numpy()
        # transformers marks padding with the id `num_experts`, and moeplace with -1.
        self.routing = np.where(routing == module.num_experts, -1, routing)
        first = self.routing[0].tolist() if len(routing) == 1 else []
        self._ranks = {expert: rank for rank, expert in enumerate(first)}
        """Each expert's position in the top-k. Set only for a single token, which needs no gather.
        """
        if len(self._ranks) < len(first):
            self._ranks = {}
        if not self._ranks:
            # Sort once for all experts, as each copy of indices to a GPU would wait for its
            # kernels.
            by_rank = self.routing.T.ravel()
            order = by_rank.argsort(kind="stable")
            self._starts = by_rank[order].searchsorted(np.arange(module.num_experts + 1)).tolist()
            found = np.stack(np.divmod(order, max(len(routing), 1)))
            self._positions = torch.from_numpy(found).to(states.device)
            """For each routed id, its position in the top-k and its token, sorted by expert."""

    def add(self, expert: int, weights: Weights) -> None:
        if (rank := self._ranks.get(expert)) is not None:
            tokens, states, scores = None, self._states, self._scores[:, rank : rank + 1]
        else:
            ranks, tokens = self._positions[:, self._starts[expert] : self._starts[expert + 1]]
            states, scores = self._states[tokens], self._scores[tokens, ranks, None]
        module = self._module
        if module.has_gate:
            inner = module._apply_gate(self._project(states, weights, "gate_up_proj"))
        else:
            inner = module.act_fn(self._project(states, weights, "up_proj"))
        result = self._project(inner, weights, "down_proj") * scores
        self._results[expert] = tokens, result.to(states.dtype)

    def total(self) -> Tensor:
        total = torch.zeros_like(self._states)
        for _, (tokens, result) in sorted(self._results.items()):
            if tokens is None:
                total += result
            else:
                total.index_add_(0, tokens, result)
        return total

    def _project(self, states: Tensor, weights: Weights, name: str) -> Tensor:
        module = self._module
        result = states @ weights[name] if module.is_transposed else linear(states, weights[name])
        return result + weights[f"{name}_bias"] if module.has_bias else result


def agrees_with_eager(module: Any) -> bool:
    """Whether `ExpertSum` is bit-identical to this module's own loop, on small random weights.

    A few model families differ: they add in float32, or normalise each expert's result.
    """
    experts, size, generator = min(module.num_experts, 4), 16, torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).bfloat16()

    first, width = ("gate_up_proj", 2 * size) if module.has_gate else ("up_proj", size)
    shape = (size, width) if module.is_transposed else (width, size)
    weights = {first: noise(experts, *shape), "down_proj": noise(experts, size, size)}
    if module.has_bias:
        weights |= {f"{first}_bias": noise(experts, width), "down_proj_bias": noise(experts, size)}
    if weights.keys() != module.state_dict().keys():
        return False
    small = copy.copy(module)
    small._parameters = weights
    inputs = noise(8, size), noise(8, experts).argsort(), noise(8, experts)
    ours = ExpertSum(small, *inputs)
    try:
        for expert in range(experts):
            ours.add(expert, {name: weight[expert] for name, weight in weights.items()})
        return torch.equal(ours.total(), type(module).forward.__wrapped__(small, *inputs))
    except (AttributeError, RuntimeError):
        return False
