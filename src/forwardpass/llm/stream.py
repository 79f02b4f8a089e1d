"""Hands a job's work to its caller: deltas as a stream, blocking or async, or all as a future."""

from __future__ import annotations

import contextlib
from collections import deque
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Self

from forwardpass.engine.engine import Engine
from forwardpass.engine.job import Job
from forwardpass.llm.results import Completion, Delta

if TYPE_CHECKING:
    import asyncio  # slow to import, and only an async reader needs it


def run_for(future: Future[Any], engine: Engine, job: Job) -> None:
    """Runs the job in the background, unless the future is cancelled."""
    # A future keeps its callbacks, so one that named it would be left to the garbage collector.
    future.add_done_callback(lambda done: engine.cancel(job) if done.cancelled() else None)
    engine.run_in_background(job)


class Mailbox:
    """Holds deltas, then an error or None for the end. Only the length of the answer bounds it, so
    a slow reader never stalls the engine.
    """

    def __init__(self) -> None:
        self.items: deque[Delta | Exception | None] = deque()
        self._waiter: asyncio.Future[None] | None = None

    def put(self, item: Delta | Exception | None) -> None:
        self.items.append(item)
        if (waiter := self._waiter) is not None:
            with contextlib.suppress(RuntimeError):  # the reader's event loop is closed
                waiter.get_loop().call_soon_threadsafe(_wake, waiter)

    async def wait(self) -> None:
        import asyncio

        while not self.items:
            self._waiter = waiter = asyncio.get_running_loop().create_future()
            try:
                if not self.items:  # one that came just now has found no waiter to wake
                    await waiter
            finally:
                self._waiter = None


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


class Stream:
    """The deltas of a running request, for `for` or `async for`.

    Closing it, leaving its `with` block, dropping it or interrupting a read cancels the request.
    """

    def __init__(self, mailbox: Mailbox, engine: Engine, job: Job) -> None:
        self._mailbox = mailbox
        self._engine = engine
        self._job = job
        self._in_background = False
        self._closed = False
        self.completions: list[Completion] = []  # of the choices whose last delta has been read

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> Delta:
        items = self._mailbox.items
        try:
            if not items and not self._closed:
                self._engine.wait(self._job, until=lambda: items)
            return self._take(StopIteration)
        except BaseException:
            self.close()
            raise

    async def __anext__(self) -> Delta:
        try:
            if not self._in_background:
                self._in_background = True
                self._engine.run_in_background(self._job)
            if not self._closed:
                await self._mailbox.wait()
            return self._take(StopAsyncIteration)
        except BaseException:
            self.close()
            raise

    def _take(self, end: type[Exception]) -> Delta:
        item = None if self._closed else self._mailbox.items.popleft()
        if not isinstance(item, Delta):
            raise item or end
        if item.completion:
            self.completions.append(item.completion)
            self.completions.sort(key=lambda completion: completion.index)
        return item

    def close(self) -> None:
        self._closed = True
        self._engine.cancel(self._job)

    async def aclose(self) -> None:
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()
