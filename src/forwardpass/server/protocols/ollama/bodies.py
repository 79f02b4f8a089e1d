"""The bodies of Ollama's API, and the `Request`s that they stand for."""

from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field

from forwardpass.errors import RequestError
from forwardpass.llm.request import Request
from forwardpass.sampling.settings import Sampling
from forwardpass.server.errors import Json
from forwardpass.server.protocols.content import base64_picture, content_of
from forwardpass.server.protocols.fields import (
    FEW_TOOLS,
    Fields,
    History,
    Limit,
    Many,
    Schema,
    Stops,
)
from forwardpass.server.protocols.options import REASONING_BUDGETS, ChatOptions, Effort
from forwardpass.server.protocols.tables import ollama as tables
from forwardpass.server.protocols.tools import Function, Toolbox, tool_call
from forwardpass.server.settings import MAX_TEXTS, MAX_TOP_LOGPROBS


class Body(Fields):
    model: str = ""
    keep_alive: float | str | None = None

    @property
    def is_empty(self) -> bool:
        """It then only loads its model, or with a `keep_alive` of 0 unloads it."""
        raise NotImplementedError


class ModelOptions(ChatOptions):
    stop: Stops | None = None
    max_tokens: Limit | None = None


def _with_whole_numbers(options: object) -> object:
    """To Go, all of JSON's numbers are floats, so clients may send a top_k of 40.0."""
    if not isinstance(options, dict):
        return options
    return {k: int(v) if isinstance(v, float) and v.is_integer() else v for k, v in options.items()}


class GeneratingBody(Body):
    stream: bool = True
    format: Literal["json"] | Schema | None = None
    think: bool | Effort | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    options: Annotated[ModelOptions, BeforeValidator(_with_whole_numbers)] = (
        ModelOptions.model_construct()
    )

    @classmethod
    def read(cls, body: Any) -> Self:
        """An option counts beside `options` too, where many applications put it."""
        if isinstance(options := body.get("options") or {}, dict):
            stray = body.keys() & tables.OPTIONS.keys() - cls.TABLE.keys()
            options = {name: body[name] for name in stray} | options
            body = {name: body[name] for name in body if name not in stray} | {"options": options}
        return super().read(body)

    @cached_property
    def settings(self) -> ModelOptions:
        think = self.options.think if self.think is None else self.think
        own = {"model": self.model, "stream": self.stream, "think": think}
        return self.options.model_copy(update=own)

    def sampling(self) -> Sampling:
        return self.settings.sampling(
            max_tokens=self.settings.max_tokens,
            stop=[stop for stop in self.settings.stop if stop] if self.settings.stop else None,
            logprobs=self.top_logprobs if self.logprobs or self.top_logprobs else None,
            reasoning_budget=REASONING_BUDGETS.get(self.settings.effort(None) or ""),
            json_object=self.format == "json",
            json_schema=self.format if isinstance(self.format, dict) else None,
        )

    def conversation(self, messages: list[Json], **more: Any) -> Request:
        reasoning = self.settings.reasoning_fields(self.settings.effort(None))
        return Request(messages=messages, sampling=self.sampling(), **reasoning, **more)


class CalledFunction(History):
    name: str
    arguments: Json | str = {}


class ToolCall(History):
    id: str = ""
    function: CalledFunction


class Message(History):
    role: str
    content: str = ""
    thinking: str = ""
    images: Many[str] = []
    tool_calls: Many[ToolCall] = []
    tool_name: str = ""
    tool_call_id: str = ""

    def as_message(self) -> Json:
        calls = [tool_call(c.id, c.function.name, c.function.arguments) for c in self.tool_calls]
        more = {
            "reasoning_content": self.thinking,
            "tool_calls": calls,
            "name": self.tool_name,
            "tool_call_id": self.tool_call_id,
        }
        message = {"role": self.role.lower(), "content": _content(self.content, self.images)}
        return message | {name: value for name, value in more.items() if value}


def _content(text: str, images: Sequence[str]) -> str | list[Json]:
    """A picture comes before its text."""
    return content_of([*map(base64_picture, images), text])


class Tool(Fields):
    function: Function


class ChatBody(GeneratingBody):
    TABLE = tables.CHAT

    messages: Many[Message] = []
    tools: Annotated[Many[Tool], FEW_TOOLS] = []
    tool_choice: Literal["auto", "none", "required"] | Json | None = None

    @property
    def is_empty(self) -> bool:
        return not self.messages

    def request(self) -> Request:
        toolbox = Toolbox(tool.function for tool in self.tools)
        messages = [message.as_message() for message in self.messages]
        return self.conversation(messages, **toolbox.request_fields(self.tool_choice))


class GenerateBody(GeneratingBody):
    TABLE = tables.GENERATE

    prompt: str = ""
    suffix: str = ""
    system: str = ""
    images: Many[str] = []
    raw: bool = False
    context: Many[int] = []  # the tokens of the conversation so far

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.suffix or self.images)

    def request(self, has_template: bool) -> Request:
        """As in Ollama, a model with no chat template continues the prompt as it is."""
        if self.images and self.context:
            raise RequestError("context can't hold pictures: use /api/chat", "context")
        if self.suffix:  # editors send their system prompt with it, and Ollama doesn't read that
            self._refuse("suffix", "images", "context")
            return Request(prompt=self.prompt, suffix=self.suffix, sampling=self.sampling())
        if self.raw or not (has_template or self.system or self.images):
            self._refuse("raw", *(["system", "images", "context"] if self.raw else []))
            return Request(prompt=self.prompt, sampling=self.sampling())
        system = [{"role": "system", "content": self.system}] if self.system else []
        user = {"role": "user", "content": _content(self.prompt, self.images)}
        return self.conversation([*system, user])

    def _refuse(self, mode: str, *names: str) -> None:
        for name in names:
            if getattr(self, name):
                raise RequestError(f"{name} needs the chat template, which {mode} leaves out", name)


def _as_texts(given: object) -> object:
    return ([given] if given else []) if isinstance(given, str) else given


class EmbedBody(Body):
    TABLE = tables.EMBED

    input: Annotated[Many[str], BeforeValidator(_as_texts), Field(max_length=MAX_TEXTS)] = []
    truncate: bool = True
    dimensions: int | None = None

    @property
    def is_empty(self) -> bool:
        return not self.input


class EmbeddingsBody(Body):
    TABLE = tables.EMBEDDINGS

    prompt: str = ""

    @property
    def is_empty(self) -> bool:
        return not self.prompt


class ShowBody(Fields):
    TABLE = tables.SHOW

    model: str = ""
    name: str = ""  # its older spelling
