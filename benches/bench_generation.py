"""Granite on the CPU in less than half its memory, against the resident model and accelerate."""

import json
import mmap
import os
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from support import granite_folder

pytest.importorskip("accelerate")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux")

CAP = "1200MiB"
# What a plain LRU reads for a token at this cap.
LRU_BYTES = 247e6
TOKENS, SLOW_TOKENS = 49, 13
PROMPTS = [
    "Explain how a refrigerator works.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Plan a three-day trip to Lisbon.",
]
SIDES = {
    "moeplace": {"memory": CAP},
    "resident": {"resident": True},
    "accelerate": {"accelerate": CAP},
    "no prefetch": {"memory": CAP, "prefetch": False},
    "`lru`": {"memory": CAP, "policy": "lru"},
    "`lru`, no prefetch": {"memory": CAP, "policy": "lru", "prefetch": False},
    "600 MiB": {"memory": "600MiB"},
    "200 MiB": {"memory": "200MiB"},
}
SLOW = ("accelerate", "200 MiB")


def direct_rate(path, threads):
    """Bytes a second, over the whole file in order."""
    block, size = 2**20, path.stat().st_size

    def read(first):
        with mmap.mmap(-1, block) as buffer:
            for offset in range(first * block, size, threads * block):
                os.preadv(file, [buffer], offset)

    file, start = os.open(path, os.O_RDONLY | os.O_DIRECT), time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(read, range(threads)))
    os.close(file)
    return size / (time.perf_counter() - start)


def test_generation(report, tmp_path):
    """The sides take turns, a prompt at a time, so that a machine that drifts treats all alike."""
    folder, program = granite_folder(), Path(__file__).with_name("generation_side.py")
    runs, disk = defaultdict(list), []
    with ExitStack() as stack:
        processes = {}
        for name, side in SIDES.items():
            command = [sys.executable, program, folder, json.dumps(side), tmp_path]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            processes[name] = stack.enter_context(subprocess.Popen(command, **pipes))
            assert processes[name].stdout.readline() == "loaded\n"
        for prompt in PROMPTS:
            disk.append(max(direct_rate(folder / "model.safetensors", n) for n in (1, 8)))
            for name, process in processes.items():
                request = json.dumps([prompt, SLOW_TOKENS if name in SLOW else TOKENS])
                print(request, file=process.stdin, flush=True)
                runs[name].append(json.loads(process.stdout.readline()))

    def total(name, figure):
        return sum(run[figure] for run in runs[name])

    rates = {name: total(name, "tokens") / total(name, "seconds") for name in SIDES}
    disk_rate = sum(disk) / len(disk)
    ceiling = min(rates["resident"], disk_rate / LRU_BYTES)
    for name in SIDES:
        is_ours = "memory" in SIDES[name]
        for run, resident in zip(runs[name], runs["resident"], strict=True):
            assert not is_ours or run["ids"] == resident["ids"][: len(run["ids"])]
        report(
            f"Generation; the disk reads {disk_rate / 1e6:.0f} MB/s, the ceiling is {ceiling:.2f}",
            side=name,
            tokens_a_second=f"{rates[name]:.2f}",
            of_the_ceiling=f"{rates[name] / ceiling:.2f}",
            against_accelerate=f"{rates[name] / rates['accelerate']:.1f}x",
            first_token=f"{total(name, 'first_seconds') / len(PROMPTS):.1f} s",
            MB_a_token=f"{total(name, 'bytes') / total(name, 'tokens') / 1e6:.0f}" * is_ours,
            peak_MiB=f"{runs[name][-1]['mib']:,.0f}" * is_ours,
        )
