"""A whole tool exchange on real weights. Set FORWARDPASS_TOOL_MODEL to run it, as in

FORWARDPASS_TOOL_MODEL=HuggingFaceTB/SmolLM2-1.7B-Instruct pytest tests/server/test_real_tools.py
"""

import json
import os

import pydantic
import pytest
from serving import serve

MODEL = os.environ.get("FORWARDPASS_TOOL_MODEL")
pytestmark = pytest.mark.skipif(not MODEL, reason="FORWARDPASS_TOOL_MODEL names no model")

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "The weather in a city now.", "parameters": CITY}
QUESTION = {"role": "user", "content": "What is the weather in Paris?"}
RESULT = '{"celsius": 17, "sky": "cloudy"}'


@pytest.fixture(scope="module")
def client():
    with serve(MODEL) as server:
        yield server.openai


def test_chat_completions(client):
    options = {"model": "any", "temperature": 0, "max_tokens": 80}
    options["tools"] = [{"type": "function", "function": WEATHER}]
    first = client.chat.completions.create(messages=[QUESTION], **options).choices[0]
    assert first.finish_reason == "tool_calls"
    (call,) = first.message.tool_calls
    assert call.function.name == "get_weather"
    assert json.loads(call.function.arguments) == {"city": "Paris"}

    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    second = client.chat.completions.create(messages=[QUESTION, first.message, result], **options)
    assert second.choices[0].finish_reason == "stop"
    assert "17" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens > 0


def test_streamed_responses(client):
    def respond(*items):
        tools = [{"type": "function", **WEATHER}]
        options = {"model": "any", "temperature": 0, "max_output_tokens": 80, "tools": tools}
        *_, last = client.responses.create(input=items, stream=True, **options)
        return last.response

    (call,) = respond(QUESTION).output
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Paris"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    answer = respond(QUESTION, call, result)
    assert [item.type for item in answer.output] == ["message"]
    assert "17" in answer.output_text


def test_an_answer_under_a_schema_ends_the_exchange(client):
    class Weather(pydantic.BaseModel):
        city: str
        celsius: int

    function = {"name": "get_weather", "arguments": '{"city": "Paris"}'}
    calls = [{"id": "a", "type": "function", "function": function}]
    reply = client.chat.completions.parse(
        model="any",
        messages=[
            QUESTION,
            {"role": "assistant", "tool_calls": calls},
            {"role": "tool", "tool_call_id": "a", "content": RESULT},
        ],
        tools=[{"type": "function", "function": {**WEATHER, "strict": True}}],
        response_format=Weather,
        temperature=0,
        max_tokens=80,
    )
    assert reply.choices[0].message.parsed == Weather(city="Paris", celsius=17)
