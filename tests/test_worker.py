"""What moeplace does inside a Python engine's process, without the engine."""

import signal
import subprocess
import sys

import pytest

from caches import write_stacks
from moeplace import CheckpointError
from moeplace.serving.worker import ending_if_unreadable

BLOCKED = """
import sys, threading, time
from moeplace import ExpertCache, _native
from moeplace.serving.worker import Job, Reporter

def block(*_):
    print("blocked", flush=True)
    threading.Event().wait()

_native.write_output = block
job = Job("m", sys.argv[1], None, "lru", None, sys.argv[1] + "/counters")
Reporter(job).start(ExpertCache(job.path, slots=2))
time.sleep(600)
"""


def test_sigterm_ends_it_while_a_write_is_blocked(tmp_path):
    command = [sys.executable, "-c", BLOCKED, write_stacks(tmp_path, [64] * 2)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            assert process.stdout.readline() == b"blocked\n"
            process.terminate()
            assert process.wait(60) == -signal.SIGALRM
        finally:
            process.kill()


def test_one_failed_read_fails_a_request_and_two_in_a_row_end_the_server():
    def forward(cause):
        if cause:
            raise CheckpointError(cause)
        return "logits"

    watched = ending_if_unreadable(forward, sys.exit)
    for cause in ("first", "second"):
        assert watched(None) == "logits"
        with pytest.raises(CheckpointError, match=cause):
            watched(cause)
    with pytest.raises(SystemExit, match="third"):
        watched("third")
