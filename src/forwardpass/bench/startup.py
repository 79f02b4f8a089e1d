"""From the start of a process to its first token, and the most memory that it held."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any

from forwardpass.bench.figures import Figure
from forwardpass.bench.processes import OwnProcess, command_line
from forwardpass.errors import ForwardPassError

PROMPT = "The capital of France is"


def our_command(settings: dict[str, Any]) -> list[str]:
    return command_line("run", settings, "--raw", "--max-tokens=1", "--temperature=0", PROMPT)


def time_starts(commands: Mapping[str, list[str]], runs: int) -> Iterator[tuple[str, Figure]]:
    """Alternates the commands, after one start of each that warms the caches."""
    rounds = [
        {name: _from_fresh_process(c) for name, c in commands.items()} for _ in range(runs + 1)
    ]
    for name in commands:
        seconds, peaks = zip(*(results[name] for results in rounds[1:]), strict=True)
        yield name, Figure("start to first token", "s", seconds)
        if all(peaks):
            yield name, Figure("peak memory", "MiB", [peak / 2**20 for peak in peaks])


def _from_fresh_process(command: list[str]) -> tuple[float, int]:
    """A child's peak memory is never reported below its parent's, so it gets a small parent."""
    with closing(OwnProcess("a timed start")) as parent:
        return parent.call(_first_output, command)


def _first_output(command: list[str]) -> tuple[float, int]:
    with tempfile.TemporaryFile() as errors:
        start = time.perf_counter()
        with subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors
        ) as process:
            assert process.stdout is not None
            process.stdout.read(1)
            seconds = time.perf_counter() - start
            process.stdout.read()
        if process.returncode:
            errors.seek(0)
            cause = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise ForwardPassError(
                f"a timed start failed with status {process.returncode}: {cause}"
            )
    return seconds, _peak_of_children()


def _peak_of_children() -> int:
    """In bytes; 0 where the system doesn't tell."""
    if sys.platform == "win32":
        return 0
    import resource

    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
