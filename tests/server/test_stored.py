"""Responses that later requests continue."""

import openai
import pytest
from server_cases import FUNCTION, HELLO, NO_THINKING, saying

from forwardpass.server.errors import Refusal
from forwardpass.server.protocols.stored import StoredResponses

MORE = [{"role": "user", "content": "More"}]


@pytest.fixture
def create(server):
    return lambda **fields: server.openai.responses.create(model="any", **fields)


def test_a_chain_is_the_whole_conversation_without_earlier_instructions(server, create):
    first = create(input="Hello", instructions="Be brief.", extra_body=saying("Hi"))
    *_, done = create(
        input="More", previous_response_id=first.id, stream=True, extra_body=saying("No")
    )
    assert done.response.previous_response_id == first.id
    server.openai.responses.delete(first.id)  # its successor has all that it needs

    options = {"max_output_tokens": 8, "extra_body": {"seed": 1}}
    chained = create(input=MORE, previous_response_id=done.response.id, **options)
    whole = create(input=[*HELLO, *first.output, *MORE, *done.response.output, *MORE], **options)
    assert chained.usage.input_tokens == whole.usage.input_tokens
    assert chained.output_text == whole.output_text
    assert server.openai.responses.retrieve(chained.id) == chained


def test_a_result_follows_a_stored_call_or_a_reference_to_it(create):
    tools = [{"type": "function", "strict": True, **FUNCTION}]
    choice = {"type": "function", "name": "weather"}
    first = create(input="Hello", tools=tools, tool_choice=choice, extra_body=NO_THINKING)
    (call,) = first.output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}
    ways = [
        {"input": [*HELLO, call, result]},
        {"input": [result], "previous_response_id": first.id},
        {"input": [*HELLO, {"type": "item_reference", "id": call.id}, result]},
    ]
    assert len({create(**way, max_output_tokens=1).usage.input_tokens for way in ways}) == 1


def test_references_count_as_what_they_stand_for():
    store, id = StoredResponses(8 << 20), "a" * 24
    store.keep([], {"id": f"resp_{id}", "output": [{"id": f"msg_{id}00", "text": "a" * 2**20}]})
    with pytest.raises(Refusal, match="refers to over 64 MiB"):
        store.order(None, {"input": [{"id": f"msg_{id}00"}] * 100_000})


def test_what_is_not_stored_says_so(server, create):
    unstored, deleted = (create(input="a", max_output_tokens=1, store=s) for s in (False, True))
    assert (unstored.store, deleted.store) == (False, True)
    assert server.send(f"/v1/responses/{deleted.id}", None, {}, "DELETE").status == 401
    server.openai.responses.delete(deleted.id)
    for id in (unstored.id, deleted.id):
        for use in (server.openai.responses.retrieve, server.openai.responses.delete):
            with pytest.raises(openai.NotFoundError):
                use(id)
        with pytest.raises(openai.BadRequestError, match="not found") as refusal:
            create(input="a", previous_response_id=id)
        assert refusal.value.code == "previous_response_not_found"


def test_the_least_recently_used_make_room():
    store = StoredResponses(4500)
    for id in "abcd":
        assert store.keep("x" * 1000, {"id": id})
        assert store.get("a") == {"id": "a"}
    assert not store.keep("x" * 4500, {"id": "large"})
    assert [store.get(id)["id"] for id in "cd"] == ["c", "d"]
    for id in ("b", "large"):
        with pytest.raises(Refusal, match="most recently used"):
            store.get(id)
