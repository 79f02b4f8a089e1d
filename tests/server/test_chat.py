"""/v1/chat/completions, through the `openai` package."""

import json
import math

import openai
import pydantic
import pytest
import tiny
from server_cases import ARGUMENTS, FUNCTION, HELLO, MUSING, NO_THINKING, SCHEMA, saying

import forwardpass as fp

TOOLS = [{"type": "function", "function": FUNCTION}]


@pytest.fixture(scope="module")
def llm():
    with fp.LLM(tiny.path(), threads=1) as llm:
        yield llm


@pytest.fixture
def chat(server):
    def create(messages=HELLO, extra=None, **options):
        options = {"model": "gpt-4o", "max_tokens": 100, "seed": 1} | options
        return server.openai.chat.completions.create(messages=messages, extra_body=extra, **options)

    return create


def test_the_answer_is_the_librarys(chat, llm):
    shared = {"temperature": 1.3, "top_p": 0.95, "presence_penalty": 0.5, "max_tokens": 30}
    reply = chat(extra={"top_k": 40, "min_p": 0.01, "repeat_penalty": 1.3}, **shared)
    expected = llm.chat(HELLO, seed=1, top_k=40, min_p=0.01, repetition_penalty=1.3, **shared)
    assert reply.choices[0].message.content == expected.text
    assert reply.usage.prompt_tokens == expected.usage.prompt_tokens
    assert reply.usage.total_tokens == expected.usage.total_tokens
    assert reply.model == llm.name


def test_max_completion_tokens_beside_a_null_max_tokens(chat):
    reply = chat(max_completion_tokens=3, max_tokens=None)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (3, "length")


def test_a_stream_joins_to_the_whole_answer_and_ends_with_its_usage(chat):
    chat(n=3)  # so that both find the prompt in the cache
    whole = chat(n=3, max_tokens=12)
    *chunks, last = chat(n=3, max_tokens=12, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage) == ([], whole.usage)
    assert all(chunk.usage is None and chunk.id == last.id for chunk in chunks)
    for choice in whole.choices:
        pieces = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
        assert pieces[0].delta.role == "assistant"
        assert "".join(piece.delta.content or "" for piece in pieces) == choice.message.content
        assert [p.finish_reason for p in pieces if p.finish_reason] == [choice.finish_reason]
    assert len({choice.message.content for choice in whole.choices}) == 3
    assert whole.usage.prompt_tokens == chat().usage.prompt_tokens


def test_a_stream_has_no_usage_unless_asked(server):
    reply = server.send(
        "/v1/chat/completions", {"messages": HELLO, "max_tokens": 2, "stream": True}
    )
    assert all(event["choices"] and "usage" not in event for event in reply.events)
    assert reply.text.endswith("\n\ndata: [DONE]\n\n")


def test_logprobs_are_the_raw_ones_and_strict_json(server, llm):
    body = {"messages": HELLO, "max_tokens": 4, "top_k": 1, "logprobs": True, "top_logprobs": 5}
    reply = server.send("/v1/chat/completions", body | {"return_token_ids": True}).json
    tokens = reply["choices"][0]["logprobs"]["content"]
    logits = llm.logits(reply["prompt_token_ids"])[-1]
    total = math.log(sum(map(math.exp, logits)))
    best = sorted(logits, reverse=True)[:5]
    assert [t["logprob"] + total for t in tokens[0]["top_logprobs"]] == pytest.approx(
        best, abs=1e-4
    )
    assert [token["id"] for token in tokens] == reply["choices"][0]["token_ids"]
    events = server.send("/v1/chat/completions", body | {"stream": True}).events
    assert [t for e in events[1:] for t in e["choices"][0]["logprobs"]["content"]] == tokens


def test_part_of_a_character_keeps_its_bytes(chat):
    tokens = chat(extra=saying("é"), logprobs=True).choices[0].logprobs.content
    assert [(t.token, t.bytes) for t in tokens[:2]] == [
        (r"bytes:\xc3", [195]),
        (r"bytes:\xa9", [169]),
    ]


