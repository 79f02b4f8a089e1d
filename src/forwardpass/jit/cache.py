"""Compiled kernels on disk. Whatever is wrong with the cache, the cost is a recompilation."""

import contextlib
import hashlib
import os
import stat
import threading
from pathlib import Path

from forwardpass.host import cache_dir

_DIGEST_BYTES = 32


def _path(key: str) -> Path:
    return cache_dir() / "kernels" / f"{key}.o"


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _is_ours(status: os.stat_result) -> bool:
    """The file is machine code, so nobody else may have been able to write it."""
    if not hasattr(os, "geteuid"):
        return True
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def read(key: str) -> bytes | None:
    try:
        with _path(key).open("rb") as file:
            trusted = _is_ours(os.fstat(file.fileno()))
            digest, code = file.read(_DIGEST_BYTES), file.read()
    except OSError:
        return None
    return code if trusted and digest == _digest(key, code) else None


def write(key: str, code: bytes) -> None:
    path = _path(key)
    partial = path.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o644)) as file:
            file.write(_digest(key, code) + code)
        partial.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            partial.unlink()
