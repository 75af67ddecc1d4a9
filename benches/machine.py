"""Measuring the disk, and making memory short. Linux only."""

import mmap
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil

HOLDER = """
import mmap, sys
held = mmap.mmap(-1, int(sys.argv[1]), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE)
print(flush=True)
sys.stdin.read()
"""


def direct_rate(path, threads, most=4 * 2**30):
    """Bytes a second, over the start of a file in order."""
    block, size = 2**20, min(path.stat().st_size, most)

    def read(first):
        with mmap.mmap(-1, block) as buffer:
            for offset in range(first * block, size, threads * block):
                os.preadv(file, [buffer], offset)

    file, start = os.open(path, os.O_RDONLY | os.O_DIRECT), time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(read, range(threads)))
    os.close(file)
    return size / (time.perf_counter() - start)


def forget(path):
    """Takes a file out of the page cache, as far as no process has it mapped."""
    with path.open("rb") as file:
        os.fdatasync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def proc_number(file, key):
    return int(re.search(rf"(?m)^{key}:\s+(\d+)", Path("/proc", file).read_text())[1])


def bytes_read_by(pid):
    """From the disk, by a process and those that it has started."""
    family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    return sum(process.io_counters().read_bytes for process in family)


def available_bytes():
    return proc_number("meminfo", "MemAvailable") * 1024


@contextmanager
def only_available(count):
    """Within it, another process holds all but `count` bytes of the memory."""
    command = [sys.executable, "-c", HOLDER, str(max(available_bytes() - count, 1))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        yield
