"""The public surface, on a tiny model with real kernels."""

import asyncio
import datetime
import gc
import inspect
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import templates
import tiny
from engine_fakes import step
from model_cases import write_adapter
from scripted import scripted

import forwardpass as fp
from forwardpass.engine.job import Job
from forwardpass.llm import progress
from forwardpass.llm.answer import Answer
from forwardpass.llm.request import Request
from forwardpass.llm.scoring import Trial
from forwardpass.llm.service import Service

SEEDED = fp.Sampling(seed=0, temperature=1, max_tokens=12, ignore_eos=True, logprobs=2)
PROMPTS = ["one", "the second prompt", [5, 6, 7], "x" * 100]


def bits(reply):
    return reply.token_ids, reply.logprobs


def is_idle(llm):
    stats = llm._service.engine.stats()
    return (stats.running, stats.waiting, stats.used_pages) == (0, 0, 0)


def test_importing_the_package_loads_nothing_heavy():
    code = "import sys, forwardpass; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
    assert [getattr(fp, name).__name__ for name in fp.__all__] == fp.__all__


def test_logprobs_and_greedy_tokens_follow_from_the_logits(llm, ask):
    prompt = llm.tokenizer.encode("a prompt of more than one slice " * 4)
    reply = ask(llm, "generate", prompt, SEEDED, temperature=0, prompt_logprobs=2)
    tokens = prompt + reply.token_ids
    logits = llm.logits(np.array(tokens))
    assert (logits.shape, logits.dtype) == ((len(tokens), tiny.VOCAB_SIZE), np.float32)
    assert reply.token_ids == list(logits[len(prompt) - 1 : -1].argmax(axis=1))
    expected = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    first, *scored = reply.prompt_logprobs + reply.logprobs
    assert first is None
    for row, token, found in zip(expected[:-1], tokens[1:], scored, strict=True):
        assert (found.token_id, found.logprob) == (token, pytest.approx(row[token], abs=1e-4))
        assert [other.token_id for other in found.top] == list(np.argsort(-row)[:2])


def test_logprobs_are_raw_whatever_the_stages(llm):
    steered = llm.generate("hi", SEEDED, top_k=1, logit_bias={7: 99}, max_tokens=1, logprobs=5)
    plain = llm.generate("hi", SEEDED, logprobs=5)
    assert steered.token_ids == [7]
    assert steered.logprobs[0].top == plain.logprobs[0].top


def test_seeds(llm):
    assert bits(llm.generate("hi", SEEDED)) == bits(llm.generate("hi", SEEDED))
    assert llm.generate("hi", SEEDED, seed=None).text != llm.generate("hi", SEEDED, seed=None).text


def test_no_seed_differs_between_processes():
    code = (
        "from forwardpass.sampling.sampler import *;"
        "print(Sampler(Sampling(), None, known_tokens=1).point())"
    )
    first, second = (subprocess.check_output([sys.executable, "-c", code]) for _ in range(2))
    assert first != second


def test_choices_differ_and_share_the_prefill(llm):
    choices = llm.generate("hi", SEEDED, n=3)
    assert [choice.index for choice in choices] == [0, 1, 2]
    assert len({tuple(choice.token_ids) for choice in choices}) == 3
    assert bits(choices[0]) == bits(llm.generate("hi", SEEDED))
    stream = llm.stream_generate("hi", SEEDED, n=3)
    assert {delta.index for delta in stream} == {0, 1, 2}
    assert list(map(bits, stream.completions)) == list(map(bits, choices))
    counted = scripted("abc")
    counted.generate([1] * 100, n=5)
    assert sum(counted.runner.steps) == 100 + 5 * 3


def test_batches_threads_and_tasks_give_the_same_bits(llm):
    alone = [bits(llm.generate(prompt, SEEDED)) for prompt in PROMPTS]
    assert [bits(reply) for reply in llm.generate_batch(PROMPTS, SEEDED)] == alone
    with ThreadPoolExecutor(4) as pool:
        assert (
            list(pool.map(lambda each: bits(llm.generate(each, SEEDED)), PROMPTS * 3)) == alone * 3
        )

    async def read(prompt):
        deltas = [delta async for delta in llm.stream_generate(prompt, SEEDED)]
        return bits(deltas[-1].completion)

    async def read_all():
        return await asyncio.gather(*map(read, PROMPTS))

    assert asyncio.run(read_all()) == alone
    assert bits(llm.chat_batch(["a", "b"], SEEDED)[1]) == bits(llm.chat("b", SEEDED))
    assert llm.generate_batch([]) == []


@pytest.mark.parametrize(
    "settings",
    [{"draft": None, "prefix_cache": False}, {"draft": "ngram", "threads": 2}, {"draft": "itself"}],
)
def test_settings_that_must_not_change_the_bits(llm, settings):
    draft = tiny.path() if settings["draft"] == "itself" else settings["draft"]
    with fp.LLM(tiny.path(), **{"threads": 1, **settings, "draft": draft}) as other:
        for options in ({}, {"temperature": 0}, {"frequency_penalty": 0.5}):
            replies = (one.generate("abab" * 9, SEEDED, **options) for one in (llm, other))
            assert bits(next(replies)) == bits(next(replies))


