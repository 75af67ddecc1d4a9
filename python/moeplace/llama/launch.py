"""Starts a llama.cpp program with the plug-in loaded, for `moeplace run`."""

import os
import select
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from moeplace._native import DenseModelError, ModelProfile
from moeplace.llama import flags, placement, plugin, router

# How long to wait for the plug-in to load. A program loads its back ends before its model, but a
# GPU driver can take a few seconds.
_LOAD_SECONDS = 20


def launch(command: Sequence[str], memory: int | None, settings: Mapping[str, str]) -> NoReturn:
    """Replaces this process, so that the streams, signals and exit status are the program's own."""
    if shutil.which(command[0]) is None:
        raise ValueError(
            f"{command[0]}: there is no such program; give one of llama.cpp's, like llama-server"
        )
    model, profile = flags.model_path(command, os.environ), None
    # A damaged file raises here, with its cause. With `--shard`, only llama.cpp knows the files.
    if model and flags.value(command, os.environ, flags.SHARD) is None:
        try:
            profile = ModelProfile.load(model)
        except DenseModelError:
            _say(f"{model} has no routed experts, so it runs as it would without moeplace")
            _exec(command, os.environ)
    flags.refuse_conflicts(command, os.environ)
    library = str(plugin.library())
    if (other := os.environ.get("GGML_BACKEND_PATH", library)) != library:
        raise ValueError(
            f"GGML_BACKEND_PATH is {other}, but llama.cpp takes only one external back end"
        )
    command, variables = flags.adjusted(command, os.environ)
    variables |= router.variables(command, os.environ)
    placed = placement.additions(
        command, os.environ, profile, memory, f"{plugin.PREFIX}RECORD" in settings
    )
    if placed.notice:
        _say(placed.notice)
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith(plugin.PREFIX)
    }
    ours = {
        "MARKER": _start_watcher(command[0]),
        "GPU_CACHE_BYTES": flags.gpu_cache_bytes(command, os.environ),
        # Some file systems round times down to two seconds.
        "STARTED": int(time.time()) // 2 * 2,
    }
    variables |= {plugin.PREFIX + name: str(value) for name, value in ours.items()}
    variables |= placed.variables | {"GGML_BACKEND_PATH": library}
    _exec([*command, *placed.words], {**inherited, **variables, **settings})


def _say(message: str) -> None:
    print(f"moeplace: {message}", file=sys.stderr, flush=True)


def _exec(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    # Python ignores these signals, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(command[0], list(command), environment)


def _start_watcher(program: str) -> str:
    """Starts a process that warns if the plug-in does not load, and returns a marker file's path.

    The plug-in signals that it has loaded by removing that file.
    """
    descriptor, marker = tempfile.mkstemp(prefix="moeplace-")
    os.close(descriptor)
    # The pipe closes when the program exits.
    ended, running = os.pipe()
    if child := os.fork():
        os.waitpid(child, 0)
        os.close(ended)
        os.set_inheritable(running, True)
        return marker
    try:
        # Fork twice, as the program does not expect to have a child process.
        if os.fork() == 0:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            for unused in (running, 0, 1):
                os.close(unused)
            _watch(program, Path(marker), ended)
    finally:
        os._exit(0)


def _watch(program: str, marker: Path, ended: int) -> None:
    deadline = time.monotonic() + _LOAD_SECONDS
    while marker.exists() and time.monotonic() < deadline:
        if select.select([ended], [], [], 0.05)[0]:
            break
    if marker.exists():
        marker.unlink()
        _say(
            f"WARNING: the plug-in did not load into {program}, so no expert is cached and the "
            "model is left to the page cache. It needs a llama.cpp program with shared libraries"
        )
