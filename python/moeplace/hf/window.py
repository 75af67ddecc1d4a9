"""Streams the weights other than routed experts, a few layers at a time."""

import functools
from collections.abc import Callable
from threading import RLock
from typing import Any

from torch import nn

from moeplace.hf.devices import Device
from moeplace.hf.weights import OtherWeights, Values
from moeplace.hf.workers import Future, Workers


class LayerWindow:
    """Gives each layer its weights for its call alone, and fetches the next ones meanwhile."""

    def __init__(
        self,
        weights: OtherWeights,
        layers: dict[str, nn.Module],
        width: int,
        fetch: Callable[[str], Values],
        device: Device,
    ) -> None:
        """`fetch` gives a layer's values in host memory."""
        self._weights, self._names, self._width = weights, list(layers), width
        self._fetch, self._device = fetch, device
        self._coming: dict[str, Future[Values]] = {}
        self._workers, self._lock = Workers(1), RLock()
        for number, (name, layer) in enumerate(layers.items()):
            weights.detach(name, device.place)
            # Not hooks: they are not called after a KeyboardInterrupt.
            call = functools.partial(self._call, number, layer.forward)
            layer.forward = functools.update_wrapper(call, layer.forward)

    def _call(self, number: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        window = self._names[number : number + self._width]
        with self._lock:
            try:
                if not self._coming.keys() <= set(window):
                    self._forget()
                for name in window:
                    if name not in self._coming:
                        self._coming[name] = self._workers.submit(self._bring, name)
                self._weights.attach(self._coming.pop(window[0]).result())
                return forward(*args, **kwargs)
            except BaseException:
                self._forget()
                raise
            finally:
                self._weights.detach(window[0], self._device.place)

    def _bring(self, name: str) -> Values:
        return {key: self._device.fetched(value) for key, value in self._fetch(name).items()}

    def _forget(self) -> None:
        self._coming.clear()
        self._workers.stop()
