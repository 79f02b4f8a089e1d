"""Cores and memory, as a made-up machine's files describe them."""

import os
import platform
import subprocess
import sys

import pytest
import tiny

from forwardpass.host import available_memory, cache_dir, default_threads


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """64 cores of two hardware threads each, and the given files."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(128), raising=False)

    def make(files):
        siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        cores = {siblings.format(cpu): f"{cpu % 64},{cpu % 64 + 64}" for cpu in range(128)}
        for name, text in (cores | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        return tmp_path

    return make


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 64),
        ({"sys/fs/cgroup/cpu.max": "max 100000"}, 64),
        ({"sys/fs/cgroup/cpu.max": "200000 100000"}, 2),
        ({"sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "350000 100000"}, 3),
        (
            {
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "400000",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            },
            4,
        ),
    ],
)
def test_threads_are_the_physical_cores_within_the_quota(machine, files, threads):
    assert default_threads(machine(files)) == threads


def test_threads_keep_to_the_affinity_mask(machine, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 64, 5})
    assert default_threads(machine({})) == 2


def test_memory_keeps_to_the_containers_limit(machine):
    assert available_memory(machine({"sys/fs/cgroup/memory.max": "max"})) > 1000
    assert available_memory(machine({"sys/fs/cgroup/memory.max": "1000"})) == 0


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": f"{1 << 40}", "memory.stat": f"anon {(1 << 40) - 5000}\nfile 7"},
        {
            "memory/memory.limit_in_bytes": f"{1 << 40}",
            "memory/memory.stat": f"cache 7\ntotal_rss {(1 << 40) - 5000}",
        },
    ],
)
def test_memory_leaves_out_what_the_containers_other_processes_use(machine, files):
    assert available_memory(machine({f"sys/fs/cgroup/{n}": t for n, t in files.items()})) == 5000


def test_memory_keeps_to_the_commit_limit_only_where_it_is_enforced(machine):
    info = {"proc/meminfo": "CommitLimit:  1524290 kB\nCommitted_AS:  1000000 kB"}
    assert available_memory(machine(info | {"proc/sys/vm/overcommit_memory": "2"})) == 2048
    assert available_memory(machine(info | {"proc/sys/vm/overcommit_memory": "0"})) > 2048


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these limits")
@pytest.mark.parametrize(("limit", "taken"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_a_model_runs_under_a_limit_on_address_space(limit, taken):
    """With no limit, this context would have the engine reserve gigabytes."""
    code = f"""if True:
        import resource, psutil, forwardpass as fp
        fp.LLM
        most = psutil.Process().memory_info().{taken} + (3 << 29)
        resource.setrlimit(resource.{limit}, (most, most))
        llm = fp.LLM({str(tiny.path())!r}, context=200_000, threads=2)
        print(len(llm.generate("Hi", max_tokens=3, ignore_eos=True).token_ids))
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.strip() == "3", done.stderr


def test_the_cache_may_be_named_from_the_home_folder(monkeypatch, tmp_path):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("FORWARDPASS_CACHE", "~/kept")
    assert cache_dir() == tmp_path / "kept"


_ALLOCATES_IN_A_THREAD = """
import ctypes, sys
from concurrent.futures import ThreadPoolExecutor
from forwardpass.host import share_one_heap
libc = ctypes.CDLL(None)
libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p
if sys.argv[1] == "True":
    share_one_heap()
print(ThreadPoolExecutor().submit(libc.malloc, 5000).result() < libc.sbrk(ctypes.c_long(0)))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has a heap per thread")
@pytest.mark.parametrize("shared", ["True", "False"])
def test_threads_can_share_the_main_heap(shared):
    command = [sys.executable, "-c", _ALLOCATES_IN_A_THREAD, shared]
    own = {name: value for name, value in os.environ.items() if name != "MALLOC_ARENA_MAX"}
    assert subprocess.check_output(command, text=True, env=own).strip() == shared
