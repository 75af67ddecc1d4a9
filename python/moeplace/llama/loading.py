"""`load` and `stats`, for llama-cpp-python."""

import ctypes
import functools
import os
import threading
import warnings
import weakref
from typing import Any, Literal

from moeplace import Checkpoint, ExpertCacheStats, extras, hub
from moeplace._native import DenseModelError
from moeplace.llama import plugin
from moeplace.sizes import as_bytes

_ONE_AT_A_TIME = threading.Lock()
_IDS = weakref.WeakKeyDictionary[Any, int]()
"""By model: the plug-in's number for it, or 0 if it has nothing to serve."""


class _Override(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


def load(
    path: plugin.StrPath,
    *,
    memory: int | str | None = None,
    policy: Literal["predictive", "lru", "lfu"] = "predictive",
    look_ahead: bool = True,
    state: plugin.StrPath | None = None,
    record: plugin.StrPath | None = None,
    **keywords: Any,
) -> Any:
    """An ordinary `llama_cpp.Llama`, whose routed experts are read into a cache as they are needed.

    `path` is a GGUF file, or `owner/name:Q4_K_M` on the Hub. `memory`, in bytes or as text such
    as "6G", caps all weights in host memory; without it the planner decides. The cache starts warm
    from the file `state` if that exists, and is saved there. `record` names a file for a trace.
    Both are written from time to time, and when the model is closed. Other keywords are `Llama`'s.
    """
    extras.require("llama", "moeplace.llama.load")
    for name, refused in (("use_mmap", False), ("use_mlock", True)):
        if bool(keywords.get(name, not refused)) == refused:
            raise ValueError(f"{name}={refused} would read all experts into memory")
    cap = None if memory is None else as_bytes("memory", memory)
    settings = plugin.variables(cap, policy, look_ahead, state=state, record=record)
    entries = [os.fsencode(f"{name}={value}") for name, value in settings.items()]
    file, native, number = _first_file(path), _plug_in(), ctypes.c_uint64()

    import llama_cpp

    handle = ctypes.c_void_p(llama_cpp.llama_cpp._lib._handle)
    with _ONE_AT_A_TIME:
        _check(native.moeplace_start_load(handle, (ctypes.c_char_p * (len(entries) + 1))(*entries)))
        try:
            model = _adjusted()(file, **keywords)
        finally:
            # The plug-in's cause takes the place of llama-cpp-python's "failed to load".
            _check(native.moeplace_finish_load(ctypes.byref(number)))
    model.__class__, _IDS[model] = llama_cpp.Llama, number.value
    if not number.value:
        warnings.warn(f"{file} has no routed experts, so it runs without moeplace", stacklevel=2)
    return model


def stats(llm: Any) -> ExpertCacheStats:
    """A snapshot of the counters of a model from `load`."""
    if not hasattr(llm, "model_path") or llm not in _IDS:
        raise TypeError(f"llm must come from moeplace.llama.load, got {type(llm).__name__}")
    if (counts := _plug_in().moeplace_stats(ctypes.c_uint64(_IDS[llm]))) is None:
        raise ValueError("the model is closed" if _IDS[llm] else "the model has no routed experts")
    return ExpertCacheStats._restore(counts.decode())


@functools.cache
def _plug_in() -> ctypes.CDLL:
    native = ctypes.CDLL(str(plugin.library()))
    for function in (
        native.moeplace_start_load,
        native.moeplace_finish_load,
        native.moeplace_stats,
    ):
        function.restype = ctypes.c_char_p
    return native


def _check(cause: bytes | None) -> None:
    if cause is not None:
        raise ValueError(cause.decode(errors="replace")) from None


def _first_file(source: plugin.StrPath) -> str:
    """llama.cpp takes only the first file of a split model, and gives no cause for a bad one."""
    path = hub.local_copy(source)
    try:
        return str(Checkpoint(path).shards[0])
    except DenseModelError:
        return str(path)


@functools.cache
def _adjusted() -> Any:
    """`Llama` has no keywords for these settings, so a subclass changes them before it loads."""
    import llama_cpp

    cpu_buffer_type = llama_cpp.llama_cpp._lib.ggml_backend_cpu_buffer_type
    cpu_buffer_type.restype = ctypes.c_void_p
    experts_on_the_cpu = (_Override * 2)(_Override(b"exps", cpu_buffer_type()))

    class Llama(llama_cpp.Llama):
        def __setattr__(self, name: str, value: object) -> None:
            super().__setattr__(name, value)
            # By then it has filled in the model's settings, but not used them.
            if name == "context_params":
                settings: Any = self.model_params
                # Repacking would change low bits, and with a LoRA it would not map the file.
                settings.use_extra_bufts = False
                settings.load_mode = llama_cpp.LLAMA_LOAD_MODE_MMAP
                if settings.n_gpu_layers:
                    settings.tensor_buft_overrides = ctypes.addressof(experts_on_the_cpu)

    return Llama
