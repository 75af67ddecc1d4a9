"""Forward passes: one at a time, each over one version of the files, with its tokens labelled."""

import inspect
import os
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moeplace import CheckpointError
from moeplace.hf.labels import Labeller, Labels, kv_cache
from moeplace.hf.skeleton import Skeleton

Observer = Callable[[tuple[NDArray[np.int32], Labels]], None]
"""Takes a finished pass: its routing `[tokens, layers, top_k]`, and its labels."""
Around = Callable[[Callable[[], Any], Mapping[str, Any]], Any]
"""Takes the call of a method, and its arguments by name."""


class Passes:
    """Threads take turns a pass at a time. After a failed read, `recover` is called first."""

    def __init__(self, layers: int, recover: Callable[[], None]) -> None:
        self.observers: list[Observer] = []
        self._layers, self._recover = layers, recover
        self._locks: dict[int, threading.RLock] = {}
        """By process: a forked child's copy of a lock may be held for ever."""
        self._has_failed, self._recoveries = False, 0
        self._labeller, self._generating = Labeller(), threading.local()
        self._kv_caches = weakref.WeakKeyDictionary[Any, tuple[list[int], int]]()
        """For each: its rows' requests, and how many recoveries there were before it was filled."""
        self._labels: Labels | None = None
        self._routing: list[NDArray[np.int64]] = []
        """Of the pass that is under way, by layer."""

    def install(self, skeleton: Skeleton) -> None:
        # Not hooks: they are not called after a KeyboardInterrupt.
        _wrap(skeleton.decoder(), "forward", self._decode)
        _wrap(skeleton.model, "forward", self._guard)
        _wrap(skeleton.model, "generate", self._generate)

    def lock(self) -> threading.RLock:
        return self._locks.setdefault(os.getpid(), threading.RLock())

    def note(self, layer: int, routing: NDArray[np.int64]) -> Labels:
        """Takes in a layer's routing, and returns its tokens' labels."""
        if self._labels is None or len(self._labels.requests) != len(routing):
            # It is no part of a pass that could be labelled, so it is not recorded either.
            return Labels(np.zeros(len(routing), np.int64), np.full(len(routing), len(routing) > 1))
        if layer == len(self._routing):
            self._routing.append(routing)
        return self._labels

    def _guard(self, call: Callable[[], Any], _: Mapping[str, Any]) -> Any:
        with self.lock():
            try:
                if self._has_failed:
                    self._recoveries += 1
                    self._recover()
                    self._has_failed = False
                return call()
            except _StaleCacheError:
                raise
            except CheckpointError:
                self._has_failed = True
                raise

    def _decode(self, call: Callable[[], Any], inputs: Mapping[str, Any]) -> Any:
        return self._guard(lambda: self._run_labelled(call, inputs), inputs)

    def _run_labelled(self, call: Callable[[], Any], inputs: Mapping[str, Any]) -> Any:
        cache = kv_cache(inputs)
        rows, recoveries = ([], 0) if cache is None else self._kv_caches.get(cache, ([], 0))
        if rows and recoveries != self._recoveries and cache is not None and cache.get_seq_length():
            raise _StaleCacheError(
                "the model's files were read again after this KV cache was filled, and may have "
                "changed: start the request again"
            )
        labels = self._labeller.label(inputs, rows, getattr(self._generating, "length", None))
        self._labels, self._routing = labels, []
        try:
            output = call()
        finally:
            self._labels = None
        if labels is not None:
            if (cache := kv_cache(output)) is not None:
                rows = list(dict.fromkeys(labels.requests.tolist()))
                self._kv_caches[cache] = rows, self._recoveries
            if self.observers and len(self._routing) == self._layers:
                step = np.stack(self._routing, axis=1).astype(np.int32), labels
                for observe in self.observers:
                    observe(step)
        return output

    def _generate(self, call: Callable[[], Any], inputs: Mapping[str, Any]) -> Any:
        names = ("attention_mask", "inputs_embeds", "input_ids", "inputs")
        lengths = [
            inputs[name].shape[1] for name in names if getattr(inputs.get(name), "ndim", 0) > 1
        ]
        outer = getattr(self._generating, "length", None)
        try:
            self._generating.length = max(lengths, default=1)
            return call()
        finally:
            self._generating.length = outer


class _StaleCacheError(CheckpointError):
    """One request's trouble: the model itself is sound."""


def _wrap(module: Any, name: str, around: Around) -> None:
    """Puts `around` around one object's method. It holds the object weakly, so that dropping a
    model frees its memory at once.
    """
    owner, function = weakref.ref(module), getattr(type(module), name)
    signature = inspect.signature(getattr(module, name))

    def method(*args: Any, **kwargs: Any) -> Any:
        inputs = dict(zip(signature.parameters, args, strict=False)) | kwargs
        return around(lambda: function(owner(), *args, **kwargs), inputs)

    # transformers reads the signature, to learn which inputs a model takes.
    vars(method).update(__signature__=signature)
    method.__name__, method.__doc__ = name, function.__doc__
    vars(module)[name] = method
