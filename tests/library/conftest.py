import pytest
import tiny

import forwardpass as fp


@pytest.fixture(scope="package")
def llm():
    with fp.LLM(tiny.path(), threads=1, context=512) as llm:
        yield llm


@pytest.fixture(params=["whole", "streamed"])
def ask(request):
    """Calls `chat` or `generate`, or its stream, whose deltas must join to the completion."""

    def ask(llm, method, *arguments, **options):
        if request.param == "whole":
            return getattr(llm, method)(*arguments, **options)
        *_, last = deltas = list(getattr(llm, f"stream_{method}")(*arguments, **options))
        reply = last.completion
        assert [delta.finish_reason for delta in deltas[:-1]] == [None] * (len(deltas) - 1)
        assert "".join(delta.text for delta in deltas) == reply.text
        assert "".join(delta.reasoning for delta in deltas) == (reply.reasoning or "")
        assert [token for delta in deltas for token in delta.token_ids] == reply.token_ids
        assert [each for delta in deltas for each in delta.logprobs or ()] == (reply.logprobs or [])
        for index, call in enumerate(reply.tool_calls):
            pieces = [each for delta in deltas for each in delta.tool_calls if each.index == index]
            assert (pieces[0].id, pieces[0].name) == (call.id, call.name)
            assert "".join(piece.arguments for piece in pieces) == call.arguments_json
        return reply

    return ask
