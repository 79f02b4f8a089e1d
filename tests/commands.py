"""Runs the forwardpass command, in this process or in one of its own."""

import contextlib
import io
import json
import sys
from typing import NamedTuple
from unittest import mock

from forwardpass.cli.main import execute


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    @property
    def error(self):
        """The message of a failure, which must be the last thing said, in one line."""
        assert self.status != 0 and self.out == "" and "Traceback" not in self.err
        line = self.err.splitlines()[-1]
        assert line.startswith("error: ")
        return line


class Screen(io.StringIO):
    def isatty(self):
        return True


def invoke(*arguments, stdin="", on_terminal=False):
    out, err = (Screen(), Screen()) if on_terminal else (io.StringIO(), io.StringIO())
    data = stdin.encode() if isinstance(stdin, str) else stdin
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        mock.patch("sys.stdin", io.TextIOWrapper(io.BytesIO(data), "utf-8")),
    ):
        status = execute([str(argument) for argument in arguments])
    return Outcome(status, out.getvalue(), err.getvalue())


def command_line(*arguments):
    return [sys.executable, "-m", "forwardpass", *map(str, arguments)]


def write_lines(path, rows):
    """A JSON Lines file. A string is written as it is."""
    lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
    path.write_text("".join(f"{line}\n" for line in lines), "utf-8")
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def count_lines(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0
