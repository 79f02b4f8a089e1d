"""The body of OpenAI's /v1/responses, and the `Request` that it stands for."""

from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from forwardpass.llm.request import Request
from forwardpass.server.errors import Json
from forwardpass.server.protocols.choices import NamedSchema, PlainFormat
from forwardpass.server.protocols.fields import (
    BY_TYPE,
    OR_TEXT,
    SMALL,
    Fields,
    History,
    Limit,
    Many,
)
from forwardpass.server.protocols.options import (
    REASONING_BUDGETS,
    ChatOptions,
    Effort,
    Function,
    named_tool,
    tool_call,
)
from forwardpass.server.settings import MAX_TOP_LOGPROBS


class Text(History):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


Texts = Annotated[Many[Annotated[Text, BY_TYPE]], OR_TEXT]


class Message(History):
    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: Texts


class Thought(History):
    type: Literal["reasoning"]
    content: Texts = []
    summary: Texts = []


class FunctionCall(History):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class FunctionOutput(History):
    type: Literal["function_call_output"]
    call_id: str
    output: Texts


def _as_items(given: object) -> object:
    """A string stands for a user message, and a message may leave out its type."""
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(items, list):
        return items
    return [{"type": "message", **item} if isinstance(item, dict) else item for item in items]


Item = Annotated[Message | Thought | FunctionCall | FunctionOutput, BY_TYPE]


class Tool(Function):
    NEUTRAL = {"defer_loading": False}
    type: Literal["function"]


class NamedTool(Fields):
    type: Literal["function"]
    name: str


class SchemaFormat(NamedSchema):
    type: Literal["json_schema"]


class TextOptions(Fields):
    NEUTRAL = {"verbosity": "medium"}
    format: Annotated[PlainFormat | SchemaFormat, BY_TYPE] = PlainFormat(type="text")


class Reasoning(Fields):
    HARMLESS = {"summary", "generate_summary"}  # the whole reasoning is returned anyway
    NEUTRAL = {"context": "auto", "mode": "standard"}
    effort: Effort | None = None


class ResponsesBody(ChatOptions):
    HARMLESS = {*ChatOptions.HARMLESS, "stream_options", "client_metadata", "max_tool_calls"}
    NEUTRAL = {**ChatOptions.NEUTRAL, "background": False, "truncation": "disabled"}

    input: Annotated[Many[Item], BeforeValidator(_as_items)]
    instructions: str | None = None
    max_output_tokens: Limit | None = None
    include: Many[str] = []
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    tools: Annotated[Many[Annotated[Tool, BY_TYPE]], SMALL] = []
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()

    def request(self) -> Request:
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        wants_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        choice = self.tool_choice
        return Request(
            messages=system + _as_messages(self.input),
            sampling=self.sampling(
                max_tokens=self.max_output_tokens,
                logprobs=self.top_logprobs if wants_logprobs else None,
                reasoning_budget=REASONING_BUDGETS.get(self.reasoning.effort or ""),
                **self.text.format.constraint(),
            ),
            tools=[tool.as_tool() for tool in self.tools] or None,
            tool_choice=choice if isinstance(choice, str) else named_tool(choice.name),
            parallel_tool_calls=self.parallel_tool_calls,
            **self.reasoning_fields(self.reasoning.effort),
        )


def _as_messages(items: Iterable[Item]) -> list[Json]:
    """The reasoning, text and calls of one assistant turn are separate items, but one message."""
    messages: list[Json] = []

    def assistant() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in items:
        match item:
            case Message(role="assistant"):
                message = assistant()
                message["content"] += ("\n\n" if message["content"] else "") + _joined(item.content)
            case Message():
                messages.append({"role": item.role, "content": _joined(item.content)})
            case Thought():
                assistant()["reasoning_content"] = _joined(item.content or item.summary)
            case FunctionCall():
                call = tool_call(item.call_id, item.name, item.arguments)
                assistant().setdefault("tool_calls", []).append(call)
            case FunctionOutput():
                output = _joined(item.output)
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": output})
    return messages


def _joined(parts: Iterable[Text]) -> str:
    return "\n\n".join(part.text for part in parts)
