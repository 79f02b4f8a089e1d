"""The engine as its callers see it: submit a job, then wait for it.

There is no engine thread to hand each token over from. Whoever waits runs the steps, for every
job at once, and the other waiters sleep until a step ends.
"""

import atexit
import os
import threading
import weakref
from collections.abc import Callable
from functools import partial

from forwardpass.engine.drafting.speculator import Speculator
from forwardpass.engine.interrupts import uninterrupted
from forwardpass.engine.job import Job
from forwardpass.engine.opened import OpenModel
from forwardpass.engine.stats import Stats
from forwardpass.engine.stepper import Stepper
from forwardpass.errors import EngineError


class Engine:
    """Safe to use from several threads. `start.start_engine` makes one from a model."""

    def __init__(
        self, model: OpenModel, *, prefix_cache: bool = True, speculator: Speculator | None = None
    ) -> None:
        self.model = model
        self.context = model.capacity.context
        self.failure: EngineError | None = None  # if it is closed, or its last step failed
        self._stepper = Stepper(model, prefix_cache, speculator)
        self._closing: EngineError | None = None  # why it takes no more jobs
        self._closed = False
        self._make_locks()
        _engines.add(self)

    def _make_locks(self) -> None:
        # Never held for long. Reentrant, as the garbage collector may cancel a job at any time.
        self._lock = threading.RLock()
        self._turn_ended = threading.Condition(self._lock)
        self._driver: int | None = None  # the thread whose turn it is to use the stepper
        self._unattended: set[Job] = set()
        self._thread: threading.Thread | None = None

    def submit(self, job: Job) -> Job:
        """Queues the job. It makes progress only while some job is waited for."""
        self.model.check(job)
        with self._lock:
            if self._closing:
                _leave_if_exiting()
                raise EngineError(str(self._closing))
            self._stepper.arrivals.append(job)
        return job

    def wait(self, job: Job, until: Callable[[], object] | None = None) -> None:
        """Returns when the job is done, or `until()` is true after a step.

        Raises the job's error. Ctrl-C cancels the job.
        """
        if self._driver == threading.get_ident():
            raise EngineError("A hook or callback can't wait for the engine that is calling it.")
        try:
            self._drive(lambda: job.done or (until is not None and until()))
        except BaseException:
            self._end_turn()  # in case that is the very thing that was interrupted
            self.cancel(job)
            raise
        if job.done and job.error:
            _leave_if_exiting()
            raise job.error

    def run_in_background(self, job: Job) -> None:
        """Has a thread wait for the job, for a caller that can't block."""
        with self._lock:
            self._unattended.add(job)
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._attend, name="forwardpass engine", daemon=True
                )
                self._thread.start()

    def cancel(self, job: Job) -> None:
        """Ends the job without an error, by the end of the step under way. Never waits for it."""
        if not job.done and not job.cancelled:
            job.cancelled = True
            self._stepper.cancellations.append(job)
            uninterrupted(self._tidy)

    def stats(self) -> Stats:
        return self._stepper.stats()

    def close(self) -> None:
        """Fails the unfinished jobs, after the step under way, and frees the model."""
        with self._lock:
            self._closing = self._closing or EngineError("The model is closed; load it again.")
        if self._driver != threading.get_ident():  # or else this thread will tidy up in a moment
            self._drive(lambda: self._closed and not self._driver)

    def _drive(self, ready: Callable[[], object]) -> None:
        while not ready():
            if not uninterrupted(self._step):
                with self._lock:
                    if self._driver and not ready():
                        self._turn_ended.wait()

    def _step(self) -> bool:
        """Whether it was this thread's turn."""
        stepped = self._take_turn(step=True)
        self._tidy()
        return stepped

    def _tidy(self) -> bool:
        """Sees to what other threads asked for while the turn was taken."""
        while self._stepper.cancellations or (self._closing and not self._closed):
            if not self._take_turn(step=False):
                return False
        return True

    def _take_turn(self, step: bool) -> bool:
        with self._lock:
            if self._driver:
                return False
            self._driver = threading.get_ident()
        try:
            self._work(step)
        except Exception as error:
            self.failure = EngineError(f"The engine failed in a step: {error!r}")
            self.failure.__cause__ = error
            self._stepper.abandon(self.failure)
        except BaseException:  # a second Ctrl-C, or another signal's handler
            self._stepper.abandon(EngineError("The engine was interrupted; try again."))
            raise
        finally:
            self._end_turn()
        return True

    def _end_turn(self) -> None:
        with self._lock:
            if self._driver == threading.get_ident():
                self._driver = None
                self._turn_ended.notify_all()

    def _work(self, step: bool) -> None:
        stepper = self._stepper
        if not self._closing:
            stepper.take_mail()
            if step and stepper.step():
                self.failure = None
            return
        self.failure = self._closing
        stepper.abandon(self._closing)
        if not self._closed:
            self._closed = True
            stepper.close()

    def _attend(self) -> None:
        while True:
            with self._lock:
                self._unattended = {job for job in self._unattended if not job.done}
                if not self._unattended:
                    self._thread = None
                    return
                job = next(iter(self._unattended))
            self._drive(partial(getattr, job, "done"))

    def _after_fork(self) -> None:
        """The child has only the thread that forked, and the jobs are the parent's."""
        if self._driver:
            self._closing = EngineError("The process forked during a step; load the model again.")
            self._closed = True  # the runner is in no state to be touched
        self._make_locks()
        for job in [*self._stepper.jobs, *self._stepper.arrivals]:
            job.on_done = None
        self._stepper.abandon(EngineError("The request belongs to the parent process."))


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()
_exiting = threading.Event()


def _leave_if_exiting() -> None:
    """A daemon thread whose request the exit cuts short should end without a traceback."""
    if _exiting.is_set() and threading.current_thread().daemon:
        raise SystemExit


@atexit.register
def _close_all() -> None:
    """No step may still be running when the interpreter frees its buffers."""
    _exiting.set()
    for engine in list(_engines):
        engine.close()


def _after_fork() -> None:
    for engine in _engines:
        engine._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
