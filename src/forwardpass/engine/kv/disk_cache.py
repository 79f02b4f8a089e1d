"""The prefix cache's lower tier: pages and recurrent states in files, which outlive the process.

A file is named after a hash of all the tokens up to its end, so prompts that start alike share
files, and a conversation's next turn writes only its new pages. There is no index to go stale:
a prompt asks for the names that it could use, so its cost doesn't grow with the folder.
"""

import hashlib
import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forwardpass.backends.step import PAGE_SIZE, SLOTS, Runner, StateLayout
from forwardpass.engine.kv.page_files import VARIABLE, PageFiles
from forwardpass.engine.kv.pasts import Memory, Past, first_pages, pages_for

log = logging.getLogger("forwardpass")

WORTH_A_FILE = 16  # tokens
_READERS = 4

Keys = NDArray[np.int64]
Stem = Callable[[int], str]  # from a position to the name of the tokens before it


class DiskSettings(NamedTuple):
    folder: Path
    limit: int  # in bytes, for all the models that share it
    adapters: Mapping[str, str]  # by name, the stamp of each one's files and scale


class _Part(NamedTuple):
    """A page of a past, or its recurrent state."""

    name: str
    pool: int
    number: int  # its place in the pool's table

    def page_in(self, past: Past) -> int:
        return past.state if self.pool == SLOTS else past.tables[self.pool][self.number]


class DiskCache:
    def __init__(
        self, settings: DiskSettings, identity: str, runner: Runner, layout: StateLayout
    ) -> None:
        self._files = PageFiles(settings.folder, identity, settings.limit)
        self._runner, self._layout, self._adapters = runner, layout, settings.adapters
        self._has_warned = False
        self.after_fork()

    def after_fork(self) -> None:
        self._lock = threading.RLock()  # for the next two, and held while a page is copied
        self._unsaved: dict[Past, tuple[str | None, Keys]] = {}  # oldest first
        self._writer: threading.Thread | None = None

    # Reading is part of admitting a sequence.

    def load(
        self,
        adapter: str | None,
        keys: Keys,
        known: Past,
        memory: Memory,
        evict: Callable[[], bool],
    ) -> Past | None:
        """The longest past of a start of `keys`, if it is well longer than the `known` one."""
        if len(keys) < known.length + WORTH_A_FILE or not self._files.limit:
            return None
        while parts := self._longest(adapter, keys, known.length + WORTH_A_FILE):
            length, wanted = parts
            if (past := memory.blank(length, known, evict)) is None:
                return None
            shared = known.length // PAGE_SIZE
            new = [part for part in wanted if part.pool == SLOTS or part.number >= shared]
            if self._fill(past, new):
                self._files.touch([part.name for part in wanted])
                return past
            memory.release(past)  # the damaged files are gone now, so a shorter one comes next
        return None

    def _longest(
        self, adapter: str | None, keys: Keys, least: int
    ) -> tuple[int, list[_Part]] | None:
        stem, has = self._stem(adapter, keys), self._files.has
        for end in range(self._reach(stem, len(keys)), least - 1, -1):
            if all(has(part.name) for part in self._parts(stem, end, backwards=True)):
                return end, list(self._parts(stem, end))
        return None

    def _reach(self, stem: Stem, length: int) -> int:
        """A pool with no window needs all its pages, so no past goes beyond the first it lacks."""
        whole = [index for index, pool in enumerate(self._layout.pools) if not pool.window]
        for end in range(PAGE_SIZE, length + 1, PAGE_SIZE) if whole else ():
            if not self._files.has(f"{stem(end)}.{whole[0]}"):
                return end - 1
        return length

    def _fill(self, past: Past, parts: list[_Part]) -> bool:
        def read(part: _Part) -> bool:
            if (data := self._files.read(part.name)) is not None:
                self._runner.write_page(part.pool, part.page_in(past), data)
            return data is not None

        with ThreadPoolExecutor(_READERS) as readers:
            return False not in list(readers.map(read, parts))

    # Writing happens on a thread of its own, which reads the pages where they lie.

    def save(self, adapter: str | None, keys: Keys, past: Past) -> None:
        """Only queues it. The caller must hold the past, and `forget` it before letting go."""
        if len(keys) < WORTH_A_FILE or not self._files.limit:
            return
        with self._lock, suppress(RuntimeError):  # no thread starts once Python is exiting
            if self._writer is None:
                # Not a daemon: a process that exits at once still leaves its last prompt.
                writer = threading.Thread(target=self._write_all, name="forwardpass disk cache")
                writer.daemon = False
                writer.start()
                self._writer = writer
            self._unsaved[past] = adapter, keys

    def is_saving(self, past: Past) -> bool:
        return past in self._unsaved

    def forget(self, past: Past | None = None) -> None:
        """From now on, none of its pages is read. By default, none of any past."""
        with self._lock:
            for each in [past] if past else list(self._unsaved):
                self._unsaved.pop(each, None)

    def flush(self) -> None:
        if (writer := self._writer) and writer is not threading.current_thread():
            writer.join()
        if self._files.limit:
            with suppress(OSError):
                self._files.make_room(0)  # other processes may have written meanwhile

    def _write_all(self) -> None:
        while True:
            with self._lock:
                if not self._unsaved:
                    self._writer = None
                    return
                past, (adapter, keys) = next(iter(self._unsaved.items()))
            try:
                self._write(adapter, keys, past)
            except Exception as error:  # a full disk, say: no request depends on it
                self._warn(getattr(error, "strerror", None) or repr(error))
            self.forget(past)

    def _write(self, adapter: str | None, keys: Keys, past: Past) -> None:
        parts = list(self._parts(self._stem(adapter, keys), len(keys)))
        names = [part.name for part in parts]
        for part in (part for part in parts if not self._files.has(part.name)):
            with self._lock:
                if past not in self._unsaved:
                    break
                data = self._runner.read_page(part.pool, part.page_in(past))
            if not self._files.write(part.name, data, keep=names):
                self._warn(f"the disk is nearly full, or {VARIABLE} is too low")
                break
        self._files.touch(names)

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                f"Cannot write all of a prompt to the disk cache in {self._files.folder} "
                f"({cause}); the rest will be computed again."
            )

    # Names.

    def _stem(self, adapter: str | None, keys: Keys) -> Stem:
        running = hashlib.sha256(f"{self._adapters[adapter] if adapter else ''}:".encode())
        at_pages = []
        for start in range(0, len(keys) + 1, PAGE_SIZE):
            at_pages.append(running.copy())
            running.update(keys[start : start + PAGE_SIZE].tobytes())

        def stem(end: int) -> str:
            digest = at_pages[end // PAGE_SIZE].copy()
            digest.update(keys[end - end % PAGE_SIZE : end].tobytes())
            return f"{end}-{digest.hexdigest()[:32]}"

        return stem

    def _parts(self, stem: Stem, end: int, backwards: bool = False) -> Iterator[_Part]:
        """All that it takes to go on from position `end`."""
        firsts = first_pages([pool.window for pool in self._layout.pools], end)
        numbers = range(min(firsts, default=end), pages_for(end))
        if self._layout.state_bytes:
            yield _Part(f"{stem(end)}.state", SLOTS, 0)
        for number in reversed(numbers) if backwards else numbers:
            name = stem(min((number + 1) * PAGE_SIZE, end))
            for pool, first in enumerate(firsts):
                if number >= first:
                    yield _Part(f"{name}.{pool}", pool, number)
