"""Makes Ctrl-C wait for the end of a step, which may be carrying other threads' requests."""

# The `signal` module wraps this one in enum conversions that take 15 µs a step.
import _signal as signal  # type: ignore[import-not-found]
import threading
from collections.abc import Callable
from types import FrameType


def uninterrupted(action: Callable[[], bool]) -> bool:
    """Calls `action`, and only then the handler of a SIGINT. A second SIGINT doesn't wait."""
    if threading.current_thread() is not threading.main_thread():
        return action()  # handlers only ever run on the main thread
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler):
        return action()
    held = False

    def hold(number: int, frame: FrameType | None) -> None:
        nonlocal held
        held = not held
        if not held:
            signal.signal(signal.SIGINT, handler)
            handler(number, frame)

    signal.signal(signal.SIGINT, hold)
    try:
        return action()
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(signal.SIGINT, None)
