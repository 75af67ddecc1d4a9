"""The engine's process: what it says, why it ended, and that none of it outlives us."""

import os
import re
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

OURS = "moeplace: "
"""What the lines start with that moeplace writes from within an engine."""
_SUMMARY = f"{OURS}caching "
_COMPLAINT = re.compile(r"\berror[ :]|Error:|\bfailed\b|couldn't")
_STOP_SECONDS = 10
_MAX_LINE_BYTES = 1 << 16


class EngineProcess:
    """It runs in a process group of its own, so Ctrl-C reaches only us.

    Its log is shown if `verbose`. Otherwise only moeplace's own lines are, once it has started.
    `secret` is taken out of the log. If we are killed, the folder `scratch` is removed.
    """

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        scratch: Path,
        secret: str | None,
        verbose: bool,
    ) -> None:
        self._secret, self._verbose = secret, verbose
        self._lines: deque[str] = deque(maxlen=200)
        self._unshown: list[str] = []
        self._lock = threading.Lock()
        guard = [sys.executable, "-I", "-S", Path(__file__).with_name("guard.py"), scratch]
        with ExitStack() as stack:
            self._guard = subprocess.Popen(
                list(map(str, guard)),
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                process_group=0,
            )
            stack.enter_context(self._guard)
            stack.callback(self._signal_group, signal.SIGKILL)
            self._engine = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                process_group=self._guard.pid,
            )
            self._reader = threading.Thread(target=self._read_log, daemon=True)
            self._reader.start()
            self._kill_all = stack.pop_all()

    def has_ended(self, patience: float = 0) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self._engine.wait(patience)
        return self._engine.returncode is not None

    def show_notices(self) -> None:
        """Prints moeplace's new lines. If the engine has ended, one of them may be the cause."""
        with self._lock:
            lines, self._unshown = self._unshown, []
        for line in lines:
            print(line, file=sys.stderr, flush=True)

    def cause_of_end(self) -> str:
        """One line, once it has ended."""
        self._reader.join(1)
        status = self._engine.returncode
        with self._lock:
            lines = list(self._lines)
            ours = [line for line in self._unshown if not line.startswith(_SUMMARY)]
        if ours := [line for line in ours if "WARNING" not in line]:
            return ours[-1].removeprefix(OURS)
        if status == -signal.SIGKILL:
            return "it was killed (SIGKILL), which may mean that memory ran out"
        if status < 0:
            how = f"it ended on signal {-status} ({signal.strsignal(-status)})"
        else:
            how = f"it ended with status {status}"
        # An engine's first complaint is the cause, and the later ones follow from it.
        errors = [line for line in lines[-20:] if _COMPLAINT.search(line)]
        last_words = errors[:1] or (lines[-1:] if status > 0 else [])
        return ": ".join([how, *last_words])

    def stop(self) -> None:
        """Asks it to end, which lets it save its state, and then kills whatever is left."""
        with self._kill_all:
            self._signal_group(signal.SIGTERM)
            self.has_ended(_STOP_SECONDS)
        self._engine.wait()
        self._reader.join(1)

    def _signal_group(self, number: int) -> None:
        # The guard has not been waited for, so the group's id cannot belong to another yet.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._guard.pid, number)

    def _read_log(self) -> None:
        assert self._engine.stdout is not None
        with self._engine.stdout as log:
            while raw := log.readline(_MAX_LINE_BYTES):
                line = raw.decode(errors="replace").rstrip()
                is_ours = line.startswith(OURS)
                if self._secret and not is_ours:
                    # llama-server logs the end of its key.
                    line = re.sub(r"(api_keys: \*+)\S+", r"\1", line.replace(self._secret, "****"))
                with self._lock:
                    self._lines.extend([line.strip()] if line and not is_ours else [])
                    self._unshown.extend([line] if is_ours else [])
                if self._verbose and line and not is_ours:
                    # A closed terminal must not leave the engine blocked on a full pipe.
                    with suppress(OSError):
                        print(line, file=sys.stderr, flush=True)
