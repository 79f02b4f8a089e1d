"""A folder of checksummed files, within a size limit. Whatever is wrong with one, it is a miss.

FOLDER/forwardpass-vN-IDENTITY/ holds the files of one model and its settings. A file appears whole
or not at all, so processes share the folder with no lock. Its date is its last use.
"""

import heapq
import os
import re
import time
import uuid
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from forwardpass.arrays import Bytes
from forwardpass.host import room_on_disk
from forwardpass.sizes import limit_from

FORMAT = 1
VARIABLE = "FORWARDPASS_DISK_CACHE_LIMIT"
DEFAULT_LIMIT = 10 * 10**9
SUBFOLDER = re.compile(r"forwardpass-v\d+-[0-9a-f]{32}")
NAME = re.compile(r"(\d{1,12})-[0-9a-f]{32}\.(\d+|state)")  # end position, digest, pool
_PARTIAL = re.compile(r"[0-9a-f]{32}\.partial")
_ABANDONED = 600 * 10**9  # nanoseconds since a partial file's last write
_CHECKSUM_BYTES = 4
_RECOUNT = 1.0  # seconds after which other processes may have added much
_COUNTING_SHARE = 0.02  # of the time, at most, for counting a large folder again
_HELD_AT_ONCE = 4096  # of the files to delete, so that memory doesn't grow with the folder
_CAREFULLY = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)


class Stored(NamedTuple):
    last_use: int  # in nanoseconds
    size: int
    path: str


def limit() -> int:
    return limit_from(VARIABLE, DEFAULT_LIMIT)


def stored_in(folder: Path) -> Iterator[Stored]:
    """Our files, of all models, and none of whatever else lies there."""
    for subfolder in _listing(folder):
        if not (SUBFOLDER.fullmatch(subfolder.name) and subfolder.is_dir(follow_symlinks=False)):
            continue
        for entry in _listing(subfolder.path):
            if NAME.fullmatch(entry.name) or _PARTIAL.fullmatch(entry.name):
                with suppress(OSError):
                    status = entry.stat(follow_symlinks=False)
                    yield Stored(status.st_mtime_ns, status.st_size, entry.path)


class PageFiles:
    def __init__(self, folder: Path, identity: str, limit: int) -> None:
        self.folder, self._own = folder, folder / f"forwardpass-v{FORMAT}-{identity}"
        self.limit = limit
        self._damaged: set[str] = set()  # in a folder from which they can't be deleted
        self._total, self._next_count = 0, 0.0

    def has(self, name: str) -> bool:
        return name not in self._damaged and os.path.lexists(self._path(name))

    def read(self, name: str) -> Bytes | None:
        """Any thread may. A file that fails is deleted, so that it gets written again."""
        with suppress(OSError), open(self._path(name), "rb", 0, opener=_existing) as file:
            status = os.fstat(file.fileno())
            if _is_ours(status) and status.st_size <= self.limit:
                checksum, data = file.read(_CHECKSUM_BYTES), np.fromfile(file, np.uint8)
                if checksum == self._checksum(name, data):
                    return data
        try:
            with suppress(FileNotFoundError):
                os.unlink(self._path(name))
        except OSError:
            self._damaged.add(name)
        return None

    def write(self, name: str, data: Bytes, keep: Collection[str]) -> bool:
        """False if it has no room but for that of the files to `keep`. Raises OSError."""
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        self._own.mkdir(0o700, exist_ok=True)
        if not self.make_room(_CHECKSUM_BYTES + len(data), keep):
            return False
        partial = self._path(f"{uuid.uuid4().hex}.partial")
        try:
            with open(partial, "xb", opener=_private) as file:
                file.write(self._checksum(name, data))
                file.write(data.data)
            os.replace(partial, self._path(name))
        finally:
            with suppress(OSError):
                os.unlink(partial)
        self._total += _CHECKSUM_BYTES + len(data)
        return True

    def touch(self, names: Sequence[str]) -> None:
        """The last of them will be the first to go: a prompt's start is of use without its end."""
        now = time.time_ns()
        for place, name in enumerate(names):
            with suppress(OSError):
                os.utime(self._path(name), ns=(now, now - 1000 * place))

    def make_room(self, size: int, keep: Collection[str] = ()) -> bool:
        """Deletes what was used least lately. A filling disk lowers the limit."""

        def spare() -> int:
            return min(self.limit - self._total, room_on_disk(self.folder))

        if size and size <= spare() and time.monotonic() < self._next_count:
            return True
        self._count()
        if (lacking := size - spare()) > 0:
            # And a little more, so as not to count them all for each new file.
            goal, kept = self._total - lacking - self._total // 20, set(map(self._path, keep))
            for file in _oldest_first(self.folder):
                if file.path not in kept and _deleted(file):
                    self._total -= file.size
                if self._total <= goal:
                    break
        return size <= spare()

    def _count(self) -> None:
        """It also deletes what killed writers left."""
        started, total = time.monotonic(), 0
        for file in stored_in(self.folder):
            is_partial = file.path.endswith(".partial")
            if not (is_partial and time.time_ns() - file.last_use > _ABANDONED and _deleted(file)):
                total += file.size
        pause = max(_RECOUNT, (time.monotonic() - started) / _COUNTING_SHARE)
        self._total, self._next_count = total, started + pause

    def _path(self, name: str) -> str:
        """No `Path`: that interns each name, and Python 3.12 never frees those."""
        return os.path.join(self._own, name)

    def _checksum(self, name: str, data: Bytes) -> bytes:
        """It covers the name, so a file that was renamed or moved fails too."""
        start = zlib.crc32(f"{self._own.name}/{name}/{len(data)}".encode())
        return zlib.crc32(data.data, start).to_bytes(_CHECKSUM_BYTES, "little")


def _oldest_first(folder: Path) -> Iterator[Stored]:
    files = heapq.nsmallest(_HELD_AT_ONCE, stored_in(folder))
    while files:
        yield from files
        later = (file for file in stored_in(folder) if file > files[-1])
        files = heapq.nsmallest(_HELD_AT_ONCE, later)


def _deleted(file: Stored) -> bool:
    with suppress(OSError):
        os.unlink(file.path)
        return True
    return False


def _existing(path: str, flags: int) -> int:
    return os.open(path, flags | _CAREFULLY)


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _is_ours(status: os.stat_result) -> bool:
    return not hasattr(os, "geteuid") or status.st_uid == os.geteuid()


def _listing(folder: str | Path) -> Iterator[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(folder) as entries:
        yield from entries
