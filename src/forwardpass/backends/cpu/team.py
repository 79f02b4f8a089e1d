"""The threads that run programs. They are Python threads, parked inside a native loop."""

import ctypes
import os
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from forwardpass.backends.cpu.allocation import allocate
from forwardpass.backends.cpu.kernels import dispatch
from forwardpass.backends.cpu.kernels.tile import round_up
from forwardpass.jit.isa import Isa
from forwardpass.jit.kernel import Argument, Compiled, to_word


def _yield_address() -> int:
    """The system call that offers this core to another thread."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class _Worker:
    def __init__(self, work: Compiled, arguments: Sequence[Argument]) -> None:
        self._alarm, self._stopping = threading.Lock(), False
        self._alarm.acquire()
        self._thread = threading.Thread(
            target=self._run, args=(work, arguments), name="forwardpass-worker", daemon=True
        )
        self._thread.start()

    def _run(self, work: Compiled, arguments: Sequence[Argument]) -> None:
        while self._alarm.acquire() and not self._stopping:
            work(*arguments, 0)

    def wake(self) -> None:
        """If it is still awake, it will look for work once more before it sleeps."""
        if self._alarm.locked():
            self._alarm.release()

    def stop(self) -> None:
        self._stopping = True
        self.wake()


def _stop(workers: list[_Worker]) -> None:
    for worker in workers:
        worker.stop()


class Team:
    """The thread that calls `run` is one of `threads`."""

    def __init__(self, threads: int, scratch_bytes: int, isa: Isa) -> None:
        self.scratch_bytes = round_up(scratch_bytes, 4096)
        self._work = dispatch.work.compile(isa)
        board, queues = allocate(8 * dispatch.BOARD_WORDS), min(threads, dispatch.MOST_QUEUES)
        scratch = np.split(allocate(threads * self.scratch_bytes, huge=True), threads)
        self._arguments: list[Sequence[Argument]] = [  # of each thread; they keep the memory alive
            (board, own, number * queues // threads, queues, _yield_address())
            for number, own in enumerate(scratch)
        ]
        self._own_words = [to_word(argument) for argument in self._arguments[0]]
        self._workers: list[_Worker] = []
        self._process = 0
        self.close = weakref.finalize(self, _stop, self._workers)

    def run(self, program: int) -> None:
        if self._process != os.getpid():  # the first step, or the first since a fork
            self._workers[:] = [_Worker(self._work, each) for each in self._arguments[1:]]
            self._process = os.getpid()
        for worker in self._workers:
            worker.wake()
        self._work(*self._own_words, program)


class SharedTeam:
    """One team for several runners, which take turns with it. It ends with the last of them."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # a hook may run another pass
        self._team: Team | None = None

    @contextmanager
    def turn(self, threads: int, scratch_bytes: int, isa: Isa) -> Iterator[Team]:
        with self._lock:
            if self._team is None or scratch_bytes > self._team.scratch_bytes:
                self._team = Team(threads, scratch_bytes, isa)
            yield self._team
