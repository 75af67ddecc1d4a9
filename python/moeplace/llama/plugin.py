"""Locates the llama.cpp plug-in, and builds the environment variables that configure it."""

import os
import sys
from pathlib import Path

from moeplace.planning import host

StrPath = str | os.PathLike[str]
PREFIX = "MOEPLACE_LLAMA_"
POLICIES = ("predictive", "lru", "lfu")


def library() -> Path:
    if sys.platform != "linux":
        raise OSError("moeplace's llama.cpp plug-in runs only on Linux")
    path = Path(__file__).with_name("libmoeplace_ggml.so")
    if not path.exists():
        raise OSError(f"{path} is missing: install moeplace again, from a release build")
    return path


def variables(
    memory: int | None, policy: str, look_ahead: bool, **files: StrPath | None
) -> dict[str, str]:
    """The variables that rust/ggml/src/settings.rs reads.

    The keywords in `files` may be state, stats, record and marker.
    """
    if policy not in POLICIES:
        raise ValueError(f"policy must be predictive, lru or lfu, got {policy!r}")
    values = {
        "memory": memory,
        "free_bytes": host.free_bytes(),
        "policy": policy,
        "no_look_ahead": None if look_ahead else 1,
        **{name: path and Path(path).absolute() for name, path in files.items()},
    }
    return {
        PREFIX + name.upper(): str(value) for name, value in values.items() if value is not None
    }
