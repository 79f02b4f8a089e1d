"""What this machine offers the process: cores, memory and a folder for caches."""

import math
import os
import sys
from pathlib import Path


def cache_dir() -> Path:
    """Where compiled kernels and quantized models are kept. It may not exist, or be read-only."""
    if chosen := os.environ.get("FORWARDPASS_CACHE"):
        return Path(chosen)
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return Path(base or os.path.expanduser("~/.cache")) / "forwardpass"


def default_threads(root: Path = Path("/")) -> int:
    """The physical cores that the process may use, within its container's CPU quota."""
    return max(1, min([_physical_cores(root), *map(math.floor, _cpu_quotas(root))]))


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that the process can still take without swapping or passing its container's limit."""
    import psutil

    limits = [
        int(limit[0])
        for folder in _cgroups(root, "memory")
        for name in ("memory.max", "memory.limit_in_bytes")
        if (limit := _words(folder / name)) and limit[0].isdigit()
    ]
    used = int(psutil.Process().memory_info().rss)
    return max(0, min([int(psutil.virtual_memory().available), *(n - used for n in limits)]))


def _physical_cores(root: Path) -> int:
    if not hasattr(os, "sched_getaffinity"):
        import psutil

        return int(psutil.cpu_count(logical=False) or os.cpu_count() or 1)
    cores = set()
    for cpu in os.sched_getaffinity(0):
        # The hardware threads of one core list the same siblings.
        siblings = _words(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.add(siblings[0] if siblings else str(cpu))
    return len(cores)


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


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