def test_a_repeated_prompt_comes_from_the_cache(chat):
    messages = [{"role": "user", "content": "Something new, " * 20}]
    first, second = (chat(messages, max_tokens=1).usage for _ in range(2))
    assert first.prompt_tokens_details.cached_tokens < 20
    assert second.prompt_tokens_details.cached_tokens > 100


def test_stop_strings(chat):
    choice = chat(extra=saying("one, two"), stop=",").choices[0]
    assert (choice.message.content, choice.finish_reason) == ("one", "stop")


def test_a_tool_call_whole_and_streamed(server, chat):
    options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    options |= {"reasoning_effort": "none", "seed": 1}
    with server.openai.chat.completions.stream(model="", messages=HELLO, **options) as stream:
        streamed = stream.get_final_completion()
    for reply in (chat(**options), streamed):
        (choice,) = reply.choices
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
        assert json.loads(call.function.arguments) == ARGUMENTS

    result = {"role": "tool", "tool_call_id": call.id, "content": "sunny"}
    again = chat([*HELLO, choice.message, result], {"return_token_ids": True}, tools=TOOLS)
    prompt = server.send("/detokenize", {"tokens": again.prompt_token_ids}).json["prompt"]
    assert '{"city": "Zürich", "days": 3}' in prompt and "sunny" in prompt


def test_response_formats(server, chat):
    class Verdict(pydantic.BaseModel):
        guilty: bool

    parse = server.openai.chat.completions.parse
    verdict = parse(
        model="", messages=HELLO, response_format=Verdict, seed=1, reasoning_effort="none"
    )
    assert isinstance(verdict.choices[0].message.parsed, Verdict)
    schema = {"type": "json_schema", "json_schema": {"name": "w", "schema": SCHEMA}}
    assert (
        json.loads(chat(extra=NO_THINKING, response_format=schema).choices[0].message.content)
        == ARGUMENTS
    )
    closed = chat(
        extra=NO_THINKING, response_format={"type": "json_object"}, logit_bias={ord("}"): 100}
    )
    assert json.loads(closed.choices[0].message.content) == {}


def test_reasoning_is_apart_and_counts_towards_the_limit(chat):
    reply = chat(extra=saying("Yes") | MUSING, reasoning_effort="low")
    message = reply.choices[0].message
    assert (message.reasoning_content, message.content) == ("mmmmm", "Yes")
    assert (
        5 <= reply.usage.completion_tokens_details.reasoning_tokens < reply.usage.completion_tokens
    )

    thinking = {"chat_template_kwargs": {"enable_thinking": True}}
    deltas = [c.choices[0].delta for c in chat(extra=MUSING | thinking, max_tokens=3, stream=True)]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "mmm"
    assert not any(delta.content for delta in deltas)

    off = chat(extra=MUSING, reasoning_effort="none", max_tokens=3)
    assert off.choices[0].message.content == "mmm"


def test_what_real_clients_send(server, chat):
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Hi", "cache_control": {}}]},
        {"role": "assistant", "content": "Once upon"},
    ]
    extra = {"top_k": -1, "typical_p": 1.0, "cache_prompt": True, "return_token_ids": True}
    extra |= {"continue_final_message": True, "add_generation_prompt": False}
    harmless = {"user": "u", "metadata": {"a": "b"}, "store": False, "tools": [], "stop": []}
    reply = chat(messages, extra | saying(" a time"), max_tokens=-1, seed=-1, **harmless)
    prompt = server.send("/detokenize", {"tokens": reply.prompt_token_ids}).json["prompt"]
    assert "Be brief." in prompt and prompt.endswith("<|im_start|>assistant\nOnce upon")
    assert reply.choices[0].message.content == " a time"


def test_seed_minus_one_is_random(chat):
    assert len({chat(seed=-1).choices[0].message.content for _ in range(3)}) > 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_beyond_the_context(chat, stream):
    with pytest.raises(openai.BadRequestError, match=r"2,?048") as refusal:
        chat([{"role": "user", "content": "x" * 3000}], stream=stream)
    assert refusal.value.code == "context_length_exceeded"
