"""llguidance compiles by recursion, so a long chain of references would overflow the stack."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from forwardpass.errors import RequestError

T = TypeVar("T")

MAX_GRAMMAR = 240_000  # characters
_STACK_PER_CHARACTER = 3000  # bytes, reserved but not touched; the densest chains take about 750
_lock = threading.Lock()


def compile_safely(grammar: str, field: str, compile: Callable[[], T]) -> T:
    """Calls `compile` on a thread whose stack is deep enough for any grammar of this length."""
    if len(grammar) > MAX_GRAMMAR:
        message = f"{field} makes a grammar of {len(grammar)} characters; the most is {MAX_GRAMMAR}"
        raise RequestError(message, field)
    megabytes = 8 + len(grammar) * _STACK_PER_CHARACTER // 2**20
    if os.name == "nt":
        megabytes = min(megabytes, 255)  # the most that Windows gives
    with ThreadPoolExecutor(1) as pool:
        with _lock:  # the size is a setting of the whole process
            usual = threading.stack_size(megabytes * 2**20)
            try:
                result = pool.submit(compile)
            except RuntimeError:  # the thread can't start, as under `ulimit -v`
                message = f"there is no memory to compile {field} ({megabytes} MB); shorten it"
                raise RequestError(message, field) from None
            finally:
                threading.stack_size(usual)
        return result.result()