@pytest.mark.parametrize(
    "settings", [{"quant": "q8_0"}, {"kv": "q8_0"}, {"backend": "reference", "kv": "f32"}]
)
def test_settings_that_change_the_logits_a_little(llm, settings, tmp_path, monkeypatch):
    monkeypatch.setattr("forwardpass.convert.cache.cache_dir", lambda: tmp_path)
    with fp.LLM(tiny.path(), threads=1, **settings) as other:
        exact, near = (one.logits(range(40)) for one in (llm, other))
        assert 0 < np.linalg.norm(near - exact) / np.linalg.norm(exact) < 0.1
        assert other.render("hi") == llm.render("hi")


def test_the_same_prompt_twice(llm):
    first, second = (llm.generate("y" * 200, SEEDED) for _ in range(2))
    assert (first.usage.cached_tokens, bits(first)) == (0, bits(second))
    assert second.usage.cached_tokens >= 192


def test_shift_goes_on_past_the_context():
    with fp.LLM(tiny.path(), context=32, threads=1) as llm:
        reply = llm.generate([1] * 28, SEEDED, max_tokens=50, overflow="shift")
    assert (len(reply.token_ids), reply.finish_cause) == (50, "max_tokens")
    assert reply.usage.dropped_tokens >= 28 + 50 - 32


@pytest.mark.parametrize("how", ["close", "with", "drop"])
def test_ending_a_stream_cancels_its_request(llm, how):
    stream = llm.stream_generate("hi", ignore_eos=True)
    next(stream)
    assert not is_idle(llm)
    if how == "close":
        stream.close()
        assert list(stream) == []
    elif how == "with":
        with stream:
            pass
    else:
        del stream
    assert is_idle(llm)


def test_cancelling_a_task_or_a_future_cancels_its_request():
    llm = scripted(context=100_000)
    service = llm._service

    async def read(stream):
        async for _ in stream:
            pass

    async def cancel_both():
        stream = llm.stream_generate("hi", ignore_eos=True)
        endless = Request(prompt="hi", sampling=fp.Sampling(ignore_eos=True))
        future = asyncio.wrap_future(service.complete(service.prepare(endless)))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.gather(read(stream), future), 0.05)
        while not is_idle(llm):
            await asyncio.sleep(0.01)

    asyncio.run(cancel_both())
    assert len(llm.runner.steps) < 90_000


def test_a_bad_prompt_refuses_its_whole_batch():
    llm = scripted()
    with pytest.raises(fp.ForwardPassError, match="999"):
        llm.generate_batch(["fine", [999]])
    assert not llm.runner.steps


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda llm: llm.generate(""), "empty"),
        (lambda llm: llm.generate(None), "prompt"),
        (lambda llm: llm.generate([1.5]), "token ids"),
        (lambda llm: llm.generate(["a", "b"]), "token ids"),
        (lambda llm: llm.generate(b"hi"), "token ids"),
        (lambda llm: llm.generate([-1]), "-1"),
        (lambda llm: llm.generate("hi", {"temperature": 0}), "Sampling"),
        (lambda llm: llm.generate("hi", tools=[]), "messages"),
        (lambda llm: llm.generate_batch("hi"), "list"),
        (lambda llm: llm.chat([]), "messages"),
        (lambda llm: llm.chat("hi", date="today"), "date"),
        (lambda llm: llm.logits([10**20]), "out of range"),
        (lambda llm: llm.logits([1] * 600), "600"),
        (lambda llm: fp.LLM(None), "model"),
        (lambda llm: fp.LLM(tiny.path(), backend="tpu"), "tpu"),
        (lambda llm: fp.LLM(tiny.path(), context="big"), "context"),
        (lambda llm: fp.LLM(tiny.path(), threads=0, quant="q8_0"), "threads"),
        (lambda llm: fp.LLM(tiny.path(), quant=8), "quant"),
        (lambda llm: fp.LLM(tiny.path(), lora=3), "lora"),
        (lambda llm: fp.LLM(tiny.path(), draft=True), "draft"),
    ],
)
def test_misuse_gets_a_plain_error(llm, misuse, cause):
    with pytest.raises(fp.ForwardPassError, match=cause):
        misuse(llm)


def test_a_draft_model_needs_the_same_tokenizer(tmp_path):
    file = tiny.write(tmp_path) / "tokenizer.json"
    file.write_text(file.read_text().replace('"!": 33', '"!": 35').replace('"#": 35', '"#": 33'))
    with pytest.raises(fp.ForwardPassError, match="same tokenizer"):
        fp.LLM(tiny.path(), draft=tmp_path)


def test_a_closed_model_says_so():
    with scripted("abc") as llm:
        stream = llm.stream_generate("hi")
    for use in (lambda: llm.generate("hi"), lambda: next(stream)):
        with pytest.raises(fp.ForwardPassError, match="closed"):
            use()
    llm.close()


