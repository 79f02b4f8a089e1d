"""`bench --suite` on a made-up clock, by which each figure has a known right value."""

from http.client import HTTPConnection

import psutil
import pytest
import tiny
import tiny_encoders
from commands import invoke
from pytest import approx

import forwardpass as fp
from forwardpass.backends.cpu.runner import CpuRunner
from forwardpass.bench import drafting, memory, sampling, serving
from forwardpass.sampling.sampler import Sampler


@pytest.fixture(autouse=True)
def charge(monkeypatch):
    """Time passes only in the methods that are charged for: a second for each step, to start."""
    spent = []
    monkeypatch.setattr("time.perf_counter", lambda: 1 + sum(spent))

    def charge(owner, method, seconds):
        original = getattr(owner, method)

        def charged(*arguments, **options):
            spent.append(seconds)
            return original(*arguments, **options)

        monkeypatch.setattr(owner, method, charged)

    charge(CpuRunner, "run", 1)
    return charge


def measure(suite, *flags, model=None):
    model = model or tiny.path()
    outcome = invoke("bench", f"--suite={suite}", "-m", model, "-t1", "--runs=1", "--json", *flags)
    return {figure["name"]: figure["median"] for figure in outcome.json["figures"]}


def test_serving(monkeypatch):
    monkeypatch.setattr(serving, "LONG", 20)
    monkeypatch.setattr(serving, "HISTORY", 20)
    figures = measure("serving")
    for prompt in (128, 20):
        assert figures[f"decode after {prompt}, 1 sequence"] == 1
        assert figures[f"decode after {prompt}, 8 sequences"] == 8
        assert figures[f"decode after {prompt}, 8 ÷ 1"] == 8
    assert figures["first token beside an n of 32"] == 1
    assert figures["cost of fairness beside an n of 32"] == 0  # 68 steps either way


def test_http(charge):
    charge(HTTPConnection, "getresponse", 80)  # for 64 tokens; the server's own steps are free
    figures = measure("http", "--context=256", "--memory=2GB")
    assert figures["HTTP, 1 at once"] == figures["HTTP, 8 at once"] == 64 / 80
    # A step gives each answer a token, or now and then two if a draft was right.
    assert figures["library, 1 at once"] == approx(1, rel=0.1)
    assert figures["library, 8 at once"] == approx(8, rel=0.1)
    assert figures["cost of HTTP, 1 at once"] == approx(20, abs=8)
    assert figures["cost of HTTP, 8 at once"] == approx(90, abs=1)


def test_idle(charge):
    charge(HTTPConnection, "getresponse", 80)
    figures = measure("idle", "--context=256", "--memory=2GB")
    assert figures["alone, 8 at once"] == figures["beside two idle models, 8 at once"] == 64 / 80
    assert figures["cost of idle models, 1 at once"] == 0


def test_an_embedding_peer_that_fails_gets_one_line(tmp_path):
    tiny_encoders.write(tmp_path, "embed")
    peer = tmp_path / "absent.gguf"
    outcome = invoke("bench", "--suite=embedding", "-m", tmp_path, "-t1", "--peer", peer)
    assert f"the peer {peer} could not run" in outcome.error


def test_drafting_by_the_model_itself(monkeypatch):
    monkeypatch.setattr(drafting, "TOKENS", 20)
    figures = measure("drafting", "--draft", tiny.path())
    assert figures["rewrite, plain"] == figures["prose, plain"] == 1
    assert figures["rewrite, drafts accepted"] == 100
    # Each guess costs a step of its own here, so guessing can't pay.
    assert 0.5 < figures["prose, drafting"] == figures["prose, drafting ÷ plain"] <= 1.1


def test_a_model_that_cannot_chat_recites_for_the_drafting_suite(tmp_path):
    folder = tiny.write(tmp_path, "qwen35")
    (folder / "tokenizer_config.json").write_text("{}")
    figures = measure("drafting", model=folder)
    assert figures["fixed rewrite, plain"] == 1
    assert figures["fixed rewrite, drafts accepted"] > 50
    assert figures["fixed rewrite, drafting"] == figures["fixed rewrite, drafting ÷ plain"] > 1.5


def test_sampling(charge, monkeypatch):
    monkeypatch.setattr(sampling, "VOCABULARY", 1000)
    figures = measure("sampling")
    assert figures["decode, free"] == figures["decode, schema, a step for each token"] == 1
    assert figures["a schema slows a step by"] == 0
    assert figures["decode, schema"] > 1.1  # forced tokens share a step
    charge(Sampler, "pick", 0.25)
    assert [ms for name, ms in measure("sampling").items() if "logits" in name] == [250] * 6


def test_tracing(charge):
    with fp.LLM(tiny.path(), threads=1) as llm:
        size = sum(array.nbytes for array in llm.trace([0] * 128).values())
    charge(fp.Trace, "__init__", 2)
    figures = measure("tracing")
    assert (figures["prefill of 128 tokens"], figures["their full trace"]) == (1000, 3000)
    assert figures["trace over prefill"] == 3
    assert figures["size of the trace"] == size / 1e6


def resident_mib():
    return psutil.Process().memory_info().rss / 2**20


def test_memory(monkeypatch):
    monkeypatch.setattr(memory, "REQUESTS", 16)
    figures = measure("memory", model=tiny.path("mistral"))
    assert [name for name in figures if "requests" in name] == [
        f"memory after {count} requests" for count in (4, 8, 12, 16)
    ]
    assert figures["memory after 16 requests"] == approx(resident_mib(), rel=0.2)
    page = 2 * 2 * 64 * 17 * 2 / 2**20  # layers, keys and values, positions, width and scale, bytes
    assert figures["sliding-window pages after 2 windows of 20"] == page
    assert figures["sliding-window pages after 10 windows of 20"] == 2 * page  # 180 to 200
