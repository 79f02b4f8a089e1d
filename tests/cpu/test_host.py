"""Cores and memory, as a made-up machine's files describe them."""

import os

import pytest

from forwardpass.host import available_memory, default_threads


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
