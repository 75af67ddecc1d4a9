"""Builds a model's modules without their weights, and checks that moeplace can run it."""

import re
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import nn

from moeplace.hf.arithmetic import agrees_with_eager


@dataclass
class Skeleton:
    """A transformers model on the meta device, and the modules of it that moeplace hooks into."""

    model: Any
    layers: dict[str, nn.Module]
    """The decoder's layers, by name."""
    experts: dict[str, Any]
    """The module of each MoE layer's routed experts, by name."""

    def decoder(self) -> nn.Module:
        """The module that runs the layers."""
        stack = next(iter(self.layers)).rpartition(".")[0]
        found: nn.Module = self.model.get_submodule(stack.rpartition(".")[0])
        return found

    def moe_layers(self) -> list[int]:
        numbers = {name: number for number, name in enumerate(self.layers)}
        return [numbers[layer_of(name)] for name in self.experts]


def layer_of(name: str) -> str:
    """The layer in a name: `model.layers.3` for `model.layers.3.mlp`. Empty if it has no number."""
    found = re.match(r".*?\.\d+(?=\.)", name)
    return found[0] if found else ""


def build(name: str, config: Any, dtype: torch.dtype) -> Skeleton:
    """Builds the model with no weights. Raises ValueError if moeplace cannot run it."""

    def refuse(cause: str) -> ValueError:
        kind = (config.architectures or [type(config).__name__])[0]
        return ValueError(f"{name}: moeplace cannot run {kind} ({config.model_type}): {cause}")

    if any(
        getattr(part, "quantization_config", None) for part in (config, config.get_text_config())
    ):
        raise refuse("it is quantised, and only floating-point weights are supported")
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        auto: Any = transformers.AutoModelForCausalLM
    elif type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        auto = transformers.AutoModelForImageTextToText
    else:
        raise refuse("it does not generate text")
    with torch.device("meta"):
        model = auto.from_config(config, dtype=dtype, trust_remote_code=False)

    # transformers sets this attribute on the modules that use its experts interface.
    experts = {key: part for key, part in model.named_modules() if hasattr(part, "is_concatenated")}
    if not experts:
        if any("experts" in key for key, _ in model.named_modules()):
            raise refuse("its experts do not go through transformers' experts interface")
        raise refuse("it is a dense model, with no routed experts to place")
    expert_layers = [layer_of(key) for key in experts]
    stacks = {layer.rpartition(".")[0] for layer in expert_layers}
    if len(stacks) > 1 or "" in stacks or len(set(expert_layers)) < len(expert_layers):
        raise refuse("it has several expert modules in a layer, or some outside its decoder")
    if not all(map(agrees_with_eager, {type(part): part for part in experts.values()}.values())):
        raise refuse("its experts use non-standard arithmetic, so the output would change")
    (stack,) = stacks
    layers = {f"{stack}.{key}": layer for key, layer in model.get_submodule(stack).named_children()}
    return Skeleton(model.eval(), layers, experts)
