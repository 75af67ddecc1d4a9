"""`Hardware.detect`, on invented /proc and /sys trees and a stand-in for the NVIDIA driver."""

import ctypes
import subprocess
import sys

import pynvml
import pytest

from configs import GIB
from moeplace import Hardware
from moeplace.planning import host

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it imitates Linux")

V1 = "40 30 0:3 {} /sys/fs/cgroup/memory rw shared:1 - cgroup cgroup rw,memory\n"
V2 = "41 30 0:4 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n"


def free(root, cgroup, mounts, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files |= {"proc/self/cgroup": cgroup, "proc/self/mountinfo": mounts}
    files["proc/meminfo"] = f"MemTotal: {2**27} kB\nMemAvailable:   {2**26} kB\n"
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n" if isinstance(text, int) else text)
    return host.free_bytes(root) / GIB


def test_a_containers_limit_beats_the_hosts_memory(tmp_path):
    files = {"memory.max": 8 * GIB, "memory.current": 5 * GIB}
    files["memory.stat"] = f"anon {2 * GIB}\nactive_file {GIB}\ninactive_file {2 * GIB}\n"
    assert free(tmp_path, "0::/\n", V2, files) == 6
    assert free(tmp_path, "0::/\n", V2, {"memory.max": "max\n"}) == 64
    assert free(tmp_path, "0::/\n", V2, {"memory.high": GIB}) == 0


def test_the_tightest_ancestor_counts(tmp_path):
    files = {"pod/job/memory.max": 8 * GIB, "pod/memory.max": 16 * GIB}
    assert free(tmp_path, "0::/pod/job\n", V2, files | {"pod/memory.current": 12 * GIB}) == 4


@pytest.mark.parametrize(("shown", "folder"), [("/", "memory/docker/a"), ("/docker/a", "memory")])
def test_version_1_from_the_host_and_from_inside(tmp_path, shown, folder):
    cgroup, mounts = "5:cpu:/x\n4:memory:/docker/a\n0::/\n", V1.format(shown) + V2
    limit = f"{folder}/memory.limit_in_bytes"
    files = {limit: 4 * GIB, f"{folder}/memory.usage_in_bytes": GIB}
    assert free(tmp_path, cgroup, mounts, files) == 3
    assert free(tmp_path, cgroup, mounts, {limit: 2**63 - 4096}) == 64


def test_version_1_shows_the_limit_of_a_parent_that_is_hidden(tmp_path):
    files = {"memory/memory.limit_in_bytes": 2**63 - 4096, "memory/memory.usage_in_bytes": GIB}
    files["memory/memory.stat"] = f"hierarchical_memory_limit {6 * GIB}\n"
    assert free(tmp_path, "4:memory:/pod/a\n", V1.format("/pod/a"), files) == 5


def test_memory_is_unknown_where_nothing_says(tmp_path):
    assert host.free_bytes(tmp_path) is None


# The first GPU may not be opened. Of the others, number n has n + 1 GiB free, and the third shares
# the host's memory.
DRIVER = r"""
#include <stdio.h>
int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 4; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned n, long *gpu) {
    *gpu = (1L << 40) + n - 1;
    return n ? 0 : 4;
}
int nvmlDeviceGetHandleByUUID(char *id, long *gpu) { *gpu = (1L << 40) + 5; return id[4] != 'a'; }
int nvmlDeviceGetName(long gpu, char *text, unsigned size) { snprintf(text, size, "X"); return 0; }
int nvmlDeviceGetUUID(long gpu, char *text, unsigned size) {
    snprintf(text, size, "GPU-%ldabc", gpu & 7);
    return 0;
}
int nvmlDeviceGetMemoryInfo(long gpu, long *memory) {
    memory[0] = 8L << 30;
    memory[1] = (gpu - (1L << 40) + 1) << 30;
    return (gpu & 7) == 2 ? 3 : 0;
}
"""


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    library = tmp_path_factory.mktemp("nvml") / "driver.so"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pynvml, "nvmlLib", ctypes.CDLL(library))
        patch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
        yield


@pytest.mark.parametrize(
    ("visible", "gibibytes"),
    [
        (None, 1),
        ("1,0", 2),
        ("GPU-1a", 2),
        ("MIG-a", 6),
        ("MIG-b", 0),
        ("", 0),
        ("-1", 0),
        ("7", 0),
    ],
)
def test_the_first_visible_gpu_is_measured(monkeypatch, driver, visible, gibibytes):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    found = Hardware.detect()
    assert (found.device_free_bytes, found.unified) == (gibibytes * GIB, False)
    assert found.device_total_bytes == (8 * GIB if gibibytes else None)


def test_a_gpu_without_memory_of_its_own_is_unified(monkeypatch, driver):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2")
    assert Hardware.detect().unified


def test_without_a_driver_there_is_no_gpu(monkeypatch):
    def fail():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", fail)
    found = Hardware.detect()
    assert (found.device_free_bytes, found.host_free_bytes > 0) == (0, True)
