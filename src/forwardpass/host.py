"""What this machine offers the process: cores, memory and a folder for caches."""

import ctypes
import math
import os
import sys
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

_M_ARENA_MAX = -8
_UNTOUCHED_BYTES = 1 << 29  # reserved but hardly used: threads' stacks and heaps, page tables


def cache_dir() -> Path:
    """Where kernels, packed weights and quantized models go. It may not exist, or be read-only."""
    if chosen := os.environ.get("FORWARDPASS_CACHE"):
        return Path(os.path.expanduser(chosen))  # not all that set variables expand a ~
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return Path(base or os.path.expanduser("~/.cache")) / "forwardpass"


def room_on_disk(folder: Path) -> int:
    """Bytes that a cache may still take there. It leaves 1 GB, or a twentieth of a small disk."""
    import shutil

    usage = shutil.disk_usage(folder)
    return usage.free - min(10**9, usage.total // 20)


def default_threads(root: Path = Path("/")) -> int:
    """The physical cores that the process may use, within its container's CPU quota."""
    return max(1, min([_physical_cores(root), *map(math.floor, _cpu_quotas(root))]))


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that the process can still reserve and use, without swapping or passing a limit."""
    import psutil

    own = psutil.Process().memory_info()
    usable = [_unclaimed(psutil.virtual_memory(), own.rss), *_left_in_containers(root, own.rss)]
    reservable = [left - _UNTOUCHED_BYTES for left in _left_to_reserve(root, own)]
    return max(0, min(usable + reservable))


def share_one_heap() -> None:
    """For threads that start later. glibc would give each a heap, which keeps all that it has ever
    held at once. So a server's memory would creep up for hours, as large requests meet each thread.
    """
    if sys.platform == "linux" and (set_option := getattr(ctypes.CDLL(None), "mallopt", None)):
        set_option(_M_ARENA_MAX, 1)


def commits_at_once() -> bool:
    """Windows sets memory or page file aside for all that is mapped, whether it is used or not."""
    return sys.platform == "win32"


def _unclaimed(memory: Any, resident: int) -> int:
    """macOS keeps cached files and idle programs in active pages, and evicts or compresses them on
    demand. Its kernel counts those pages as available too, but psutil doesn't.
    """
    yielding = max(0, memory.active - resident) if sys.platform == "darwin" else 0
    return int(memory.available + yielding)


def _left_in_containers(root: Path, resident: int) -> Iterator[int]:
    """Other processes of a container share its limit. Cached files give way, so they are free."""
    for folder in _cgroups(root, "memory"):
        limit = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            counts = _counts(folder / "memory.stat")
            yield int(limit[0]) - max(resident, counts.get("anon", counts.get("total_rss", 0)))


def _left_to_reserve(root: Path, own: Any) -> Iterator[int]:
    """Under the limits that count untouched pages too: `ulimit -v` and `-d`, strict overcommit."""
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX, which starts with its size
        if ctypes.windll.kernel32.GlobalMemoryStatusEx(status):
            yield status[4]  # ullAvailPageFile: what the process can still commit
    if sys.platform == "linux":
        import resource

        for kind, taken in [(resource.RLIMIT_AS, own.vms), (resource.RLIMIT_DATA, own.data)]:
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                yield limit - taken
    if _words(root / "proc/sys/vm/overcommit_memory") == ["2"]:
        kilobytes = _counts(root / "proc/meminfo")
        if "CommitLimit:" in kilobytes:
            yield 1024 * (kilobytes["CommitLimit:"] - kilobytes.get("Committed_AS:", 0))


def _physical_cores(root: Path) -> int:
    if sys.platform == "darwin" and (count := _apple_fast_cores()):
        return count
    if not hasattr(os, "sched_getaffinity"):
        import psutil

        return int(psutil.cpu_count(logical=False) or os.cpu_count() or 1)
    cores = set()
    for cpu in os.sched_getaffinity(0):
        # The hardware threads of one core list the same siblings.
        siblings = _words(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.add(siblings[0] if siblings else str(cpu))
    return len(cores)


def _apple_fast_cores() -> int:
    """A stage ends when its slowest item does, so efficiency cores would hold the others up."""

    def number(name: str) -> int:
        return int.from_bytes(_sysctl(name), "little")

    levels = [f"hw.perflevel{level}" for level in range(number("hw.nperflevels"))]  # fastest first
    slow = [level for level in levels[1:] if not _sysctl(f"{level}.name").startswith(b"Perf")]
    return sum(number(f"{level}.physicalcpu") for level in levels if level not in slow)


def _sysctl(name: str) -> bytes:
    """Empty if the system has no such value."""
    value, size = ctypes.create_string_buffer(64), ctypes.c_size_t(64)
    read = ctypes.CDLL(None).sysctlbyname
    failed = read(name.encode(), value, ctypes.pointer(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]


def _cpu_quotas(root: Path) -> list[float]:
    """In cores. Cgroup v2 has "QUOTA PERIOD" in one file, v1 has a file for each."""
    quotas = []
    for folder in _cgroups(root, "cpu"):
        words = _words(folder / "cpu.max") or (
            _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        )
        if len(words) == 2 and all(word.isdigit() for word in words):
            quotas.append(int(words[0]) / int(words[1]))
    return quotas


def _cgroups(root: Path, controller: str) -> list[Path]:
    """The folders of the process's control group and its ancestors: each may set a limit."""
    groups = [Path()]
    for line in _words(root / "proc/self/cgroup"):
        fields = line.split(":", 2)
        if len(fields) == 3 and (not fields[1] or controller in fields[1].split(",")):
            group = Path(fields[2].lstrip("/"))
            groups += [group, *group.parents]
    return [
        root / "sys/fs/cgroup" / mount / group for mount in ("", controller) for group in groups
    ]


def _counts(path: Path) -> dict[str, int]:
    """From lines of a name, a number and perhaps a unit."""
    return {name: int(count) for name, count in pairwise(_words(path)) if count.isdigit()}


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
