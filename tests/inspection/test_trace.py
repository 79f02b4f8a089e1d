"""Traces, the logit lens and contributions, on tiny models."""

import json

import numpy as np
import pytest
import tiny
from model_cases import IDS, write_adapter
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import forwardpass as fp

ENDLESS = {"ignore_eos": True, "seed": 1}


def check_readings(llm, trace, position):
    """The lens ends in the real logits, and the contributions add up to one of them."""
    logits, cap = trace.at(position)["logits"], llm._service.model.softcap
    assert np.array_equal(llm.logit_lens(trace, position)[-1], logits)
    shares = llm.contributions(trace, 7, position)
    total = sum(shares.values())
    assert (cap * np.tanh(total / cap) if cap else total) == pytest.approx(logits[7], abs=1e-4)
    return shares


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_is_traced_to_the_bit(family):
    with fp.LLM(tiny.path(family), threads=1, context=128) as llm:
        trace = llm.trace(IDS, max_tokens=4, **ENDLESS)
        assert trace.token_ids == IDS + llm.generate(IDS, max_tokens=4, **ENDLESS).token_ids
        assert trace.positions == list(range(73))
        assert np.array_equal(trace["logits"], llm.logits(trace.token_ids[:-1]))
        assert list(trace) == list(llm._service.engine.model.taps)
        assert all(array.reshape(73, -1).any(axis=1).mean() > 0.5 for array in trace.values())
        shares = check_readings(llm, trace, 71)
        assert family == "gpt2" or abs(shares["other"]) < 1e-4  # only its norm has a bias

        late = llm.trace(IDS, positions=slice(-1, None), max_tokens=4, **ENDLESS)  # from the cache
        assert all(np.array_equal(late[tap], trace[tap][69:]) for tap in trace)


@pytest.mark.parametrize("case", ["lora", "lora-embeddings", "lora-new-head"])
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_readings_use_the_adapter(tmp_path, case, backend):
    with fp.LLM(tiny.path(), threads=1, backend=backend, lora=write_adapter(tmp_path, case)) as llm:
        for lora in (None, False):
            trace = llm.trace(IDS[:9], lora=lora)
            assert np.array_equal(trace["logits"], llm.logits(IDS[:9], lora=lora))
            if backend == "cpu":
                check_readings(llm, trace, 4)
            assert np.allclose(llm.logit_lens(trace)[-1], trace["logits"][-1], atol=1e-4)


def test_a_selection_is_a_slice_of_the_whole(llm):
    random = np.random.default_rng(0)
    ids = random.integers(256, size=600).tolist()  # several steps
    whole = llm.trace(ids)
    for _ in range(4):
        chosen = sorted(set(random.integers(600, size=5).tolist()))
        part = llm.trace(ids, taps=["*.attention.*", "logits"], layers=-1, positions=chosen[::-1])
        assert part.positions == chosen
        assert {tap.rpartition(".attention")[0] for tap in part} == {"", "layers.1"}
        for tap, array in part.items():
            assert np.allclose(array, whole[tap][chosen][..., : array.shape[-1]], atol=1e-6, rtol=0)


def test_messages_are_templated_and_a_short_answer_is_trimmed(llm):
    messages = [{"role": "user", "content": "é"}]
    trace = llm.trace(messages, max_tokens=50, thinking=False, choices=["yes"])
    prompt = llm.tokenizer.decode(trace.token_ids[: trace.prompt_length])
    assert prompt == llm.render(messages, thinking=False)
    assert "".join(trace.tokens[trace.prompt_length :]).startswith("yes")
    assert "\\xc3" in trace.tokens
    count = len(trace.token_ids) - 1
    assert trace["layers.0.attention.weights"].shape[::2] == (count, count)
    assert np.array_equal(trace["logits"], llm.logits(trace.token_ids[:-1]))  # forced tokens too


def test_only_a_trace_gets_hooks_and_only_where_it_looks(llm, monkeypatch):
    runner, steps = llm._service.engine.model.runner, []

    def run(spans, hooks=None, run=runner.run):
        steps.append((spans[0].start, len(spans[0].tokens), bool(hooks)))
        return run(spans, hooks)

    monkeypatch.setattr(runner, "run", run)
    ids = [201] * 30
    llm.trace(ids, positions=-1, max_tokens=1)
    llm.generate(ids, max_tokens=1)  # finds nothing of the trace in the cache
    llm.trace(ids, positions=-1, max_tokens=1)
    assert steps == [(0, 29, False), (29, 1, True), (0, 30, False), (29, 1, True)]


