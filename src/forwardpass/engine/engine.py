"""The engine: submit a job, then wait for it while steps of the model run.

There is no engine thread to hand each token over from. Whoever waits runs the steps, for every
job at once, and the other waiters sleep until a step ends.
"""

from __future__ import annotations

import atexit
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from forwardpass.arrays import Floats
from forwardpass.backends.ops import LOGITS
from forwardpass.backends.step import Span
from forwardpass.engine.drafting.speculator import Speculator
from forwardpass.engine.job import Job, Plan, Sequence
from forwardpass.engine.opened import OpenModel
from forwardpass.engine.pictures.rows import in_slices
from forwardpass.engine.scheduler import Scheduler
from forwardpass.engine.stats import Stats
from forwardpass.engine.turns import Baton, Turn
from forwardpass.errors import ContextError, EngineError, ForwardPassError, RequestError

if TYPE_CHECKING:
    from forwardpass.engine.drafting.head import HeadGuesser
    from forwardpass.engine.pictures.encoder import PictureEncoder


class Engine:
    """Safe to use from several threads. `start.start_engine` makes one from a model."""

    def __init__(
        self,
        model: OpenModel,
        *,
        prefix_cache: bool = True,
        speculator: Speculator | None = None,
        head: HeadGuesser | None = None,
    ) -> None:
        self.model = model
        self.context = model.capacity.context
        self.failure: EngineError | None = None  # if it is closed, or its last step failed
        self._speculator, self.head = speculator, head  # which guesses for it, from states
        self._prefix_cache = prefix_cache
        self._totals = Stats()
        self._scheduler = Scheduler(model, prefix_cache, speculator, self._totals)
        # The mail, which any thread may add to.
        self._arrivals: deque[Job] = deque()
        self._cancellations: deque[Job] = deque()
        self._closing: EngineError | None = None  # why it takes no more jobs
        self._closed = False
        self._make_locks()
        _engines.add(self)

    def _make_locks(self) -> None:
        self._baton = Baton()
        self._lock = threading.RLock()  # for `_closing` and the next two; never held for long
        self._unattended: set[Job] = set()
        self._thread: threading.Thread | None = None

    def check_prompt(self, prompt: list[int], *, may_shift: bool = False) -> None:
        """Refuses what would harm a step: kernels check no bounds, and steps are shared."""
        size, context = self.model.vocab_size, self.context
        if not len(prompt):
            raise RequestError("The prompt is empty; give at least one token.", "prompt")
        for token in (min(prompt), max(prompt)):
            if not 0 <= token < size:
                message = f"Token id {token} is out of range; use 0 to {size - 1}."
                raise RequestError(message, "prompt")
        if len(prompt) > context and not may_shift:
            raise ContextError(
                f"The prompt has {len(prompt)} tokens but the context holds {context}; "
                "shorten it, or raise `context` if the model allows.",
                "prompt",
                context,
                len(prompt),
            )
        if may_shift and context < 4:
            raise RequestError("A context under 4 tokens can't shift; raise `context`.", "overflow")

    def submit(self, job: Job) -> Job:
        """Queues the job. It makes progress only while some job is waited for."""
        self.check_prompt(job.prompt, may_shift=job.overflow == "shift")
        if job.on_prompt_logits:  # which needs all of the prompt
            self.check_prompt(job.prompt)
        if job.adapter is not None and job.adapter not in self.model.adapters:
            raise RequestError(f"No adapter named {job.adapter!r} is loaded.", "lora")
        if unknown := job.hooks.keys() - self.model.taps.keys():
            raise RequestError(f"The model has no tap named {min(unknown)!r}.", "hooks")
        with self._lock:
            if self._closing:
                _leave_if_exiting()
                raise EngineError(str(self._closing))
            self._arrivals.append(job)
        return job

    def wait(self, job: Job, until: Callable[[], object] | None = None) -> None:
        """Returns when the job is done, or `until()` is true after a step.

        Raises the job's error. Ctrl-C cancels the job.
        """
        if self._baton.is_mine:
            raise EngineError("A hook or callback can't wait for the engine that is calling it.")

        def ready() -> object:
            return job.done or (until is not None and until())

        try:
            while not ready():
                with Turn(self._baton, self._fail) as is_mine:
                    if is_mine:
                        self._step()
                self._tidy()
                self._baton.wait(unless=ready)
        except BaseException:
            self._baton.drop()  # in case that is the very thing that was interrupted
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
            self._cancellations.append(job)
        self._tidy()

    def stats(self) -> Stats:
        stats = self._scheduler.stats()
        stats.waiting += len(self._arrivals)
        return stats

    def close(self) -> None:
        """Fails the unfinished jobs, after the step under way, and frees the model."""
        with self._lock:
            self._closing = self._closing or EngineError("The model is closed; load it again.")
        # Within a turn of its own, this thread will tidy up in a moment.
        while not self._baton.is_mine and (self._baton.holder or not self._closed):
            self._tidy()
            self._baton.wait(unless=lambda: False)

    def _step(self) -> None:
        """Schedules some rows of some sequences, runs them, and samples from their logits."""
        self._read_mail()
        scheduler = self._scheduler
        if self.model.tower:
            self._look(self.model.tower)
        if not (plan := scheduler.plan()):
            return
        for (sequence, span), logits in zip(plan, self._run(plan), strict=True):
            if sequence.scoring:
                sequence.score(span.start, logits)
                logits = logits[-1:]
            draft = list(span.tokens[len(sequence.tokens) - span.start :])
            choices = scheduler.record(sequence, span)
            for choice in choices:
                if not choice.job.done:  # or else another of its choices has failed
                    own = logits.copy() if len(choices) > 1 else logits
                    added = choice.extend(own, draft, self.context)
                    scheduler.settle(choice, added, draft)
        self.failure = None

    def _look(self, tower: PictureEncoder) -> None:
        """Gives sequences the rows of their next pictures, after a spell of work on those."""
        scheduler = self._scheduler
        seeing = {s: scheduler.next_views(s) for s in scheduler.running if s.views}
        for sequence, views in seeing.items():
            sequence.encoded = tower.find(views, sequence.encoded)
        wanted = {s: v for s in seeing for v in reversed(seeing[s]) if v.key not in s.encoded}
        try:
            tower.work(list(wanted.values()), scheduler.tower_seconds() if wanted else 0)
        except ForwardPassError as error:  # it can't be loaded, which is no matter to the others
            for sequence in wanted:
                sequence.job.error = error
                scheduler.end(sequence.job)
        for sequence in wanted:
            sequence.encoded = tower.find(seeing[sequence], sequence.encoded)

    def _run(self, plan: Plan) -> list[Floats]:
        """One pass of the model. Gives each span its logits, [outputs, vocabulary]."""
        spans = [span for _, span in plan]
        hooks = plan[0][0].job.hooks_for(spans[0])  # a hooked sequence has the step to itself
        if spans[0].outputs > self.model.capacity.outputs:  # and so has a picture's block
            return [self._score_block(*plan[0])]
        if self.head:
            self.head.ask(plan)
        started = time.perf_counter()
        results = self.model.runner.run(spans, hooks)
        self._scheduler.observe(spans, time.perf_counter() - started)
        if self.head:
            self.head.keep(plan, results)
        logits, shares, start = results[LOGITS], [], 0
        for span in spans:
            shares.append(logits[start : start + span.outputs])
            start += span.outputs
        return shares

    def _score_block(self, sequence: Sequence, span: Span) -> Floats:
        """Its rows must run together, but are more than a pass has logits for."""
        run, hooks_for = self.model.runner.run, sequence.job.hooks_for
        run([replace(span, outputs=0)], hooks_for(span))
        slices = in_slices(span, self.model.capacity.outputs)
        return np.vstack([run([each], hooks_for(each))[LOGITS].copy() for each in slices])

    def _read_mail(self) -> None:
        """Queues the jobs that have arrived and ends those that were cancelled, or closes."""
        if self._closing:
            self.failure = self._closing
            if self.model.disk:
                self.model.disk.flush()
            self._abandon(self._closing)
            if not self._closed:
                self._closed = True
                self.model.runner.close()
                if self.model.tower:
                    self.model.tower.close()
                if self._speculator:
                    self._speculator.close()
            return
        while self._arrivals:
            self._scheduler.add(self._arrivals[0])
            self._arrivals.popleft()  # only now, so that an interruption can't lose it
        while self._cancellations and not self._arrivals:
            self._scheduler.end(self._cancellations.popleft())

    def _tidy(self) -> None:
        """Sees to the mail that can't wait for a step. If the turn is taken, its holder will."""
        while self._cancellations or (self._closing and not self._closed):
            with Turn(self._baton, self._fail) as is_mine:
                if not is_mine:
                    return
                self._read_mail()

    def _fail(self, error: BaseException) -> None:
        if isinstance(error, Exception):
            self.failure = EngineError(f"The engine failed in a step: {error!r}")
            self.failure.__cause__ = error
            self._abandon(self.failure)
        else:  # a second Ctrl-C, or another signal's handler
            self._abandon(EngineError("The engine was interrupted; try again."))

    def _abandon(self, error: Exception) -> None:
        """Fails every job and forgets all pasts, whatever state a broken step left them in."""
        jobs = list(self._scheduler.jobs)
        while self._arrivals:
            jobs.append(self._arrivals.popleft())
        self._cancellations.clear()
        if self.model.disk:
            self.model.disk.forget()
        self._scheduler = Scheduler(self.model, self._prefix_cache, self._speculator, self._totals)
        if self._speculator:
            self._speculator.reset()
        for job in jobs:
            if not job.done:
                job.error = None if job.cancelled else error
                job.end()

    def _attend(self) -> None:
        while True:
            with self._lock:
                self._unattended = {job for job in self._unattended if not job.done}
                if not self._unattended:
                    self._thread = None
                    return
                job, most = next(iter(self._unattended)), 2 * len(self._unattended)
            with suppress(Exception):  # the job's own error, which its `on_done` has passed on
                # Many others may come and go meanwhile, and must not pile up.
                self.wait(job, until=partial(self._has_more_than, most))

    def _has_more_than(self, unattended: int) -> bool:
        return len(self._unattended) > unattended

    def _after_fork(self) -> None:
        """The child has only the thread that forked, and the jobs are the parent's."""
        if self._baton.holder:
            self._closing = EngineError("The process forked during a step; load the model again.")
            self._closed = True  # the runner is in no state to be touched
        self._make_locks()
        if self.model.disk:
            self.model.disk.after_fork()
        for job in [*self._scheduler.jobs, *self._arrivals]:
            job.on_done = None
        self._abandon(EngineError("The request belongs to the parent process."))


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
