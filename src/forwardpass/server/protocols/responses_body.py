"""The body of OpenAI's /v1/responses, and the `Request` that it stands for."""

from collections.abc import Iterable
from functools import cached_property
from typing import Annotated, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from forwardpass.llm.request import Request
from forwardpass.server.errors import Json
from forwardpass.server.protocols.billing import unbilled, without_billing
from forwardpass.server.protocols.choices import NamedSchema, PlainFormat
from forwardpass.server.protocols.content import Piece, content_of, picture
from forwardpass.server.protocols.fields import (
    BY_TYPE,
    FEW_TOOLS,
    OR_TEXT,
    Fields,
    History,
    Limit,
    Many,
)
from forwardpass.server.protocols.options import REASONING_BUDGETS, ChatOptions, Effort
from forwardpass.server.protocols.tables.responses import RESPONSES
from forwardpass.server.protocols.tools import (
    SEARCH,
    Custom,
    Function,
    Namespace,
    Search,
    Toolbox,
    custom_call,
    tool_call,
)
from forwardpass.server.settings import MAX_TOP_LOGPROBS

Tools = Annotated[Many[Annotated[Function | Custom | Namespace | Search, BY_TYPE]], FEW_TOOLS]


class Text(History):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


Texts = Annotated[Many[Annotated[Text, BY_TYPE]], OR_TEXT]


class Picture(History):
    type: Literal["input_image"]
    image_url: str


Parts = Annotated[Many[Annotated[Text | Picture, BY_TYPE]], OR_TEXT]


class Message(History):
    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: Parts


class Thought(History):
    type: Literal["reasoning"]
    content: Texts = []
    summary: Texts = []


class FunctionCall(History):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class CustomCall(History):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str


class CallOutput(History):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: Parts


class SearchCall(History):
    type: Literal["tool_search_call"]
    call_id: str = ""
    execution: Literal["server", "client"] = "server"
    arguments: Json | str


class MoreTools(History):
    type: Literal["additional_tools", "tool_search_output"]
    call_id: str = ""
    execution: Literal["server", "client"] = "server"
    tools: Tools


def as_items(given: object) -> object:
    """A string stands for a user message."""
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


def _typed_items(given: object) -> object:
    """A message may leave out its type."""
    if not isinstance(items := as_items(given), list):
        return items
    return [{"type": "message", **item} if isinstance(item, dict) else item for item in items]


Item = Annotated[
    Message | Thought | FunctionCall | CustomCall | CallOutput | SearchCall | MoreTools, BY_TYPE
]


class SchemaFormat(NamedSchema):
    type: Literal["json_schema"]


class TextOptions(Fields):
    format: Annotated[PlainFormat | SchemaFormat, BY_TYPE] = PlainFormat(type="text")


class Reasoning(Fields):
    effort: Effort | None = None


class ResponsesBody(ChatOptions):
    TABLE = RESPONSES

    input: Annotated[Many[Item], BeforeValidator(_typed_items), BeforeValidator(unbilled)]
    previous_response_id: str | None = None  # `stored.py` has put its conversation in `input`
    store: bool = True
    instructions: Annotated[str, BeforeValidator(without_billing)] = ""
    max_output_tokens: Limit | None = None
    include: Many[str] = []
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    tools: Tools = []
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()

    @cached_property
    def toolbox(self) -> Toolbox:
        more = [tool for item in self.input if isinstance(item, MoreTools) for tool in item.tools]
        return Toolbox([*self.tools, *more])

    def request(self) -> Request:
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        wants_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        effort = self.effort(self.reasoning.effort)
        return Request(
            messages=system + _as_messages(self.input, self.toolbox),
            sampling=self.sampling(
                max_tokens=self.max_output_tokens,
                logprobs=self.top_logprobs if wants_logprobs else None,
                reasoning_budget=REASONING_BUDGETS.get(effort or ""),
                **self.text.format.constraint(),
            ),
            parallel_tool_calls=self.parallel_tool_calls,
            **self.toolbox.request_fields(self.tool_choice),
            **self.reasoning_fields(effort),
        )


def _as_messages(items: Iterable[Item], toolbox: Toolbox) -> list[Json]:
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
                said = message["content"]
                earlier = said if isinstance(said, list) else [said] if said else []
                message["content"] = content_of([*earlier, *_pieces(item.content)])
            case Message():
                messages.append({"role": item.role, "content": content_of(_pieces(item.content))})
            case Thought() if item.content or item.summary:
                message, thought = assistant(), _joined(item.content or item.summary)
                thoughts = [message.get("reasoning_content"), thought]
                message["reasoning_content"] = "\n\n".join(filter(None, thoughts))
            case FunctionCall() | CustomCall():
                name = toolbox.name_of(item.name, item.namespace)
                if isinstance(item, CustomCall):
                    call = custom_call(item.call_id, name, item.input)
                else:
                    call = tool_call(item.call_id, name, item.arguments)
                assistant().setdefault("tool_calls", []).append(call)
            case SearchCall(execution="client"):
                call = tool_call(item.call_id, SEARCH, item.arguments)
                assistant().setdefault("tool_calls", []).append(call)
            case MoreTools(execution="client"):
                found = f"Tools found: {', '.join(toolbox.names_of(item.tools)) or 'none'}"
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": found})
            case CallOutput():
                output = content_of(_pieces(item.output))
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": output})
    return messages


def _pieces(parts: Iterable[Text | Picture]) -> list[Piece]:
    return [part.text if isinstance(part, Text) else picture(part.image_url) for part in parts]


def _joined(parts: Iterable[Text]) -> str:
    return "\n\n".join(part.text for part in parts)
