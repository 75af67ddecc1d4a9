"""A small process that ends the engine's process group if moeplace is killed.

It leads that group, and its standard input is a pipe that only moeplace holds open. It is run as a
script, and imports nothing of moeplace.
"""

import os
import shutil
import signal
import sys
import time

# Enough for an engine to save its state.
_GRACE_SECONDS = 2

if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # A group that loses its parent while one of its members is stopped gets this signal.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    sys.stdin.buffer.read()
    os.killpg(0, signal.SIGTERM)
    time.sleep(_GRACE_SECONDS)
    shutil.rmtree(sys.argv[1], ignore_errors=True)
    os.killpg(0, signal.SIGKILL)
