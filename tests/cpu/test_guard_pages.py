"""Kernels check no bounds, so check that they keep within them. See tests/guard_pages.py."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from forwardpass.jit.isa import host_isa

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the guard pages need mprotect")

TESTS = Path(__file__).parents[1]


def python(*arguments):
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=TESTS, capture_output=True, text=True, timeout=900)


@pytest.mark.parametrize("isa", sorted({host_isa().name, "portable", "avx512-bf16"}))
def test_kernels_keep_within_their_buffers(isa):
    done = python("guard_pages.py", isa, "6")
    assert done.stdout.splitlines()[-1:] == ["all in bounds"], done.stderr
    assert done.returncode == 0


_ONE_ROW_LATE = """
import guard_pages

def place(*arguments, place=guard_pages._place_apart):
    offsets, size = place(*arguments)
    return {buffer: offset + buffer.stride for buffer, offset in offsets.items()}, size

guard_pages._place_apart = place
guard_pages.main("portable", 1)
"""


def test_an_overrun_of_one_row_would_be_caught():
    assert -python("-c", _ONE_ROW_LATE).returncode in (signal.SIGSEGV, signal.SIGBUS)
