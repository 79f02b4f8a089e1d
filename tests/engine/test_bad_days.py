"""Threads, Ctrl-C, failures, fork and exit."""

import gc
import os
import random
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from engine_fakes import Picker, answer, assert_idle, fake_engine, some_tokens, step

from forwardpass.engine.job import Job
from forwardpass.errors import EngineError


def cold(prompt, count):
    return answer(fake_engine("everything"), prompt, count).calls


def test_many_threads_wait_cancel_and_leave_jobs_to_the_background():
    engine = fake_engine("everything", pages=12)

    def client(seed):
        prompt, picker, ended = some_tokens(20 + seed, seed % 3), Picker(25), threading.Event()
        job = engine.submit(Job(prompt, [picker], on_done=lambda _: ended.set()))
        if seed % 4 == 0:
            engine.run_in_background(job)
        elif seed % 4 == 1:
            engine.wait(job, until=lambda: len(picker.tokens) >= 3)
            engine.cancel(job)
        else:
            engine.wait(job)
        assert ended.wait(60)
        assert len(picker.calls) >= (3 if job.cancelled else 25)
        assert picker.calls == cold(prompt, len(picker.calls))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(client, range(80)))
    finally:
        sys.setswitchinterval(interval)
    assert_idle(engine)


def test_a_lone_caller_runs_the_steps_itself_and_an_idle_engine_has_no_thread():
    engine, drivers = fake_engine(), set()
    engine.model.runner.during_step = lambda: drivers.add(threading.current_thread())
    answer(engine, [1], 5)
    assert drivers == {threading.current_thread()}
    job = engine.submit(Job([1], [Picker(5)]))
    drivers.clear()
    engine.run_in_background(job)
    for thread in threading.enumerate():
        if thread is engine._thread or thread in drivers:
            thread.join(60)
    assert job.done and engine._thread is None


def test_ctrl_c_in_a_long_prefill_cancels_that_job_and_keeps_its_work():
    engine, prompt = fake_engine("everything"), some_tokens(500)
    engine.model.runner.during_step = lambda: signal.raise_signal(signal.SIGINT)
    job = engine.submit(Job(prompt, [Picker(5)]))
    with pytest.raises(KeyboardInterrupt):
        engine.wait(job)
    assert job.done and job.cancelled
    assert_idle(engine)
    engine.model.runner.during_step = lambda: None
    assert answer(engine, prompt, 5).calls == cold(prompt, 5)
    assert engine.stats().cached_tokens == 256
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_at_any_line_of_a_step_leaves_the_engine_usable(presses):
    """One press harms no other job. A second doesn't wait, so it may fail those under way."""
    prompt = some_tokens(70)
    expected = cold(prompt, 6)
    for line in random.Random(0).sample(range(3, 2000), 60):
        engine = fake_engine("everything", pages=8)
        other = engine.submit(Job(prompt, [Picker(6)]))
        mine = engine.submit(Job(prompt[:40], [Picker(99), Picker(99)]))
        lines = iter(range(line))

        def trace(frame, event, argument, lines=lines):
            if "forwardpass" not in frame.f_code.co_filename:
                return None
            if event == "line" and next(lines, None) is None:
                sys.settrace(None)
                for _ in range(presses):
                    signal.raise_signal(signal.SIGINT)
            return trace

        previous = sys.gettrace()
        with pytest.raises(KeyboardInterrupt):
            try:
                sys.settrace(trace)
                engine.wait(mine)
            finally:
                sys.settrace(previous)
        engine.cancel(mine)
        assert answer(engine, prompt, 6).calls == expected
        assert other.generations[0].calls == expected or (presses == 2 and other.error)
        assert_idle(engine)


def test_a_broken_runner_fails_every_job_and_says_so_until_it_works_again():
    engine = fake_engine()
    jobs = [engine.submit(Job([n % 16], [Picker(9)])) for n in range(40)]
    step(engine)
    engine.model.runner.during_step = lambda: 1 / 0
    for job in jobs:
        with pytest.raises(EngineError, match="ZeroDivisionError"):
            engine.wait(job)
    assert "failed" in str(engine.failure)
    with pytest.raises(EngineError, match="failed"):
        answer(engine, [1], 1)
    engine.model.runner.during_step = lambda: None
    assert answer(engine, [1], 9).calls == answer(fake_engine(), [1], 9).calls
    assert engine.failure is None
    assert_idle(engine)


