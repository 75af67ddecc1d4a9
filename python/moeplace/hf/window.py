"""Streams the weights other than routed experts, a few layers at a time."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from moeplace.hf.weights import OtherWeights, Values


class LayerWindow:
    """Gives each layer its weights for its call alone, and fetches the next ones meanwhile."""

    def __init__(
        self,
        weights: OtherWeights,
        layers: dict[str, nn.Module],
        width: int,
        start: Callable[[str], Callable[[], Values]],
        place: torch.device,
    ) -> None:
        """`start` begins to fetch a layer. Its result waits for that, and gives the values."""
        self._weights, self._names, self._width = weights, list(layers), width
        self._start, self._place = start, place
        self._coming: dict[str, Callable[[], Values]] = {}
        for number, (name, layer) in enumerate(layers.items()):
            weights.detach(name, place)
            # Not hooks: they are not called after a KeyboardInterrupt.
            call = functools.partial(self._call, number, layer.forward)
            layer.forward = functools.update_wrapper(call, layer.forward)

    def forget(self) -> None:
        """Drops what is on its way."""
        self._coming.clear()

    def _call(self, number: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        window = self._names[number : number + self._width]
        try:
            if number == 0 or not self._coming.keys() <= set(window):
                self.forget()
            for name in window:
                if name not in self._coming:
                    self._coming[name] = self._start(name)
            self._weights.attach(self._coming.pop(window[0])())
            return forward(*args, **kwargs)
        finally:
            self._weights.detach(window[0], self._place)
