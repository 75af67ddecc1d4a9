"""The GPUs of any vendor that the user's own llama.cpp can use."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from moeplace.llama import flags, plugin
from moeplace.planning import host
from moeplace.planning.hardware import Hardware

_PATIENCE_SECONDS = 30


class Gpu(NamedTuple):
    name: str
    description: str
    address: str | None
    """On its bus. Two back ends may offer one GPU."""
    free_bytes: int
    total_bytes: int
    is_integrated: bool


def used_by(command: Sequence[str]) -> list[Gpu] | None:
    """The GPUs that a llama.cpp command would use, or None if its program does not say."""
    if (found := _listed(command[0])) is None:
        return None
    if (names := flags.value(command, os.environ, flags.DEVICE)) is not None:
        return [gpu for gpu in found if gpu.name in names.replace("/", ",").split(",")]
    discrete: dict[str, Gpu] = {}
    for gpu in found:
        if not gpu.is_integrated:
            discrete.setdefault(gpu.address or gpu.name, gpu)
    return list(discrete.values()) or found[:1]


def detect(command: Sequence[str]) -> Hardware:
    """This machine as a llama.cpp command sees it, or else as `Hardware.detect` does."""
    gpus = used_by(command)
    return Hardware.detect() if gpus is None else hardware(gpus)


def hardware(gpus: Sequence[Gpu]) -> Hardware:
    """This machine, with the first of `gpus`."""
    free = host.free_bytes()
    if not gpus:
        return Hardware(device_free_bytes=0, host_free_bytes=free)
    gpu = gpus[0]
    return Hardware(
        device_free_bytes=free if gpu.is_integrated else max(gpu.free_bytes, 1),
        host_free_bytes=free,
        unified=gpu.is_integrated,
        device_total_bytes=None if gpu.is_integrated else gpu.total_bytes,
        device_name=gpu.description,
    )


def _listed(program: str) -> list[Gpu] | None:
    """The plug-in describes them, as `--list-devices` does not say which are integrated."""
    if sys.platform != "linux":
        return None
    with tempfile.TemporaryDirectory(prefix="moeplace-") as folder:
        answer = Path(folder, "gpus.json")
        # A variable such as LLAMA_ARG_HF_REPO must not start any work.
        variables = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("LLAMA_ARG_", plugin.PREFIX))
        }
        variables["GGML_BACKEND_PATH"] = str(plugin.library())
        variables[f"{plugin.PREFIX}GPU_LIST"] = str(answer)
        try:
            _run([program, "--list-devices"], variables)
            return [Gpu(**fields) for fields in json.loads(answer.read_bytes())]
        except (OSError, subprocess.TimeoutExpired):
            return None


def _run(command: Sequence[str], variables: dict[str, str]) -> None:
    """The program may be a script, so whatever it starts is ended with it."""
    null = subprocess.DEVNULL
    with subprocess.Popen(
        command, env=variables, stdin=null, stdout=null, stderr=null, process_group=0
    ) as process:
        try:
            process.wait(_PATIENCE_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
