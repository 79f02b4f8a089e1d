"""Everything the commands show. Results go to stdout; all else goes to stderr.

Text from a model, a file or a user may hold escape sequences, which a terminal would obey.
There they are shown as text. A pipe or a file gets the exact text.
"""

import io
import json
import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TextIO

LOG_PROGRESS_EVERY = 30  # seconds
# C0 but for tab and newline, DEL, C1, and the marks that override the direction of text.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    r"""The text with each control character spelled out, as in `\x1b`."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def write(text: str) -> None:
    """Writes part of the result, at once."""
    sys.stdout.write(printable(text) if sys.stdout.isatty() else text)
    sys.stdout.flush()


def write_json(value: Any, indent: int | None = None) -> None:
    text = json.dumps(value, ensure_ascii=False, indent=indent)
    write(_CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", text) + "\n")


def write_table(rows: Iterable[Sequence[str]], align: str) -> None:
    """Writes aligned columns. `align` has a `<` or a `>` for each."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (f"{c:{side}{width}}" for c, side, width in zip(row, align, widths, strict=True))
        write("  ".join(padded).rstrip() + "\n")


def aside(text: str, end: str = "\n") -> None:
    """Shows text that is not part of the result, dimmed."""
    sys.stderr.write(_styled(printable(text), "2", sys.stderr) + end)
    sys.stderr.flush()


def error(message: str) -> None:
    line = printable(" ".join(message.splitlines()))
    print(_styled("error:", "1;31", sys.stderr), line, file=sys.stderr)


def _styled(text: str, code: str, stream: TextIO) -> str:
    plain = not stream.isatty() or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return text if plain else f"\x1b[{code}m{text}\x1b[0m"


@contextmanager
def progress(label: str, total: float, done: int = 0) -> Iterator[Callable[[float], None]]:
    """A bar with the time left, or in a log a line now and then. Call it with the amount done."""
    if not sys.stderr.isatty():
        yield _progress_lines(label, total, done)
        return
    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(),
    )
    console = Console(stderr=True)
    with bars.Progress(
        *columns,
        console=console,
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
        speed_estimate_period=600,
    ) as bar:
        task = bar.add_task(printable(label), total=total, completed=done)
        yield lambda done: bar.update(task, completed=done)


def _progress_lines(label: str, total: float, done_before: float) -> Callable[[float], None]:
    start = shown = time.monotonic()

    def show(done: float) -> None:
        nonlocal shown
        if time.monotonic() - shown > LOG_PROGRESS_EVERY and done > done_before:
            shown = time.monotonic()
            left = timedelta(seconds=round((shown - start) * (total - done) / (done - done_before)))
            aside(f"{label}: {done:,.0f} of {total:,.0f}, {left} left")

    return show


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        aside(self.format(record))


@contextmanager
def showing_notices() -> Iterator[None]:
    """Shows what the library logs, from INFO up."""
    logger, handler = logging.getLogger("forwardpass"), _Notices()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def prepare_streams() -> None:
    """Pipes and files get UTF-8 whatever the locale; a terminal spells out what it cannot show."""
    for name, mode in [("stdin", "r"), ("stdout", "w"), ("stderr", "w")]:
        if getattr(sys, name) is None:  # closed, as by a shell's `2>&-`
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            encoding = stream.encoding if stream.isatty() else "utf-8"
            stream.reconfigure(encoding=encoding, errors="backslashreplace")
