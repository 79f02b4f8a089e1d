"""The other processes that a benchmark starts: to call functions in, or to run our own command."""

import multiprocessing
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

from forwardpass.errors import ForwardPassError

T = TypeVar("T")


class OwnProcess:
    """A fresh Python for one engine, which stays loaded and idle between calls."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def call(self, function: Callable[..., T], *arguments: object) -> T:
        try:
            return self._pool.submit(function, *arguments).result()
        except ForwardPassError:
            raise
        except Exception as error:  # each peer has errors of its own, and may crash
            cause = " ".join(str(error).split()) or type(error).__name__
            raise ForwardPassError(f"{self._name} could not run: {cause}") from None

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def command_line(command: str, settings: Mapping[str, Any], *arguments: str) -> list[str]:
    """`forwardpass COMMAND`, with a flag for each setting that is set."""
    flags = [
        f"--{name.replace('_', '-')}={value}{'B' if name in ('memory', 'gpu_memory') else ''}"
        for name, value in settings.items()
        if value is not None
    ]
    return [sys.executable, "-m", "forwardpass", command, *flags, *arguments]
