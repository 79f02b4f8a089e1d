"""The body of Anthropic's /v1/messages, and the `Request` that it stands for."""

import json
from collections.abc import Iterable, Iterator
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from forwardpass.llm.request import Request
from forwardpass.server.errors import Json
from forwardpass.server.protocols.billing import unbilled, without_billing
from forwardpass.server.protocols.content import Piece, base64_picture, content_of
from forwardpass.server.protocols.fields import (
    BY_TYPE,
    FEW_TOOLS,
    OR_TEXT,
    Fields,
    History,
    Limit,
    Many,
    Schema,
    Stops,
)
from forwardpass.server.protocols.options import REASONING_BUDGETS, ChatOptions, Effort
from forwardpass.server.protocols.tables.messages import MESSAGES
from forwardpass.server.protocols.tools import named_tool, tool_call


class Text(History):
    type: Literal["text"]
    text: str


Texts = Annotated[Many[Annotated[Text, BY_TYPE]], OR_TEXT]


class PictureSource(History):
    type: Literal["base64"]
    data: str


class Picture(History):
    type: Literal["image"]
    source: PictureSource


class PlainSource(History):
    type: Literal["text"]
    content: Texts = Field(alias="data")


class BlockSource(History):
    type: Literal["content"]
    content: Annotated[Many[Annotated[Text | Picture, BY_TYPE]], OR_TEXT]


class Document(History):
    type: Literal["document"]
    source: Annotated[PlainSource | BlockSource, BY_TYPE]
    title: str = ""
    context: str = ""

    @property
    def pieces(self) -> list[Piece]:
        first, *others = [*_pieces(self.source.content)] or [""]
        if isinstance(first, str):
            return ["\n".join(filter(None, [self.title, self.context, first])), *others]
        return ["\n".join(filter(None, [self.title, self.context])), first, *others]


class SearchResult(History):
    type: Literal["search_result"]
    title: str
    source: str
    content: Texts

    @property
    def text(self) -> str:
        return "\n".join([self.title, self.source, _joined(self.content)])


class ToolReference(History):
    """A tool that a search has found. It is among the request's, which the model sees anyway."""

    type: Literal["tool_reference"]
    text: str = Field(alias="tool_name")


Readable = Text | Picture | Document | SearchResult


class Thought(History):
    type: Literal["thinking"]
    thinking: str


class ToolUse(History):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json | str  # a string is what a stream had sent when it was cut


class ToolResult(History):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Many[Annotated[Readable | ToolReference, BY_TYPE]], OR_TEXT] = []
    is_error: bool = False

    def as_message(self) -> Json:
        content = content_of(_pieces(self.content))
        if self.is_error and isinstance(content, str):
            content = f"Error: {content}"
        elif self.is_error:
            content = content_of(["Error: ", *content])
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content}


class Format(Fields):
    type: Literal["json_schema"]
    content: Schema = Field(alias="schema")


class OutputConfig(Fields):
    effort: Effort | None = None
    format: Format | None = None


class UserTurn(History):
    role: Literal["user", "system"]
    content: Annotated[Many[Annotated[Readable | ToolResult, BY_TYPE]], OR_TEXT]
    # Only in a system message.
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: OutputConfig = OutputConfig()

    def as_messages(self) -> Iterator[Json]:
        results = [block for block in self.content if isinstance(block, ToolResult)]
        yield from (result.as_message() for result in results)
        if len(results) < len(self.content) or (not results and self.role == "user"):
            yield {"role": self.role, "content": content_of(_pieces(self.content))}


class AssistantTurn(History):
    role: Literal["assistant"]
    content: Annotated[Many[Annotated[Readable | Thought | ToolUse, BY_TYPE]], OR_TEXT]

    def as_messages(self) -> Iterator[Json]:
        message: Json = {"role": "assistant", "content": content_of(_pieces(self.content))}
        if thoughts := [block.thinking for block in self.content if isinstance(block, Thought)]:
            message["reasoning_content"] = "\n\n".join(thoughts)
        if uses := [block for block in self.content if isinstance(block, ToolUse)]:
            message["tool_calls"] = [tool_call(use.id, use.name, use.input) for use in uses]
        yield message


Turn = Annotated[UserTurn | AssistantTurn, Field(discriminator="role")]


class Tool(Fields):
    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    parameters: Json = Field(alias="input_schema")
    strict: bool | None = None
    input_examples: Many[Json] = []

    def as_tool(self) -> Json:
        function = self.model_dump(exclude={"type", "input_examples"}, exclude_none=True)
        if self.input_examples:  # every template shows a description, and few show more
            lines = (json.dumps(example, ensure_ascii=False) for example in self.input_examples)
            examples = "\n".join(["Examples of input:", *lines])
            function["description"] = f"{self.description or ''}\n\n{examples}".lstrip()
        return {"type": "function", "function": function}


class ToolChoice(Fields):
    type: Literal["auto", "any", "none", "tool"]
    name: str = ""
    disable_parallel_tool_use: bool = False

    def as_choice(self) -> str | Json:
        if self.type == "tool":
            return named_tool(self.name)
        return "required" if self.type == "any" else self.type


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = None


class MessagesBody(ChatOptions):
    TABLE = MESSAGES

    messages: Annotated[Many[Turn], BeforeValidator(unbilled)]
    system: Annotated[Texts, BeforeValidator(without_billing)] = []
    max_tokens: Limit | None = None
    stop_sequences: Stops | None = None
    tools: Annotated[Many[Tool], FEW_TOOLS] = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking = Thinking(type="disabled")  # this API's own default
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None  # the beta's name for `output_config.format`

    def request(self) -> Request:
        thinks, budget = self._thinks(), self.thinking.budget_tokens
        configs = [self.output_config, *(turn.output_config for turn in self._user_turns())]
        efforts = [config.effort for config in configs if config.effort]
        effort = self.effort(efforts[-1] if efforts and thinks else None)
        format = self.output_config.format or self.output_format
        return Request(
            messages=[*self._conversation()],
            sampling=self.sampling(
                max_tokens=self.max_tokens,
                stop=self.stop_sequences,
                json_schema=format.content if format else None,
                reasoning_budget=REASONING_BUDGETS.get(effort or "") if budget is None else budget,
            ),
            tools=[tool.as_tool() for tool in self.tools] or None,
            tool_choice=self.tool_choice.as_choice(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            **self.reasoning_fields(effort, thinks),
        )

    def _user_turns(self) -> list[UserTurn]:
        return [turn for turn in self.messages if isinstance(turn, UserTurn)]

    def _thinks(self) -> bool:
        if self.thinking.type == "between_tools":
            last = [turn for turn in self._user_turns() if turn.role == "user"][-1:]
            return any(isinstance(block, ToolResult) for turn in last for block in turn.content)
        return self.thinking.type != "disabled"

    def _conversation(self) -> Iterator[Json]:
        if system := _joined(self.system):
            yield {"role": "system", "content": system}
        asked = [n for n, turn in enumerate(self.messages) if turn.role == "user"]
        for n, turn in enumerate(self.messages):
            is_passing = isinstance(turn, UserTurn) and turn.clear_at == "next_user_message"
            if not (is_passing and asked and n < asked[-1]):
                yield from turn.as_messages()


def _pieces(blocks: Iterable[History]) -> Iterator[Piece]:
    for block in blocks:
        match block:
            case Text() | SearchResult() | ToolReference():
                yield block.text
            case Document():
                yield from block.pieces
            case Picture(source=PictureSource(data=data)):
                yield base64_picture(data)


def _joined(blocks: Iterable[Text]) -> str:
    return "\n\n".join(block.text for block in blocks)
