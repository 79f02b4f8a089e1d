"""/v1/responses, through the `openai` package."""

import json
from itertools import groupby

import pytest
from server_cases import ARGUMENTS, FUNCTION, HELLO, MUSING, NO_THINKING, SCHEMA, saying

TOOLS = [{"type": "function", **FUNCTION, "strict": True}]


@pytest.fixture(params=["whole", "streamed"])
def respond(request, server):
    def create(input="Hello", extra=None, **options):
        options |= {"model": "any", "input": input, "extra_body": {"seed": 1} | (extra or {})}
        if request.param == "whole":
            return server.openai.responses.create(**options)
        with server.openai.responses.stream(**options) as stream:
            return list(stream)[-1].response

    return create


def test_the_answer_is_that_of_the_chat_api(server, respond):
    reply = respond(instructions="Be brief.", max_output_tokens=9, store=True)
    messages = [{"role": "system", "content": "Be brief."}, *HELLO]
    chat = server.openai.chat.completions.create(model="", messages=messages, max_tokens=9, seed=1)
    assert reply.output_text == chat.choices[0].message.content
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (chat.usage.prompt_tokens, 9)


def test_reasoning_and_a_schema(respond):
    text = {"format": {"type": "json_schema", "name": "w", "schema": SCHEMA}}
    reply = respond(extra=MUSING, reasoning={"effort": "high"}, text=text)
    assert [item.type for item in reply.output] == ["reasoning", "message"]
    assert reply.output[0].content[0].text == "mmmmm"
    assert (json.loads(reply.output_text), reply.status) == (ARGUMENTS, "completed")
    assert reply.usage.output_tokens_details.reasoning_tokens >= 5


def test_logprobs(respond):
    reply = respond(extra=saying("xy"), include=["message.output_text.logprobs"], top_logprobs=2)
    tokens = reply.output[0].content[0].logprobs[:2]
    assert [(token.token, len(token.top_logprobs)) for token in tokens] == [("x", 2), ("y", 2)]


def test_a_tool_exchange_gives_the_prompt_of_the_chat_api(server, respond):
    reply = respond(
        extra=NO_THINKING, tools=TOOLS, tool_choice={"type": "function", "name": "weather"}
    )
    (call,) = reply.output
    assert (call.type, call.name, json.loads(call.arguments)) == (
        "function_call",
        "weather",
        ARGUMENTS,
    )

    output = {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}
    said = {"role": "assistant", "content": [{"type": "output_text", "text": "I'll look."}]}
    again = respond([*HELLO, said, call, output], max_output_tokens=20)
    function = {"name": "weather", "arguments": call.arguments}
    calls = [{"id": call.call_id, "type": "function", "function": function}]
    messages = [
        *HELLO,
        {"role": "assistant", "content": "I'll look.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": call.call_id, "content": "sunny"},
    ]
    chat = server.openai.chat.completions.create(model="", messages=messages, max_tokens=20, seed=1)
    assert again.output_text == chat.choices[0].message.content


def test_the_order_of_events(server):
    options = {"reasoning": {"effort": "low"}, "extra_body": saying("Yes") | MUSING}
    events = list(server.openai.responses.create(model="", input="Hi", stream=True, **options))
    assert [event.sequence_number for event in events] == list(range(len(events)))

    def item(text):
        inside = ["content_part.added", f"{text}.delta", f"{text}.done", "content_part.done"]
        return ["output_item.added", *inside, "output_item.done"]

    kinds = [kind.removeprefix("response.") for kind, _ in groupby(e.type for e in events)]
    assert kinds == [
        "created",
        "in_progress",
        *item("reasoning_text"),
        *item("output_text"),
        "completed",
    ]
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == "Yes"
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert done == events[-1].response.output
