"""Text that reaches a command from a file or a pipe, or inline in an option."""

import json
import os
import sys
import threading
from pathlib import Path
from typing import Any

import click

from forwardpass.cli import terminal
from forwardpass.errors import RequestError
from forwardpass.sizes import read_size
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
    return not sys.stdin.isatty()


def parse_size(context: click.Context, option: click.Parameter, text: str | None) -> int | None:
    try:
        return None if text is None else read_size(text)
    except RequestError as error:
        raise click.BadParameter(str(error)) from None


class FileText(click.ParamType[str]):
    """A file's text."""

    name = "file"

    def convert(self, value: str, param: Any, ctx: Any) -> str:
        return read_file(value)


class TextOrFile(click.ParamType[Any]):
    """Text that holds one of `signs`, as any such text does, or else the name of a file with it."""

    name = "text|file"

    def __init__(self, signs: str) -> None:
        self.signs = signs

    def convert(self, value: str, param: Any, ctx: Any) -> Any:
        is_text = any(sign in value for sign in self.signs) and not os.path.isfile(value)
        return value if is_text else read_file(value)


class JsonOrFile(TextOrFile):
    name = "json|file"

    def __init__(self) -> None:
        super().__init__("{[")

    def convert(self, value: str, param: Any, ctx: Any) -> Any:
        text = super().convert(value, param, ctx)
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            self.fail(f"not JSON: {error}", param, ctx)
