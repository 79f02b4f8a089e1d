"""Text that reaches a command from a file or a pipe, or inline in an option."""

import json
import os
import sys
import threading
from pathlib import Path
from typing import Any

import click

from forwardpass.cli import terminal
from forwardpass.textfile import decode_text


def read_file(path: str) -> str:
    if path == "-":
        return read_stdin()
    return decode_text(Path(path).read_bytes(), path)


def read_stdin() -> str:
    hint = "Waiting for the end of standard input; to give none, add < /dev/null"
    reminder = threading.Timer(3, terminal.aside, [hint])
    reminder.start()
    try:
        return decode_text(sys.stdin.buffer.read(), "standard input")
    finally:
        reminder.cancel()


def stdin_is_piped() -> bool:
    return sys.stdin is not None and not sys.stdin.isatty()


class FileText(click.ParamType[str]):
    """A file's text."""

    name = "file"

    def convert(self, value: str, param: Any, ctx: Any) -> str:
        return read_file(value)


class TextOrFile(click.ParamType[Any]):
    """Text that holds `sign`, as any such text does, or else the name of a file with the text."""

    name = "text|file"

    def __init__(self, sign: str) -> None:
        self.sign = sign

    def convert(self, value: str, param: Any, ctx: Any) -> Any:
        return value if self.sign in value and not os.path.isfile(value) else read_file(value)


class JsonOrFile(TextOrFile):
    name = "json|file"

    def convert(self, value: str, param: Any, ctx: Any) -> Any:
        try:
            return json.loads(super().convert(value, param, ctx))
        except (json.JSONDecodeError, RecursionError) as error:
            self.fail(f"not JSON: {error}", param, ctx)
