"""OpenAI's /v1/chat/completions. Its messages and tools are already in the library's format."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Annotated, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from forwardpass.errors import RequestError
from forwardpass.llm.request import Request
from forwardpass.llm.results import Completion, Delta
from forwardpass.llm.service import Service
from forwardpass.sampling.logprobs import TokenLogprob
from forwardpass.server.errors import Json
from forwardpass.server.protocols.billing import unbilled
from forwardpass.server.protocols.call import Event
from forwardpass.server.protocols.choices import ChoiceCall, ChoiceOptions
from forwardpass.server.protocols.fields import BY_TYPE, FEW_TOOLS, Fields, Limit, Many
from forwardpass.server.protocols.logprobs import chat_logprobs
from forwardpass.server.protocols.options import REASONING_BUDGETS, ChatOptions, Effort
from forwardpass.server.protocols.tables.chat import CHAT
from forwardpass.server.protocols.tools import (
    Custom,
    Function,
    Toolbox,
    custom_call,
    custom_input,
    tool_call,
)
from forwardpass.server.settings import MAX_TOP_LOGPROBS


class FunctionTool(Fields):
    type: Literal["function"]
    tool: Function = Field(alias="function")


class CustomTool(Fields):
    type: Literal["custom"]
    tool: Custom = Field(alias="custom")


def _typed(tool: object) -> object:
    return {**tool, "type": tool.get("type") or "function"} if isinstance(tool, dict) else tool


Tool = Annotated[FunctionTool | CustomTool, BY_TYPE, BeforeValidator(_typed)]


class Reasoning(Fields):
    """As OpenRouter spells it, under `reasoning`, and DeepSeek, under `thinking`."""

    effort: Effort | None = None
    enabled: bool | None = None
    type: Literal["enabled", "adaptive", "disabled"] | None = None
    budget: int | None = Field(
        default=None, validation_alias=AliasChoices("max_tokens", "budget_tokens")
    )

    def thinks(self) -> bool | None:
        return self.type != "disabled" if self.type else self.enabled


class ChatBody(ChoiceOptions, ChatOptions):
    TABLE = CHAT

    messages: Many[Json]
    max_completion_tokens: Limit | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    tools: Annotated[Many[Tool], FEW_TOOLS] = []
    tool_choice: Literal["auto", "none", "required"] | Json | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    reasoning: Reasoning = Reasoning()
    thinking: Reasoning = Reasoning()
    answer_start: Many[int] = []
    # vLLM's clients spell out what the last message's role already says.
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    @cached_property
    def toolbox(self) -> Toolbox:
        return Toolbox(given.tool for given in self.tools)

    def request(self) -> Request:
        self._check_continuation()
        reasoning = self.thinking.model_copy(update=self.reasoning.model_dump(exclude_none=True))
        limit, budget = self.max_completion_tokens, reasoning.budget
        effort = self.effort(self.reasoning_effort or reasoning.effort)
        sampling = self.sampling(
            max_tokens=self.max_tokens if limit is None else limit,
            logprobs=self.top_logprobs if self.logprobs or self.top_logprobs else None,
            reasoning_budget=REASONING_BUDGETS.get(effort or "") if budget is None else budget,
        )
        return Request(
            messages=[*map(_with_function_calls, unbilled(self.messages))],
            sampling=sampling,
            n=self.n,
            answer_start=self.answer_start,
            parallel_tool_calls=self.parallel_tool_calls,
            **self.toolbox.request_fields(self.tool_choice),
            **self.reasoning_fields(effort, reasoning.thinks()),
        )

    def _check_continuation(self) -> None:
        continues = bool(self.messages) and self.messages[-1].get("role") == "assistant"
        implied = {"continue_final_message": continues, "add_generation_prompt": not continues}
        for name, value in implied.items():
            if getattr(self, name) not in (None, value):
                rule = "a last message is continued if, and only if, it is the assistant's"
                raise RequestError(f"{name} must be {str(value).lower()} here: {rule}", name)


def _with_function_calls(message: Json) -> Json:
    def as_function(call: object) -> object:
        match call:
            case {"id": str(id), "custom": {"name": str(name), "input": str(text)}}:
                return custom_call(id, name, text)
        return call

    if isinstance(calls := message.get("tool_calls"), list):
        return {**message, "tool_calls": [*map(as_function, calls)]}
    return message


class ChatCall(ChoiceCall):
    ID_PREFIX = "chatcmpl-"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, service: Service, body: Json) -> None:
        self.body = ChatBody.read(body)
        # The arguments so far of each streamed call of a custom tool, by choice and call.
        self.custom: dict[tuple[int, int], str] = {}
        super().__init__(service, self.body)

    def requests(self) -> Iterator[Request]:
        yield self.body.request()

    def response(self, completions: Sequence[Completion]) -> Json:
        choices = (self._choice(c) | {"message": self._message(c)} for c in completions)
        return {
            **self.envelope("chat.completion", choices),
            **self.ids(prompt_token_ids=self.prompts[0].token_ids),
            "usage": self.usage(completions),
        }

    def start(self) -> Iterator[Event]:
        for index in range(self.body.n):
            choice = self._choice(Delta(index)) | {"delta": {"role": "assistant", "content": ""}}
            yield self.chunk(choice) | self.ids(prompt_token_ids=self.prompts[0].token_ids)

    def update(self, prompt_index: int, delta: Delta) -> Iterator[Event]:
        parts = {
            "reasoning_content": delta.reasoning,
            "content": delta.text,
            "tool_calls": [*self._call_pieces(delta)],
        }
        gained = {name: part for name, part in parts.items() if part}
        if gained or delta.logprobs or delta.completion or self.body.return_token_ids:
            yield self.chunk(self._choice(delta) | {"delta": gained})

    def _choice(self, result: Completion | Delta) -> Json:
        return {
            "index": result.index,
            "logprobs": self._logprobs(result.logprobs),
            "finish_reason": result.finish_reason,
            **self.ids(token_ids=result.token_ids),
        }

    def _logprobs(self, logprobs: list[TokenLogprob] | None) -> Json | None:
        if logprobs is None:
            return None
        return {"content": chat_logprobs(self.service.vocabulary, logprobs), "refusal": None}

    def _message(self, completion: Completion) -> Json:
        if not (calls := completion.tool_calls):
            return completion.message
        written = [self._call(call.id, call.name, call.arguments_json) for call in calls]
        return completion.message | {"content": completion.text or None, "tool_calls": written}

    def _call(self, id: str, name: str, arguments: str) -> Json:
        if not self.body.toolbox.callee(name).is_custom:
            return tool_call(id, name, arguments)
        custom = {"name": name, "input": custom_input(arguments)}
        return {"id": id, "type": "custom", "custom": custom}

    def _call_pieces(self, delta: Delta) -> Iterator[Json]:
        """A custom tool's text is sent whole, with the choice's last chunk."""
        for piece in delta.tool_calls:
            key, head = (delta.index, piece.index), {"index": piece.index}
            if piece.id is not None and self.body.toolbox.callee(piece.name or "").is_custom:
                self.custom[key] = piece.arguments
                yield head | self._call(piece.id, piece.name or "", "")
            elif piece.id is not None:
                yield head | self._call(piece.id, piece.name or "", piece.arguments)
            elif key in self.custom:
                self.custom[key] += piece.arguments
            else:
                yield head | {"function": {"arguments": piece.arguments}}
        for (choice, index), arguments in self.custom.items():
            if delta.completion and choice == delta.index:
                yield {"index": index, "custom": {"input": custom_input(arguments)}}
