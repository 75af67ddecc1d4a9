"""Loads the non-expert weights: attention, routers, shared experts, embeddings and the rest."""

import re
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from moeplace import Checkpoint, CheckpointError
from moeplace.hf.reader import Reader
from moeplace.hf.skeleton import Skeleton, layer_of
from moeplace.hf.sources import Source

Values = dict[str, Tensor]
OUTSIDE_LAYERS = ""
"""The name of the group of weights that are in no decoder layer. Each layer is a group too."""


class NonExpertWeights:
    """The model's weights other than routed experts.

    It gives the model empty tensors for them. Their values are then read, attached and detached a
    group at a time.
    """

    def __init__(
        self, skeleton: Skeleton, checkpoint: Checkpoint, sources: dict[str, Source]
    ) -> None:
        # The model owns this object. Without a reference cycle, dropping it frees the memory at
        # once.
        self._model = weakref.proxy(skeleton.model)
        self.dtype: torch.dtype = skeleton.model.config.dtype
        self._sources, self._name = sources, checkpoint.profile.name
        self._groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
        """By group and name: a meta tensor with the weight's shape and dtype."""
        self._held: Values = {}
        """By name: the model's own tensor, whose data is attached and detached."""

        aliases: dict[int, list[str]] = defaultdict(list)
        state = self._model.state_dict(keep_vars=True)
        for name, tensor in state.items():
            aliases[id(tensor)].append(name)
        upcast = [pattern.replace("*", ".*") for pattern in self._model._get_dtype_plan(self.dtype)]
        for names in aliases.values():
            for name, sharers in self._untied(checkpoint, names).items():
                is_upcast = any(re.search(pattern, name) for pattern in upcast)
                wanted = state[name].float() if is_upcast else state[name]
                layer = layer_of(name) if layer_of(name) in skeleton.layers else OUTSIDE_LAYERS
                self._groups[layer][name] = wanted
                self._held[name] = self._install(
                    sharers, wanted.dtype, isinstance(state[name], nn.Parameter)
                )

    def size(self, group: str) -> int:
        return sum(wanted.nbytes for wanted in self._groups[group].values())

    def start_reading(self, reader: Reader, group: str) -> Callable[[], Values]:
        """Starts reading a group. Returns a function that waits for that and gives its values."""
        names = {
            stored for name in self._groups[group] for stored, _ in self._sources[name].tensors
        }
        pending = {name: reader.start(name) for name in sorted(names)}
        return lambda: self.read(lambda name: pending.pop(name)(), group)

    def read(self, read_tensor: Callable[[str], Tensor], group: str) -> Values:
        """Reads and converts a group's values, in host memory."""
        values: Values = {}
        for name, wanted in self._groups[group].items():
            if name not in values:
                values |= self._sources[name].realize(self._model, read_tensor)
            if values[name].shape != wanted.shape:
                raise CheckpointError(
                    f"{self._name}: {name} has the shape {tuple(values[name].shape)}, but its "
                    f"configuration needs {tuple(wanted.shape)}"
                )
            values[name] = values[name].to(wanted.dtype).contiguous()
        return values

    def attach(self, values: Values) -> None:
        for name, value in values.items():
            self._held[name].data = value

    def detach(self, group: str, place: torch.device) -> None:
        empty = {
            name: torch.empty(0, dtype=wanted.dtype, device=place)
            for name, wanted in self._groups[group].items()
        }
        self.attach(empty)

    def _untied(self, checkpoint: Checkpoint, names: list[str]) -> dict[str, list[str]]:
        """Groups the `names` of a tied weight: maps each name to read to the names that share it.

        As in transformers, weights are untied if the files hold different values for them.
        """
        if not (stored := [name for name in names if name in self._sources]):
            raise CheckpointError(f"{self._name}: it has no tensor for {names[0]}")
        sharers = {stored[0]: list(names)}
        for name in stored[1:]:
            pair = (
                checkpoint.tensor(self._sources[key].tensors[0][0]) for key in (stored[0], name)
            )
            if not all(map(np.array_equal, *pair)):
                sharers[stored[0]].remove(name)
                sharers[name] = [name]
        return sharers

    def _install(self, names: list[str], dtype: torch.dtype, is_parameter: bool) -> Tensor:
        tensor = torch.empty(0, dtype=dtype)
        if is_parameter:
            # torch chooses some kernels by `requires_grad`, so it is set as transformers sets it.
            tensor = nn.Parameter(tensor, requires_grad=dtype.is_floating_point)
        for name in names:
            module, _, attribute = name.rpartition(".")
            setattr(self._model.get_submodule(module), attribute, tensor)
        return tensor


def compute_buffers(model: Any, place: torch.device) -> None:
    """Fills the buffers that no checkpoint holds, such as rotary frequencies. The weights must
    still be meta tensors, so that initialising them is free.
    """
    names = [name for name, _ in model.named_non_persistent_buffers(remove_duplicate=False)]
    owners = [
        (model.get_submodule(module), key)
        for module, _, key in (name.rpartition(".") for name in names)
    ]
    for module, key in owners:
        setattr(module, key, torch.empty_like(getattr(module, key), device="cpu"))
    model.initialize_weights()
    for module, key in owners:
        setattr(module, key, getattr(module, key).to(place))
