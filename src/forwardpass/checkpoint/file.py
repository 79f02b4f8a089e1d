"""An open weights file, and the checks that both formats make on it."""

import json
import os
import stat
import sys
import threading
import weakref
from collections.abc import Iterable
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from forwardpass.arrays import Bytes
from forwardpass.checkpoint.tensor import Extent, Origin, Tensor
from forwardpass.errors import ModelError
from forwardpass.stamps import file_stamp

# Parsed, a header takes many times its size. So there are limits, each well above any real file.
MAX_CONFIG_BYTES = 4 << 20
MAX_INDEX_BYTES = 16 << 20  # of a list of tensors: the header of safetensors, or an index of shards
MAX_NAME_LENGTH = 256  # of a tensor
MAX_DIMENSIONS = 6
_MAX_TOKENIZER_BYTES = 64 << 20  # the largest have about 35 MB and 2 million values
_MAX_READ = 1 << 30  # macOS refuses 2 GB at once
_BYTES_PER_VALUE = 24  # of a limit, for each value that JSON may hold
_MAX_DIGITS = 1000  # the time to read an integer grows with their square
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)


class File(Protocol):
    @property
    def path(self) -> Path: ...

    @property
    def size(self) -> int: ...

    @property
    def stamp(self) -> str:
        """Of the state in which it was opened."""

    def head(self, count: int) -> bytes:
        """The first `count` bytes, or all of a shorter file."""

    def read(self, start: int, stop: int) -> Bytes: ...


class LocalFile:
    """Stays open for as long as a tensor refers to it, so it may be moved, deleted or replaced.

    It is read, not mapped: a mapping shows what is written over the file later, and touching one
    whose file has shrunk kills the process.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._place = path, os.path.abspath(path)
        try:
            if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would block
                raise ModelError(f"{path} is not a regular file; give a model's file or folder")
            self._file = path.open("rb", buffering=0)
        except OSError as error:
            raise _unreadable(path, error) from error
        weakref.finalize(self, self._file.close)
        self._seeking = threading.Lock()
        self._opened = os.fstat(self._file.fileno())
        self.size, self.stamp = self._opened.st_size, file_stamp(self._opened)
        if not self.size:
            raise damaged(path, "it is empty")

    def head(self, count: int) -> bytes:
        return self.read(0, min(count, self.size)).tobytes()

    def read(self, start: int, stop: int) -> Bytes:
        """The bytes as they were when the file was opened, or an error. Any thread may call it."""
        data = np.empty(stop - start, np.uint8)
        left = data.data
        try:
            while left and (count := self._read_into(left[:_MAX_READ], stop - len(left))):
                left = left[count:]
            changed = bool(left) or self._was_written()  # a write is dated before its bytes land
        except OSError as error:
            raise _unreadable(self.path, error) from error
        if changed:
            raise ModelError(f"{self.path} has changed since it was opened; load it again")
        return data

    def _read_into(self, buffer: memoryview, offset: int) -> int:
        if sys.platform != "win32":
            return os.preadv(self._file.fileno(), [buffer], offset)
        with self._seeking:
            self._file.seek(offset)
            return self._file.readinto(buffer)

    def _was_written(self) -> bool:
        then, now = self._opened, os.fstat(self._file.fileno())
        if (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns):
            return True
        # `cp -p` can set mtime back, but not ctime. That also moves with names and permissions.
        if now.st_ctime_ns == then.st_ctime_ns or _links_and_rights(now) != _links_and_rights(then):
            return False
        return os.path.exists(self._place) and os.path.samestat(now, os.stat(self._place))


def _links_and_rights(status: os.stat_result) -> tuple[int, ...]:
    return status.st_nlink, status.st_mode, status.st_uid, status.st_gid


def _unreadable(path: Path, error: OSError) -> ModelError:
    return ModelError(f"cannot read {path}: {error.strerror}")


class Entry(NamedTuple):
    """What a header says of a tensor."""

    name: str
    shape: tuple[int, ...]
    type: str
    start: int  # in the file
    stop: int


def tensors_in(file: File, entries: Iterable[Entry], origin: Origin | None) -> dict[str, Tensor]:
    """The entries as tensors, once each is known to have bytes of its own inside the file."""
    entries = list(entries)
    end = 0
    for entry in sorted(entries, key=attrgetter("start", "stop")):
        if entry.start < end:
            raise damaged(file.path, f"tensor {entry.name!r} overlaps another")
        end = entry.stop
    if end > file.size:
        raise damaged(file.path, f"it is truncated: {file.size:,} of {end:,} bytes are there")
    tensors, read = {}, file.read
    for name, shape, type_name, start, stop in entries:
        if name in tensors:
            raise damaged(file.path, f"it has two tensors named {name!r}")
        load = Extent(read, stop - start, start)
        tensors[name] = Tensor(name, shape, type_name, load, origin=origin)
    return tensors


def damaged(path: Path, cause: str) -> ModelError:
    return ModelError(f"{path} is damaged: {cause}; download or convert it again")


def not_weights(file: File, expected: str) -> ModelError:
    """Says what a file is instead, going by its first bytes."""
    head = file.head(256)
    if head.startswith(b"version https://git-lfs"):
        cause = "a Git LFS pointer, not the weights; run `git lfs pull` in its repository"
    elif head.lstrip().startswith(b"<"):
        cause = "an HTML page, not the weights; download the file itself, or give its hub id"
    elif head.startswith((b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")):
        cause = "a pickle or zip archive, which could run code; use a safetensors or GGUF version"
    elif head.startswith((b"lmgg", b"fmgg", b"tjgg")):
        cause = "in the old GGML format; use a GGUF version"
    else:
        cause = f"not a {expected} file; check the path, or download it again"
    return ModelError(f"{file.path} is {cause}")


def parse_json(text: bytes, path: Path, limit: int) -> dict[str, Any]:
    value = _parse(text, path, limit)
    if not isinstance(value, dict):
        raise damaged(path, "its JSON is not an object")
    return value


def _parse(text: bytes, path: Path, limit: int) -> Any:
    most = limit // _BYTES_PER_VALUE
    if len(text) > most and sum(map(text.count, b",[{")) > most:  # one comes before each value
        raise damaged(path, f"its JSON has over {most:,} values")
    if len(text) > MAX_CONFIG_BYTES and b"0" * _MAX_DIGITS in text.translate(_DIGITS_AS_ZEROS):
        raise damaged(path, f"its JSON has {_MAX_DIGITS:,} digits in a row")
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"its JSON is invalid ({error})") from error


def read_settings(file: Path) -> dict[str, Any]:
    """The object in a JSON file, or an empty one if there is no such file."""
    return read_json(file) if file.is_file() else {}


def read_json(path: Path, limit: int = _MAX_TOKENIZER_BYTES) -> dict[str, Any]:
    """The object in a model's JSON file of at most `limit` bytes."""
    return parse_json(_whole(path, limit), path, limit)


def read_json_list(path: Path, limit: int) -> list[Any]:
    value = _parse(_whole(path, limit), path, limit)
    if not isinstance(value, list):
        raise damaged(path, "its JSON is not a list")
    return value


def _whole(path: Path, limit: int) -> bytes:
    file = LocalFile(path)
    if file.size > limit:
        raise damaged(path, f"it has {file.size:,} bytes, and such a file has at most {limit:,}")
    return file.head(limit)
