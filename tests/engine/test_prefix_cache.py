"""What the prefix cache reuses, and that it stays within its bounds."""

import gc
import tracemalloc

import pytest
from engine_fakes import LAYOUTS, Picker, answer, assert_idle, fake_engine, some_tokens

from forwardpass.engine.job import Job


def cached_tokens(engine, kind, prompt, count=3, **settings):
    """Also checks the answer against a cold run."""
    picker = Picker(count)
    job = engine.submit(Job(prompt, [picker], **settings))
    engine.wait(job)
    assert picker.calls == answer(fake_engine(kind, context=4096), prompt, count, **settings).calls
    return job.cached_tokens


@pytest.mark.parametrize("kind", LAYOUTS)
@pytest.mark.parametrize("length", [1, 10, 64, 65, 200])
def test_the_same_prompt_twice(kind, length):
    engine, prompt = fake_engine(kind), some_tokens(length)
    assert cached_tokens(engine, kind, prompt, 150) == 0
    assert cached_tokens(engine, kind, prompt) == length - 1
    assert engine.stats().cached_tokens == length - 1


@pytest.mark.parametrize("kind", LAYOUTS)
def test_the_next_turn_reads_only_what_is_new(kind):
    engine, prompt = fake_engine(kind), some_tokens(150)
    history = prompt + answer(engine, prompt, 100).tokens
    assert cached_tokens(engine, kind, history + some_tokens(9)) == len(history) - 1


@pytest.mark.parametrize("kind", LAYOUTS)
def test_a_template_that_rewrites_the_generation_prompt_keeps_its_history(kind):
    engine, history = fake_engine(kind), some_tokens(190)
    answer(engine, [*history, 1, 1, 1, 1, 1, 1], 200, checkpoint=len(history))
    assert cached_tokens(engine, kind, [*history, 2, 2, 2]) == len(history)


@pytest.mark.parametrize("kind", ["window", "hybrid"])
def test_a_long_document_is_resumed_from_an_interval_then_from_where_prompts_part(kind):
    engine, document = fake_engine(kind, context=2048), some_tokens(1300)
    hits = [cached_tokens(engine, kind, document + [question] * 100) for question in range(3)]
    assert hits == [0, 1024, 1300]


def test_a_prompt_that_parts_behind_the_window():
    engine, tokens = fake_engine("window"), some_tokens(12)
    answer(engine, tokens, 1)
    assert cached_tokens(engine, "window", [*tokens[:6], tokens[6] ^ 1]) == 6


def test_adapters_share_nothing():
    engine, prompt = fake_engine(), some_tokens(100)
    hits = [cached_tokens(engine, "dense", prompt, adapter=name) for name in ("a", "b", None, "a")]
    assert hits == [0, 0, 0, 99]


def test_without_the_cache_nothing_is_kept():
    engine, prompt = fake_engine(prefix_cache=False), some_tokens(100)
    assert [cached_tokens(engine, "dense", prompt) for _ in range(2)] == [0, 0]
    assert engine.stats().cached_pages == 0


@pytest.mark.parametrize("kind", LAYOUTS)
def test_prompts_that_arrive_together_read_their_common_start_once(kind):
    engine, system = fake_engine(kind), some_tokens(300)
    jobs = [engine.submit(Job(system + [n] * 5, [Picker(3)])) for n in range(6)]
    for job in jobs:
        engine.wait(job)
    assert [job.cached_tokens for job in jobs] == [0] + [300] * 5


def test_a_prompt_that_waits_for_its_twin_holds_up_no_other():
    engine = fake_engine(context=4096, pages=200)
    twins = [engine.submit(Job(some_tokens(3000), [Picker(1)])) for _ in range(2)]
    answer(engine, [1, 2, 3], 2)
    assert not twins[0].done
    engine.wait(twins[1])
    assert twins[1].cached_tokens == 2999


def test_the_least_recently_used_goes_first():
    engine = fake_engine(context=128, pages=7)
    a, b, c, d = ([n] * 100 for n in range(4))  # of 2 pages each
    hits = [cached_tokens(engine, "dense", prompt) for prompt in (a, b, c, a, d, a, b)]
    assert hits == [0, 0, 0, 99, 0, 99, 0]


def test_memory_is_flat_over_2000_requests():
    engine = fake_engine("hybrid", pages=5000, states=5000, limit=3000)
    runner, marks = engine.model.runner, []
    for seed in range(2000):
        if seed == 1800:
            tracemalloc.start()
        answer(engine, some_tokens(8, seed), 2)
        runner.steps.clear()
        if seed in (1899, 1999):
            gc.collect(1)
            marks.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert marks[1] - marks[0] < 5000
    assert len(runner.touched[0]) <= 3000 // 100 + 2
    assert_idle(engine)


def test_a_window_holds_the_same_few_pages_for_any_length():
    engine = fake_engine("mixed", context=4096, pages=100)
    answer(engine, some_tokens(10), 3000)
    full, windowed = engine.model.runner.touched
    assert (len(full), len(windowed)) == (48, 4)
