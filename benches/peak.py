"""The time and peak memory of some code in a fresh process, where no freed memory hides its use."""

import subprocess
import sys
from typing import NamedTuple

PROGRAM = """
import sys, time
{imports}
def peak():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024
before, start, busy = peak(), time.perf_counter(), time.process_time()
{code}
print(time.perf_counter() - start, time.process_time() - busy, peak() - before)
"""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    mib: float
    output: str


def measure(imports, code, argument):
    """Runs `code` with `argument` as `sys.argv[1]`. The imports are not counted. Linux only."""
    program = PROGRAM.format(imports=imports, code=code)
    printed = subprocess.check_output([sys.executable, "-c", program, argument], text=True)
    output, _, figures = printed.rstrip().rpartition("\n")
    return Cost(*map(float, figures.split()), output)
