import numpy as np
import passes
import pytest
import tiny
from commands import invoke

from forwardpass.bench.quality import all_tokens, second_halves

TEXT = "".join(str(n * n) for n in range(20))  # 46 digits, and a token for each
IDS = list(TEXT.encode())


@pytest.fixture
def perplexity(tmp_path):
    (tmp_path / "text").write_text(TEXT)
    flags = ("-m", tiny.path(), "--backend=reference", "--json")
    return lambda *more: invoke("perplexity", tmp_path / "text", *flags, *more)


def probabilities(model, ids):
    weights = np.exp(passes.logits(model, ids, backend="reference", kv="f16").astype(float))
    return weights / weights.sum(axis=1, keepdims=True)


def test_perplexity_and_divergence_follow_their_definitions(perplexity, tmp_path):
    other = tiny.write(tmp_path / "other", seed=1)
    q, p = (probabilities(model, IDS)[:-1] for model in (tiny.path(), other))
    figures = perplexity("--against", other).json
    rows = np.arange(len(IDS) - 1)
    assert figures["tokens"] == len(rows)
    for name, chances in (("perplexity", q), ("reference_perplexity", p)):
        expected = np.prod(chances[rows, IDS[1:]] ** (-1 / len(rows)))
        assert figures[name] == pytest.approx(expected, rel=1e-4)
    assert figures["kl_mean"] == pytest.approx((p * np.log(p / q)).sum() / len(rows), rel=1e-4)
    assert figures["top_token_agreement"] == np.mean(p.argmax(1) == q.argmax(1))


def test_a_model_does_not_differ_from_itself(perplexity):
    figures = perplexity("--against", tiny.path(), "--chunk=16").json
    assert (figures["kl_max"], figures["top_token_agreement"]) == (0, 1)


def scored(chunks):
    return [token for chunk in chunks for token in chunk.tokens[chunk.first_scored :]]


@pytest.mark.parametrize("start", [[], [-1]])
@pytest.mark.parametrize("length", [2, 7, 8, 9, 15, 16, 30])
def test_every_token_is_scored_once(start, length):
    chunks = all_tokens(list(range(length)), start, 8)
    assert scored(chunks) == list(range(0 if start else 1, length))
    assert all(len(c.tokens) <= 8 and c.tokens[: len(start)] == start for c in chunks)


def test_llama_cpp_scores_late_tokens_of_full_chunks(perplexity):
    chunks = second_halves(list(range(1, 20)), [-1], 8)
    assert chunks[1].tokens == [-1, *range(9, 16)] and scored(chunks) == [5, 6, 7, 13, 14, 15]
    assert perplexity("--like-llama-cpp", "--chunk=16").json["tokens"] == 14
    assert "less than one chunk of 512" in perplexity("--like-llama-cpp").error


def test_a_chunk_must_fit_in_the_context(perplexity):
    assert "lower --chunk" in perplexity("--context=8", "--chunk=10").error
    assert perplexity("--context=8", "--chunk=9").json["tokens"] == len(IDS) - 1
