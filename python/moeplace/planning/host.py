"""Measures the host memory that this process can still allocate, and its peak use."""

import platform
import re
import resource
import subprocess
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple


class _CgroupFiles(NamedTuple):
    limits: tuple[str, ...]
    usage: str
    file_cache: tuple[str, ...]
    """The keys of memory.stat for the page cache, which counts as used but can be reclaimed."""


_CGROUP_FILES = {
    "cgroup2": _CgroupFiles(
        ("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file")
    ),
    "cgroup": _CgroupFiles(
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}
# cgroup v1 writes "no limit" as nearly 2**63.
_NO_LIMIT = 2**62


def free_bytes(root: Path = Path("/")) -> int | None:
    """The smallest free memory of the system and of every enclosing cgroup; None if unknown."""
    if platform.system() == "Darwin":
        return _free_on_macos()
    available = _numbers(_read(root / "proc/meminfo")).get("MemAvailable")
    rooms = [] if available is None else [available * 1024]
    for folder, files in _cgroups(root):
        limits = [_read(folder / name).strip() for name in files.limits]
        stat = _numbers(_read(folder / "memory.stat"))
        # In cgroup v1, this shows the limit of a parent that the container cannot see.
        inherited = stat.get("hierarchical_memory_limit", _NO_LIMIT)
        limit = min([inherited, *(int(text) for text in limits if text.isdecimal())])
        if limit < _NO_LIMIT:
            used = int(_read(folder / files.usage) or 0)
            used -= sum(stat.get(key, 0) for key in files.file_cache)
            rooms.append(max(limit - max(used, 0), 0))
    return min(rooms, default=None)


def peak_bytes() -> int:
    """This process's peak resident memory."""
    # On Linux, getrusage also counts the process that started this one.
    if kib := _numbers(_read(Path("/proc/self/status"))).get("VmHWM"):
        return kib * 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if platform.system() == "Darwin" else peak * 1024


def _cgroups(root: Path) -> Iterator[tuple[Path, _CgroupFiles]]:
    """The folders of this process's memory cgroup and of its visible ancestors."""
    paths = {}
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _read(root / "proc/self/mountinfo").splitlines():
        mount, _, system = line.partition(" - ")
        if (own := paths.get(kind := system.partition(" ")[0])) is None:
            continue
        # A container sees its own part of the tree at the mount point.
        shown, point = mount.split()[3:5]
        inside = own.relative_to(shown) if own.is_relative_to(shown) else PurePosixPath()
        for folder in (inside, *inside.parents):
            yield root / point.lstrip("/") / folder, _CGROUP_FILES[kind]


def _free_on_macos() -> int | None:
    try:
        text = subprocess.run(["/usr/bin/vm_stat"], capture_output=True, text=True).stdout
    except OSError:
        return None
    pages, size = _numbers(text), re.search(r"page size of (\d+)", text)
    spare = sum(pages.get(f"Pages {kind}", 0) for kind in ("free", "inactive", "speculative"))
    return spare * int(size[1]) if size else None


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _numbers(text: str) -> dict[str, int]:
    return {key: int(number) for key, number in re.findall(r"(?m)^([\w ]+?):?\s+(\d+)", text)}
