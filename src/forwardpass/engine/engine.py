"""The engine as its callers see it: submit a job, then wait for it.

There is no engine thread to hand each token over from. Whoever waits runs the steps, for every
job at once, and the other waiters sleep until a step ends.
"""

import atexit
import os
import threading
import weakref
from collections.abc import Callable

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
        self.failure: EngineError | None = None  # why it takes no more jobs: broken or closed
        self._stepper = Stepper(model, prefix_cache, speculator)
        self._closed = False
        self._make_locks()
        _engines.add(self)

    def submit(self, job: Job) -> Job:
        """Queues the job. It makes progress only while some job is waited for."""
        self.model.check(job)
        with self._changed:
            if self.failure:
                raise EngineError(str(self.failure))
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
            self.cancel(job)
            raise
        if job.done and job.error:
            raise job.error

    def run_in_background(self, job: Job) -> None:
        """Has a thread wait for the job, for a caller that can't block."""
        with self._changed:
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
        with self._changed:
            self.failure = self.failure or EngineError("The model is closed; load it again.")
        if self._driver != threading.get_ident():  # or else this thread will tidy up in a moment
            self._drive(lambda: self._closed)

    def _drive(self, ready: Callable[[], object]) -> None:
        while not ready():
            if not uninterrupted(self._step):
                with self._changed:
                    if self._turn.locked() and not ready():
                        self._changed.wait()

    def _step(self) -> bool:
        """Whether it was this thread's turn."""
        stepped = self._take_turn(step=True)
        self._tidy()
        return stepped

    def _tidy(self) -> bool:
        """Sees to what other threads asked for while the turn was taken."""
        while self._stepper.cancellations or (self.failure and not self._closed):
            if not self._take_turn(step=False):
                return False
        return True

    def _take_turn(self, step: bool) -> bool:
        stepper = self._stepper
        if not self._turn.acquire(blocking=False):
            return False
        try:
            self._driver = threading.get_ident()
            if self.failure:
                self._shut_down(self.failure)
            else:
                stepper.take_mail()
                if step:
                    stepper.step()
        except Exception as error:
            with self._changed:
                self.failure = EngineError(f"The engine failed ({error!r}); load the model again.")
            self.failure.__cause__ = error
        except BaseException:  # a second Ctrl-C, or another signal's handler
            stepper.abandon(EngineError("The engine was interrupted; send the request again."))
            raise
        finally:
            self._driver = None
            self._turn.release()
            with self._changed:
                self._changed.notify_all()
        return True

    def _shut_down(self, reason: EngineError) -> None:
        self._stepper.abandon(reason)
        if not self._closed:
            self._closed = True
            self._stepper.close()

    def _attend(self) -> None:
        while True:
            with self._changed:
                self._unattended = {job for job in self._unattended if not job.done}
                if not self._unattended:
                    self._thread = None
                    return
                job = next(iter(self._unattended))
            self._drive(lambda job=job: job.done)  # type: ignore[misc]

    def _make_locks(self) -> None:
        self._turn = threading.Lock()  # held for a step
        self._driver: int | None = None  # the thread that holds it
        self._changed = threading.Condition()
        self._unattended: set[Job] = set()
        self._thread: threading.Thread | None = None

    def _after_fork(self) -> None:
        """The child has only the thread that forked, and the jobs are the parent's."""
        if self._turn.locked():
            self.failure = EngineError("The process forked during a step; load the model again.")
            self._closed = True  # the runner is in no state to be touched
        self._make_locks()
        for job in [*self._stepper.jobs, *self._stepper.arrivals]:
            job.on_done = None
        self._stepper.abandon(EngineError("The request belongs to the parent process."))


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """No step may still be running when the interpreter frees its buffers."""
    for engine in list(_engines):
        engine.close()


def _after_fork() -> None:
    for engine in _engines:
        engine._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