def test_the_memory_limit(llm):
    size = sum(array.nbytes for array in llm.trace(IDS).values())
    assert len(llm.trace(IDS, memory_limit=size)) > 20
    with pytest.raises(fp.ForwardPassError, match=r"MB, over the limit.*`taps`, `layers` or `pos"):
        llm.trace(IDS, memory_limit=size - 1)
    with pytest.raises(fp.ForwardPassError, match="over the limit"):
        llm.trace(IDS, memory_limit=size, max_tokens=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"taps": "layers.0.residal"}, "did you mean layers.0.residual"),
        ({"taps": []}, "nothing to trace"),
        ({"taps": 3}, "no tap 3"),
        ({"layers": 2}, "from 0 to 1"),
        ({"layers": "1"}, "whole numbers"),
        ({"positions": 70}, "from -70 to 69"),
        ({"positions": [-71]}, "from -70 to 69"),
        ({"positions": slice(9, 3)}, "from -70 to 69"),
        ({"positions": 1.5}, "whole numbers"),
        ({"positions": 90, "max_tokens": 50, "choices": ["a"]}, "the answer ended"),
        ({"memory_limit": "1GB"}, "bytes"),
        ({"n": 2}, "leave out n"),
        ({"overflow": "shift"}, "leave out overflow"),
    ],
)
def test_a_bad_selection(llm, options, message):
    with pytest.raises(fp.ForwardPassError, match=message):
        llm.trace(IDS, **options)


def test_a_reading_says_what_it_lacks(llm):
    trace = llm.trace(IDS, layers=0, positions=3)
    for read, message in [
        (lambda: llm.logit_lens(trace), "lacks layers.1.residual"),
        (lambda: llm.logit_lens(trace, 4), "not among those traced"),
        (lambda: llm.contributions(trace, 288), "from 0 to 287"),
        (lambda: trace["logit"], "did you mean logits"),
    ]:
        with pytest.raises(fp.ForwardPassError, match=message):
            read()
    assert trace.get("logit") is None


def test_a_saved_trace_loads_again(llm, tmp_path):
    trace = llm.trace("a\0é", max_tokens=30, stop=list("aeiou"), seed=0)
    trace.save(path := tmp_path / "trace.safetensors")
    again = fp.Trace.load(path)
    assert (list(again), repr(again), again.tokens) == (list(trace), repr(trace), trace.tokens)
    assert all(np.array_equal(again[tap], trace[tap]) for tap in trace)
    assert np.array_equal(llm.logit_lens(again, -1), llm.logit_lens(trace, -1))
    with pytest.raises(fp.ForwardPassError, match="cannot write"):
        trace.save(tmp_path / "absent" / "trace")


def test_a_damaged_file(llm, tmp_path):
    llm.trace("Hi", taps="logits").save(path := tmp_path / "trace")
    arrays, good = load_file(path), path.read_bytes()
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    facts = json.loads(metadata["trace"])
    changes = [{name: bad} for name in facts.keys() - {"model"} for bad in (-1, ["x"], {})]
    for change, message in [
        ({"version": "9"}, "version '9'"),
        ({"format": "pt"}, "not a trace"),
        ({"trace": "[1"}, "no readable trace"),
        *(({"trace": json.dumps(facts | change)}, "no readable trace") for change in changes),
    ]:
        save_file(arrays, path, metadata | change)
        with pytest.raises(fp.ForwardPassError, match=message):
            fp.Trace.load(path)
    flat = {tap: array.ravel() for tap, array in arrays.items()}
    save_file(flat, path, metadata | {"extras": json.dumps({"_head_counts": {min(flat): 1}})})
    with pytest.raises(fp.ForwardPassError, match="no readable trace"):
        fp.Trace.load(path)
    for length in (0, 7, 40, len(good) - 1):
        path.write_bytes(good[:length])
        with pytest.raises(fp.ForwardPassError, match="no readable trace"):
            fp.Trace.load(path)
