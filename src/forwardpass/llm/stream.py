"""Hands a request's deltas from the engine's thread to a reader, blocking or async."""

import asyncio
import contextlib
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Self

from forwardpass.llm.results import Completion, Delta


class Mailbox:
    """Holds deltas, then an error or None for the end. It has no bound but the context's, so a
    slow reader never stalls the engine.
    """

    def __init__(self) -> None:
        self.items: SimpleQueue[Delta | BaseException | None] = SimpleQueue()
        self.waiter: asyncio.Future[None] | None = None

    def put(self, item: Delta | BaseException | None) -> None:
        self.items.put(item)
        if (waiter := self.waiter) is not None:
            with contextlib.suppress(RuntimeError):  # the reader's event loop is closed
                waiter.get_loop().call_soon_threadsafe(_wake, waiter)

    async def get(self) -> Delta | BaseException | None:
        while True:
            # Leave the waiter before looking, so that an item put in between still wakes it.
            self.waiter = waiter = asyncio.get_running_loop().create_future()
            try:
                with contextlib.suppress(Empty):
                    return self.items.get_nowait()
                await waiter
            finally:
                self.waiter = None


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


class Stream:
    """The deltas of a running request, for `for` or `async for`.

    Closing it, leaving its `with` block, dropping it or interrupting a read cancels the request.
    """

    def __init__(self, mailbox: Mailbox, cancel: Callable[[], object]) -> None:
        self._mailbox = mailbox
        self._cancel = cancel
        self._closed = False
        self.completions: list[Completion] = []  # of the choices whose last delta has been read

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> Delta:
        try:
            return self._unpack(None if self._closed else self._mailbox.items.get(), StopIteration)
        except BaseException:
            self.close()
            raise

    async def __anext__(self) -> Delta:
        try:
            item = None if self._closed else await self._mailbox.get()
            return self._unpack(item, StopAsyncIteration)
        except BaseException:
            self.close()
            raise

    def _unpack(self, item: Delta | BaseException | None, end: type[Exception]) -> Delta:
        if not isinstance(item, Delta):
            raise item or end
        if item.completion:
            self.completions.append(item.completion)
            self.completions.sort(key=lambda completion: completion.index)
        return item

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._cancel()
            self._mailbox.put(None)  # for a reader that waits in another thread

    async def aclose(self) -> None:
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()
