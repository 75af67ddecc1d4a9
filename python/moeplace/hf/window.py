"""Streams the non-expert weights of a model's layers, a few layers at a time."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from moeplace.hf.weights import NonExpertWeights, Values


class LayerWindow:
    """Attaches a layer's weights only while it runs, and prefetches those of the next layers."""

    def __init__(
        self,
        weights: NonExpertWeights,
        layers: dict[str, nn.Module],
        width: int,
        start: Callable[[str], Callable[[], Values]],
        place: torch.device,
    ) -> None:
        """`width` layers are held at once. `start` begins to fetch a layer, and returns a function
        that waits for that and gives its values.
        """
        self._weights, self._names, self._width = weights, list(layers), width
        self._start, self._place = start, place
        self._in_flight: dict[str, Callable[[], Values]] = {}
        for number, (name, layer) in enumerate(layers.items()):
            weights.detach(name, place)
            # Wrap `forward`, because a forward hook is not called after a KeyboardInterrupt.
            call = functools.partial(self._call, number, layer.forward)
            layer.forward = functools.update_wrapper(call, layer.forward)

    def forget(self) -> None:
        """Discards the prefetches that are in flight."""
        self._in_flight.clear()

    def _call(self, number: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        window = self._names[number : number + self._width]
        try:
            if number == 0 or not self._in_flight.keys() <= set(window):
                self.forget()
            for name in window:
                if name not in self._in_flight:
                    self._in_flight[name] = self._start(name)
            self._weights.attach(self._in_flight.pop(window[0])())
            return forward(*args, **kwargs)
        finally:
            self._weights.detach(window[0], self._place)