def test_closing_ends_the_jobs_of_other_threads():
    engine, started = fake_engine(context=64), threading.Event()
    engine.model.runner.during_step = started.set
    job = engine.submit(Job([1], [Picker(10**9)], overflow="shift"))
    with ThreadPoolExecutor(1) as pool:
        waiter = pool.submit(engine.wait, job)
        assert started.wait(60)
        engine.close()
        with pytest.raises(EngineError, match="closed"):
            waiter.result(60)
    assert engine.model.runner.closed
    engine.close()


def test_a_callback_may_cancel_submit_or_close_but_not_wait():
    engine = fake_engine()
    job = Job([1], [Picker(9)], hooks={"logits": lambda *_: answer(engine, [2], 1)})
    with pytest.raises(EngineError, match="can't wait"):
        engine.wait(engine.submit(job))
    job = Job([1], [Picker(9)], hooks={"logits": lambda *_: engine.cancel(job)})
    engine.wait(engine.submit(job))
    assert len(job.generations[0].tokens) == 1
    engine.wait(engine.submit(Job([1], on_done=lambda _: engine.close())))
    assert engine.model.runner.closed


def test_a_dropped_engine_is_freed_at_once():
    engine = fake_engine()
    answer(engine, [1, 2], 3)
    runner = weakref.ref(engine.model.runner)
    gc.disable()
    try:
        del engine
        assert runner() is None
    finally:
        gc.enable()


def test_jobs_that_end_beside_a_long_one_are_not_kept():
    engine, held, ended = fake_engine(), [], threading.Event()

    def add_a_short_one():
        held.append(len(engine._unattended))
        if len(held) < 100:
            engine.run_in_background(engine.submit(Job([2], [Picker(1)])))

    engine.model.runner.during_step = add_a_short_one
    engine.run_in_background(engine.submit(Job([1], [Picker(120)], on_done=lambda _: ended.set())))
    assert ended.wait(60) and max(held) <= 5


SCRIPT = """
import atexit, os, sys, threading
daemons = []
atexit.register(lambda: [thread.join() for thread in daemons])  # after the engines have closed
import tiny
from engine_fakes import Picker, answer
from forwardpass.backends.backend import open_backend
from forwardpass.checkpoint.open import open_checkpoint
from forwardpass.engine.job import Job
from forwardpass.engine.start import start_engine
from forwardpass.errors import EngineError
from forwardpass.models.load import load_model

model = load_model(open_checkpoint(tiny.write(sys.argv[1])))
first, second = (start_engine(model, backend=open_backend("cpu", 2), context=128) for _ in "12")
expected = answer(first, [1, 2, 3], 8).calls
assert answer(second, [1, 2, 3], 8).calls == expected

if (child := os.fork()) == 0:
    answer(first, [4] * 100, 8)  # must not reach the parent's pages
    sys.exit(answer(first, [1, 2, 3], 8).calls != expected)
assert os.waitpid(child, 0)[1] == 0
assert answer(first, [1, 2, 3], 8).calls == expected

inside, forked = threading.Event(), threading.Event()
hooks = {"embeddings": lambda *_: (inside.set(), forked.wait())}
second.run_in_background(second.submit(Job([1], [Picker(1)], hooks=hooks)))
inside.wait()
if (child := os.fork()) == 0:
    try:
        answer(second, [1], 1)
    except EngineError as error:
        print(error)
    sys.exit()
assert os.waitpid(child, 0)[1] == 0
forked.set()

endless = Picker(10**9)
first.run_in_background(first.submit(Job([1], [endless], overflow="shift")))
waited_for = first.submit(Job([2], [Picker(10**9)], overflow="shift"))
daemons.append(threading.Thread(target=first.wait, args=[waited_for], daemon=True))
daemons[0].start()
answer(first, [1], 20)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_two_engines_fork_and_exit_in_the_middle_of_an_answer(tmp_path):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", SCRIPT, tmp_path]
    tests = Path(__file__).parents[1]
    result = subprocess.run(command, cwd=tests, capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stderr) == (0, "")
    assert "forked during a step" in result.stdout
