"""No part of a body is lost on its way to a `Request`."""

import pytest
from server_cases import HELLO

from forwardpass.errors import RequestError
from forwardpass.server.protocols.chat import ChatBody
from forwardpass.server.protocols.responses_body import ResponsesBody


def test_all_the_reasoning_of_a_turn_is_kept():
    first, second = ({"type": "reasoning", "content": text} for text in ("One", "Two"))
    items = [*HELLO, first, {"role": "assistant", "content": "Hm"}, second, *HELLO]
    turn = ResponsesBody.read({"input": items}).request().messages[1]
    assert turn == {"role": "assistant", "content": "Hm", "reasoning_content": "One\n\nTwo"}


def test_reasoning_does_not_hide_thinking():
    both = {"reasoning": {"summary": "auto"}, "thinking": {"type": "disabled"}}
    assert ChatBody.read({"messages": HELLO, **both}).request().thinking is False
    both = {"reasoning": {"effort": "high"}, "thinking": {"budget_tokens": 7}}
    request = ChatBody.read({"messages": HELLO, **both}).request()
    assert request.template_variables == {"reasoning_effort": "high"}
    assert request.sampling.reasoning_budget == 7


def test_penalties_that_look_back_at_nothing_are_off():
    penalties = {"repeat_penalty": 2, "presence_penalty": 1, "frequency_penalty": 1}
    got = ChatBody.read({"messages": HELLO, "repeat_last_n": 0, **penalties}).request().sampling
    assert (got.repetition_penalty, got.presence_penalty, got.frequency_penalty) == (1, 0, 0)


def test_a_harmless_tool_is_no_list_of_tools():
    with pytest.raises(RequestError, match=r"tools: .* list"):
        ResponsesBody.read({"input": "Hi", "tools": {"type": "web_search"}})
