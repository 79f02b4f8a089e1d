"""The folder of packed weights. An entry is KEY.bin, which is never changed, and its seal.

The seal, KEY.json, is written once the weights have reached the disk, and holds their file's stamp.
So a file that a kill, a power cut or another program has spoiled has no seal that fits. The seal's
own date is the entry's last use.
"""

from __future__ import annotations

import errno
import json
import logging
import os
import re
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from forwardpass.backends.cpu.mapped.file import MappedFile
from forwardpass.checkpoint.tensor import Origin
from forwardpass.host import cache_dir, room_on_disk
from forwardpass.sizes import limit_from, show_size
from forwardpass.stamps import file_stamp

if TYPE_CHECKING:
    from filelock import BaseFileLock

log = logging.getLogger("forwardpass")

VARIABLE = "FORWARDPASS_PACKED_LIMIT"
DEFAULT_LIMIT = 32 * 10**9
_PATIENCE = 60  # seconds to wait for another writer whose file has stopped growing
_KEY = re.compile(r"v\d+-[0-9a-f]{32}(?=\.(bin|json|lock)$)")
_unsound: dict[Path, OSError] = {}  # folders whose disk took a file, and then failed to store it


def folder() -> Path:
    return cache_dir() / "packed"


def limit() -> int:
    """0 if the cache is turned off."""
    return limit_from(VARIABLE, DEFAULT_LIMIT)


@dataclass(frozen=True)
class Entry:
    key: str

    def file(self, suffix: str) -> Path:
        return folder() / f"{self.key}.{suffix}"

    def files(self) -> list[Path]:
        return [file for file in map(self.file, ("json", "bin", "lock")) if file.is_file()]

    def seal(self) -> dict[str, Any]:
        """Empty if it has none that can be read."""
        with suppress(OSError, ValueError), self.file("json").open("rb") as file:
            if isinstance(seal := json.loads(file.read(1 << 16)), dict):
                return seal
        return {}

    @property
    def size(self) -> int:
        return status.st_size if (status := _status(self.file("bin"))) else 0

    @property
    def last_use(self) -> float:
        status = _status(self.file("json")) or _status(self.file("bin"))
        return status.st_mtime if status else 0

    def open(self, size: int) -> MappedFile | None:
        try:
            mapped = MappedFile(self.file("bin"))
        except (OSError, ValueError):  # the second, if it is empty
            return None
        with mapped.held() as is_whole:
            is_sealed = self.seal().get("stamp") == file_stamp(mapped.status)
        if not (is_whole and is_sealed and len(mapped.bytes) == size):
            return None
        with suppress(OSError):
            os.utime(self.file("json"))
        return mapped

    def remove(self) -> None:
        """A process that has it mapped goes on with it."""
        for file in self.files():
            with suppress(OSError):
                file.unlink()

    def lock(self) -> BaseFileLock:
        """Its writer holds it until it is sealed. The system frees a killed one's."""
        from filelock import FileLock

        return FileLock(self.file("lock"), thread_local=False)


def entries() -> list[Entry]:
    """Least lately used first."""
    names = os.listdir(folder()) if os.access(folder(), os.R_OK) and folder().is_dir() else []
    keys = {found[0] for name in names if (found := _KEY.match(name))}
    return sorted(map(Entry, keys), key=lambda entry: entry.last_use)


def make(
    entry: Entry, origin: Origin, size: int, write: Callable[[BinaryIO], None], *, needed: bool
) -> MappedFile:
    """Raises OSError if there is no room. `needed` weights may exceed the default limit."""
    if error := _unsound.get(folder()):
        raise error
    folder().mkdir(parents=True, exist_ok=True)
    with ExitStack() as writing:
        writing.callback(_wait_for_turn(entry, origin).release)
        if mapped := entry.open(size):
            return mapped
        for suffix in ("json", "bin"):
            entry.file(suffix).unlink(missing_ok=True)
        writing.callback(lambda: None if entry.seal() else entry.remove())
        _make_room(entry, origin, size, needed)
        path = entry.file("bin")
        # Appending leaves no holes, so if the file is cut short meanwhile, its size shows it.
        with open(path, "ab", opener=_new_private_file) as file:
            write(file)
            written = os.fstat(file.fileno())
        mapped = MappedFile(path)
        if len(mapped.bytes) != size or not os.path.samestat(written, mapped.status):
            raise OSError(errno.EBUSY, "another program changed the file")
        log.info(
            f"Wrote {show_size(size)} of packed weights to {path}, for quicker starts; "
            f"{VARIABLE}=0 turns this off."
        )
        # Waiting for the disk delays no answer, only the exit.
        arguments = (entry, origin, mapped, writing.pop_all())
        threading.Thread(
            target=_seal, args=arguments, name="forwardpass seal", daemon=False
        ).start()
        return mapped


def _new_private_file(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_EXCL, 0o600)


def _wait_for_turn(entry: Entry, origin: Origin) -> BaseFileLock:
    """Processes that start together write the weights once."""
    lock, size, idle = entry.lock(), 0, 0
    while not _took(lock, seconds=1):
        if not (size or idle):
            log.info(f"Waiting for an earlier load of {origin.name} to store its packed weights.")
        size, idle = entry.size, idle + 1 if entry.size == size else 1
        if idle > _PATIENCE:
            raise OSError(errno.EBUSY, "another process has stalled while writing there")
    return lock


def _took(lock: BaseFileLock, seconds: float) -> bool:
    try:
        lock.acquire(seconds)
    except TimeoutError:
        return False
    return True


def _make_room(new: Entry, origin: Origin, size: int, needed: bool) -> None:
    most = limit()
    if size > most and (os.environ.get(VARIABLE) or not needed):
        raise OSError(errno.EFBIG, f"they take {show_size(size)}, which is over {VARIABLE}")
    kept: list[Entry] = []
    for other in entries():
        if other != new and _took(lock := other.lock(), seconds=0):
            if _is_of_use(other, origin):
                kept.append(other)
            else:
                other.remove()
            lock.release()
    held = sum(other.size for other in entries())
    if size > (room := room_on_disk(folder())) + sum(other.size for other in kept):
        raise OSError(errno.ENOSPC, f"the disk has no room for {show_size(size)}")
    while kept and size + sum(other.size for other in entries()) > min(most, held + room):
        kept.pop(0).remove()


def _is_of_use(entry: Entry, newest: Origin) -> bool:
    """Not if its writer was killed, or its model has been deleted or changed."""
    seal = entry.seal()
    if seal.get("source") == str(newest.path):
        return seal.get("source_stamp") == newest.stamp
    return os.path.exists(str(seal.get("source", "")))


def _seal(entry: Entry, origin: Origin, mapped: MappedFile, writing: ExitStack) -> None:
    seal = {"name": origin.name, "source": str(origin.path), "source_stamp": origin.stamp}
    with writing, suppress(OSError):
        with mapped.path.open("r+b" if sys.platform == "win32" else "rb") as file:
            try:
                os.fsync(file.fileno())
            except OSError as error:
                # What the system drops from memory could not be read back.
                _unsound[folder()], mapped.is_lost = error, True
                raise
        with open(entry.file("json"), "w", opener=_new_private_file) as sealed:
            json.dump(seal | {"stamp": file_stamp(mapped.status)}, sealed)


def _status(path: Path) -> os.stat_result | None:
    with suppress(OSError):
        return path.stat()
    return None
