"""What moeplace does inside a Python engine's process. For llama.cpp, the plug-in does the same."""

import functools
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, NoReturn, Self

from moeplace import CheckpointError, ExpertCache, _native
from moeplace.serving.counters import continued
from moeplace.serving.process import OURS
from moeplace.serving.state import UNFIT
from moeplace.sizes import format_size

_VARIABLE = "MOEPLACE_WORKER"
COUNTERS_SECONDS = 0.2
"""The file of counters is at most about this old."""
_FIRST_SAVE_SECONDS, _SAVE_SECONDS = 2.0, 60.0
_LAST_SAVE_SECONDS = 4
"""After SIGTERM, the process ends this much later even if its last write is blocked."""


@dataclass(frozen=True)
class Job:
    """What an engine is to serve. It goes through the environment, which its children inherit."""

    name: str
    """Of the model, for clients."""
    path: str
    memory: int | None
    policy: Literal["predictive", "lru", "lfu"]
    state: str | None
    counters: str
    """A file for the cache's counters, in Prometheus' text format."""

    def variables(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(asdict(self))}

    @classmethod
    def from_environment(cls) -> Self:
        return cls(**json.loads(os.environ[_VARIABLE]))


def say(message: object) -> None:
    print(f"\n{OURS}{' '.join(str(message).split())}", file=sys.stderr, flush=True)


def fail(error: BaseException | str) -> NoReturn:
    """Ends this process from any thread, with the line that `serve` shows as the cause."""
    is_plain = isinstance(error, str | ValueError | OSError | ImportError)
    say(error if is_plain else f"{type(error).__name__}: {error}")
    os._exit(1)


def ending_if_unreadable(
    forward: Callable[..., Any], end: Callable[[CheckpointError], NoReturn]
) -> Callable[..., Any]:
    """A model's `forward`, which calls `end` once its files have changed, or have failed twice in
    a row. The engines would fail each request from then on, and still call themselves healthy.
    """
    has_failed = False

    @functools.wraps(forward)
    def watched(*args: Any, **keywords: Any) -> Any:
        nonlocal has_failed
        try:
            output = forward(*args, **keywords)
        except CheckpointError as error:
            if error.is_changed or has_failed:
                end(error)
            has_failed = True
            raise
        has_failed = False
        return output

    return watched


class Reporter:
    """Keeps a cache's counters and state in their files, from a thread, and saves on SIGTERM."""

    def __init__(self, job: Job) -> None:
        """It must be made in the main thread."""
        self._job, self._has_failed = job, False
        self._cache: ExpertCache | None = None
        self._ending = threading.Event()
        signal.signal(signal.SIGTERM, self._end)

    def start(self, cache: ExpertCache) -> None:
        """Warms a new cache, and carries on from the counters of one that was unloaded."""
        if self._job.state:
            _warm(cache, Path(self._job.state))
        counters = Path(self._job.counters)
        earlier = counters.read_text() if counters.exists() else ""
        stats, profile = cache.stats(), cache.checkpoint.profile
        experts = len(profile.moe_layers) * profile.num_experts
        share = f"{stats.slots} of {experts} experts ({stats.slots / experts:.0%})"
        say(f"caching {share} in {format_size(stats.memory_bytes)}")
        self._cache = cache
        threading.Thread(target=self._report, args=(cache, earlier), daemon=True).start()

    def _end(self, *_: object) -> None:
        if self._cache is None:
            os._exit(0)
        # This thread may be in the middle of a call of the cache, so the other one saves.
        self._ending.set()
        # The kernel ends a process on this signal, whatever its threads wait for.
        if not signal.getitimer(signal.ITIMER_REAL)[0]:
            signal.alarm(_LAST_SAVE_SECONDS)

    def _report(self, cache: ExpertCache, earlier: str) -> None:
        written, saved = None, cache.stats().hits + cache.stats().loads
        interval, last_save = _FIRST_SAVE_SECONDS, time.monotonic()
        while True:
            is_last, stats = self._ending.is_set(), cache.stats()
            try:
                if (text := cache.metrics()) != written:
                    _native.check_output("counters", self._job.counters, repeated=True)
                    total = continued(text, earlier)
                    _native.write_output("counters", self._job.counters, total.encode())
                    written = text
                is_due = is_last or time.monotonic() > last_save + interval
                if is_due and self._job.state and stats.hits + stats.loads != saved:
                    interval, last_save = min(2 * interval, _SAVE_SECONDS), time.monotonic()
                    _native.check_output("state", self._job.state, repeated=True)
                    cache.save(self._job.state)
                    saved = stats.hits + stats.loads
            except OSError as error:
                if not self._has_failed:
                    say(f"WARNING: {error}")
                self._has_failed = True
            if is_last:
                os._exit(0)
            self._ending.wait(COUNTERS_SECONDS)


def _warm(cache: ExpertCache, state: Path) -> None:
    """The model or the state may have changed since `serve` compared them."""
    if not state.is_file():
        return
    try:
        cache._warm_from(state)
    except CheckpointError:
        raise
    except ValueError:
        say(f"WARNING: {UNFIT}")
        with suppress(OSError):
            state.unlink()
