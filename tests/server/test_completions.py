"""/v1/completions and the small routes."""

import numpy as np
import pytest
import tiny
from server_cases import HELLO

import forwardpass as fp

# The package marks this whole API as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


@pytest.fixture
def complete(server):
    return lambda prompt, **options: server.openai.completions.create(
        model="", prompt=prompt, **options
    )


def test_lists_of_prompts_as_text_or_ids(complete):
    options = {"seed": 3, "n": 2}
    alone = [
        choice.text for prompt in ("xy", "z") for choice in complete(prompt, **options).choices
    ]
    for prompts in (["xy", "z"], [[120, 121], [122]]):
        reply = complete(prompts, **options)
        assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(alone))
        assert reply.usage.prompt_tokens == 3
    assert complete([122], **options).choices[0].text == alone[2]


def test_the_default_limit_is_the_apis(complete):
    assert complete("a", extra_body={"ignore_eos": True}).usage.completion_tokens == 16


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt(server, max_tokens):
    """Sent raw, since the package's type forgets that the first token's logprob is null."""
    ids = [*b"Q: 2+2? A: 4" * 5]
    with fp.LLM(tiny.path(), threads=1) as llm:
        logits = llm.logits(ids).astype(float)
    expected = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    body = {
        "prompt": [ids],
        "echo": True,
        "logprobs": 1,
        "max_tokens": max_tokens,
        "temperature": 0,
    }
    for _ in range(2):  # the second time, the prompt is in the cache
        (choice,) = server.send("/v1/completions", body).json["choices"]
        table = choice["logprobs"]
        assert choice["text"].startswith(bytes(ids).decode())
        assert len(table["tokens"]) == len(ids) + max_tokens
        assert table["text_offset"][: len(ids)] == list(range(len(ids)))
        assert table["token_logprobs"][0] is None and table["top_logprobs"][0] is None
        scored = table["token_logprobs"][1 : len(ids)]
        assert scored == pytest.approx(expected[range(len(ids) - 1), ids[1:]], abs=1e-4)
        best = [max(top.values()) for top in table["top_logprobs"][1:]]
        assert best == pytest.approx(expected.max(axis=1)[: len(best)], abs=1e-4)


@pytest.mark.parametrize("echo", [False, True])
def test_a_stream_joins_to_the_whole_answer(server, echo):
    body = {"prompt": ["é!", "b"], "n": 2, "seed": 5, "logprobs": 2, "echo": echo}
    events = server.send("/v1/completions", body | {"stream": True}).events
    for whole in server.send("/v1/completions", body).json["choices"]:
        pieces = [c for event in events for c in event["choices"] if c["index"] == whole["index"]]
        assert "".join(piece["text"] for piece in pieces) == whole["text"]
        assert pieces[-1]["finish_reason"] == whole["finish_reason"]
        for column, values in whole["logprobs"].items():
            assert [value for piece in pieces for value in piece["logprobs"][column]] == values


def test_the_package_reads_a_stream(server):
    client = server.openai.copy(
        _extra_kwargs={"_strict_response_validation": False}
    )  # null reasons
    chunks = client.completions.create(
        model="", prompt="a", stream=True, extra_body={"regex": "abc"}
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == "abc"


def test_tokenize_and_back(server):
    reply = server.send("/tokenize", {"prompt": "xé<|im_end|>"}).json
    assert reply == {"tokens": [120, 195, 169, tiny.END_OF_TURN], "count": 4, "max_model_len": 2048}
    assert server.send("/detokenize", {"tokens": reply["tokens"]}).json["content"] == "xé<|im_end|>"
    assert server.send("/tokenize", {"content": "x"}).json["tokens"] == [120]
    assert server.send("/tokenize", {"messages": HELLO}).json["tokens"][0] == tiny.START_OF_TURN


def test_both_packages_list_the_model_and_its_adapter(server):
    models = list(server.openai.models.list())
    assert [(model.id, model.parent) for model in models] == [
        ("tiny-llama", None),
        ("poet", "tiny-llama"),
    ]
    assert [model.id for model in server.anthropic.models.list()] == ["tiny-llama", "poet"]
    assert server.openai.models.retrieve("some/other").id == "tiny-llama"


def test_a_models_name_selects_its_adapter(server):
    create = server.openai.completions.create
    base, tuned = (create(model=name, prompt="abc", seed=1) for name in ("other", "poet"))
    with fp.LLM(tiny.path(), lora=server.adapter, threads=1) as llm:
        expected = llm.generate("abc", seed=1, max_tokens=16).text
    assert (tuned.model, tuned.choices[0].text) == ("poet", expected)
    assert base.model == "tiny-llama" and base.choices[0].text != expected
