"""The source files that a kernel's code may come from, so that a change to any is noticed."""

import functools
import hashlib
import re
import sys
from collections.abc import Iterable
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
_IMPORT = re.compile(rb"\nfrom forwardpass\.([\w.]+) import ")


def digests(modules: Iterable[str]) -> list[str]:
    files = (getattr(sys.modules.get(module), "__file__", None) for module in modules)
    return sorted({_digest(Path(file).parent) for file in files if file})


def reached_from(folder: Path) -> list[Path]:
    """The folder's files, and those of this package that they import, directly or not."""
    found, pending = set(), list(folder.glob("*.py"))
    while pending:
        if (file := pending.pop()) not in found:
            found.add(file)
            pending += _read(file)[1]
    return sorted(found)


@functools.cache
def _digest(folder: Path) -> str:
    return hashlib.sha256(b"".join(_read(file)[0] for file in reached_from(folder))).hexdigest()


@functools.cache
def _read(file: Path) -> tuple[bytes, list[Path]]:
    """A file's digest, and the files that it imports."""
    source = file.read_bytes()
    imported = [file for name in _IMPORT.findall(source) for file in _files_of(name.decode())]
    return hashlib.sha256(source).digest(), imported


@functools.cache
def _files_of(module: str) -> list[Path]:
    path = _PACKAGE.joinpath(*module.split("."))
    return list(path.glob("*.py")) if path.is_dir() else [path.with_suffix(".py")]