def test_a_dropped_model_is_freed():
    llm = fp.LLM(tiny.path(), threads=2)
    llm.generate("hi", SEEDED, regex="a+")
    runner = weakref.ref(llm._service.engine.model.runner)
    del llm
    gc.collect()
    assert runner() is None


def test_the_commands_load_a_model_with_the_librarys_defaults():
    ours, theirs = (inspect.signature(each).parameters.values() for each in (Service, fp.LLM))
    assert [(p.name, p.kind, p.default) for p in ours if p.name != "share"] == [
        (p.name, p.kind, p.default) for p in theirs
    ]


@pytest.mark.parametrize("ending", ["finished", "no tokens", "cancelled"])
def test_an_answer_is_freed_as_it_ends_without_the_garbage_collector(llm, ending):
    def answers():
        return sum(isinstance(each, Answer) for each in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = answers()
        limit = 0 if ending == "no tokens" else 9
        with llm.stream_generate("hi", SEEDED, n=2, max_tokens=limit, prompt_logprobs=0) as stream:
            assert answers() == before + 2
            next(stream) if ending == "cancelled" else list(stream)
        assert answers() == before
    finally:
        gc.enable()


@pytest.mark.parametrize("way", ["future", "cancelled future", "cancelled among labels"])
def test_a_request_leaves_nothing_to_the_garbage_collector(llm, way):
    def alive():
        return sum(isinstance(each, Job | Answer | Trial) for each in gc.get_objects())

    def run(service=llm._service):
        threads = set(threading.enumerate())
        if way == "cancelled among labels":
            stream = llm.stream_generate("hi", choices=["a" * 200, "b" * 200])
            step(service.engine)
            stream.close()
            return
        future = service.complete(service.prepare(Request(prompt="hi", sampling=SEEDED)))
        future.result() if way == "future" else future.cancel()
        for thread in set(threading.enumerate()) - threads:
            thread.join()

    gc.collect()
    gc.disable()
    try:
        before = alive()
        run()
        assert alive() == before
    finally:
        gc.enable()


def test_the_templates_date_and_variables():
    llm = scripted(
        chat_template="{{ strftime_now('%d %b %Y') }} {{ mood }} {{ messages[0].content }}"
    )
    options = {"date": datetime.date(2024, 7, 26), "template_variables": {"mood": "calm"}}
    assert llm.render("hi", **options) == "26 Jul 2024 calm hi"


def test_a_long_batch_shows_progress_on_a_terminal(llm, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_PATIENCE", 0)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    llm.generate_batch(PROMPTS, SEEDED)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    llm.generate_batch(PROMPTS, SEEDED)
    assert "/4" in capsys.readouterr().err


def test_adapters(llm, tmp_path):
    first, second = (write_adapter(tmp_path / name, seed=seed) for seed, name in enumerate("ab"))
    prompt = "z" * 150
    base = bits(llm.generate(prompt, SEEDED))
    with fp.LLM(tiny.path(), lora=second, threads=1) as alone:
        assert alone.adapters == ("b",)
        cold = bits(alone.generate(prompt, SEEDED))
        assert cold != base == bits(alone.generate(prompt, SEEDED, lora=False))
        assert not np.allclose(alone.logits([1, 2]), alone.logits([1, 2], lora=False))
    with fp.LLM(tiny.path(), lora={"a": first, "b": second, "off": (first, 0)}, threads=1) as many:
        assert bits(many.generate(prompt, SEEDED)) == base
        assert bits(many.generate(prompt, SEEDED, lora="a")) not in (base, cold)
        assert bits(many.generate(prompt, SEEDED, lora="b")) == cold
        assert bits(many.generate(prompt, SEEDED, lora="off")) == base


@pytest.mark.usefixtures("each_origin")
def test_a_recurrent_model_reuses_the_history_although_the_template_rewrites_the_last_turn():
    template = templates.source("qwen3.5")
    with fp.LLM(tiny.path("qwen35"), chat_template=template, threads=1) as llm:
        history = [{"role": "user", "content": "q" * 100}]
        first = llm.chat(history, SEEDED, reasoning_budget=5, thinking=True)
        history += [first.message, {"role": "user", "content": "and?"}]
        assert llm.chat(history, SEEDED, reasoning_budget=5).usage.cached_tokens > 100


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda llm: llm.chat("hi", system="Be brief"), '"role": "system"'),
        (lambda llm: llm.chat("hi", stream=True), "stream_chat"),
        (lambda llm: llm.chat("hi", max_token=1), "did you mean max_tokens"),
        (lambda llm: llm.generate(["hi", "ho"]), "generate_batch"),
        (lambda llm: llm.generate_batch(["hi", "hi " * 900]), "at index 1 of the batch.*context"),
        (lambda llm: llm.logits("hi"), "tokenizer.encode"),
        (lambda llm: llm.tokenizer.decode(5), "a list of token ids"),
    ],
)
def test_a_beginners_slip_gets_advice(llm, call, advice):
    with pytest.raises(fp.ForwardPassError, match=advice):
        call(llm)
