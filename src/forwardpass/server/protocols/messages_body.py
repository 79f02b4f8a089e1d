"""The body of Anthropic's /v1/messages, and the `Request` that it stands for."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Literal

from pydantic import Field

from forwardpass.llm.request import Request
from forwardpass.server.errors import Json
from forwardpass.server.protocols.fields import (
    BY_TYPE,
    OR_TEXT,
    SMALL,
    Fields,
    History,
    Limit,
    Many,
    Schema,
    Stops,
)
from forwardpass.server.protocols.options import (
    REASONING_BUDGETS,
    ChatOptions,
    Effort,
    Function,
    named_tool,
    tool_call,
)


class Text(History):
    type: Literal["text"]
    text: str


Texts = Annotated[Many[Annotated[Text, BY_TYPE]], OR_TEXT]


class Thought(History):
    type: Literal["thinking"]
    thinking: str


class ToolUse(History):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolResult(History):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Texts = []
    is_error: bool = False

    def as_message(self) -> Json:
        text = ("Error: " if self.is_error else "") + _joined(self.content)
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": text}


class UserTurn(History):
    role: Literal["user", "system"]
    content: Annotated[Many[Annotated[Text | ToolResult, BY_TYPE]], OR_TEXT]

    def as_messages(self) -> Iterator[Json]:
        results = [block for block in self.content if isinstance(block, ToolResult)]
        yield from (result.as_message() for result in results)
        if not results or len(results) < len(self.content):
            yield {"role": self.role, "content": _joined(self.content)}


class AssistantTurn(History):
    role: Literal["assistant"]
    content: Annotated[Many[Annotated[Text | Thought | ToolUse, BY_TYPE]], OR_TEXT]

    def as_messages(self) -> Iterator[Json]:
        message: Json = {"role": "assistant", "content": _joined(self.content)}
        if thoughts := [block.thinking for block in self.content if isinstance(block, Thought)]:
            message["reasoning_content"] = "\n\n".join(thoughts)
        if uses := [block for block in self.content if isinstance(block, ToolUse)]:
            message["tool_calls"] = [tool_call(use.id, use.name, use.input) for use in uses]
        yield message


class Tool(Function):
    HARMLESS = {"cache_control", "eager_input_streaming"}
    NEUTRAL = {"defer_loading": False}
    type: Literal["custom"] = "custom"
    parameters: Json = Field(alias="input_schema")


class ToolChoice(Fields):
    type: Literal["auto", "any", "none", "tool"]
    name: str = ""
    disable_parallel_tool_use: bool = False

    def as_choice(self) -> str | Json:
        if self.type == "tool":
            return named_tool(self.name)
        return "required" if self.type == "any" else self.type


class Thinking(Fields):
    HARMLESS = {"display"}
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None


class Format(Fields):
    type: Literal["json_schema"]
    content: Schema = Field(alias="schema")


class OutputConfig(Fields):
    effort: Effort | None = None
    format: Format | None = None


class MessagesBody(ChatOptions):
    HARMLESS = {
        *ChatOptions.HARMLESS,
        *("context_management", "diagnostics", "inference_geo", "speed"),
        *("user_profile_id", "workspace_id"),
    }

    messages: Many[Annotated[UserTurn | AssistantTurn, Field(discriminator="role")]]
    system: Texts = []
    max_tokens: Limit | None = None
    stop_sequences: Stops | None = None
    tools: Annotated[Many[Tool], SMALL] = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking = Thinking(type="disabled")  # this API's own default
    output_config: OutputConfig = OutputConfig()

    def request(self) -> Request:
        thinks, output = self.thinking.type != "disabled", self.output_config
        effort = output.effort if thinks else None
        budget = self.thinking.budget_tokens
        system = [{"role": "system", "content": _joined(self.system)}] if self.system else []
        return Request(
            messages=system + [message for turn in self.messages for message in turn.as_messages()],
            sampling=self.sampling(
                max_tokens=self.max_tokens,
                stop=self.stop_sequences,
                json_schema=output.format.content if output.format else None,
                reasoning_budget=REASONING_BUDGETS.get(effort or "") if budget is None else budget,
            ),
            tools=[tool.as_tool() for tool in self.tools] or None,
            tool_choice=self.tool_choice.as_choice(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            **self.reasoning_fields(effort, thinks),
        )


def _joined(blocks: Iterable[History]) -> str:
    return "\n\n".join(block.text for block in blocks if isinstance(block, Text))
