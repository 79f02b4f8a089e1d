"""The one request that the library, the commands and every HTTP protocol translate to, and what
preparing makes of it.
"""

from __future__ import annotations

import datetime
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Literal

from forwardpass.errors import RequestError
from forwardpass.inspection.edits import Edit
from forwardpass.llm.keywords import KEYWORDS, check_keywords
from forwardpass.sampling.settings import Sampling, is_whole

if TYPE_CHECKING:
    from forwardpass.engine.job import RowHook
    from forwardpass.grammar.checker import Checker
    from forwardpass.grammar.labels import Labels
    from forwardpass.grammar.matcher import Matcher
    from forwardpass.images.views import Placed
    from forwardpass.text.prompt.infill import OtherFile
    from forwardpass.text.reply.reader import ReplyFormat, ReplyReader

Prompt = str | Sequence[int]
Message = Mapping[str, Any]  # in OpenAI's chat format
Conversation = str | Sequence[Message]  # a string is one user message

MAX_CHOICES = 128


@dataclass(frozen=True, kw_only=True)
class Request:
    prompt: Prompt | None = None  # continued as it is
    suffix: str | None = None  # the text after the answer, which then fills a gap
    messages: Conversation | None = None  # or templated; a last assistant message is continued
    sampling: Sampling = field(default_factory=Sampling)
    n: int = 1  # choices, which share the prompt's prefill
    lora: str | bool | None = None  # an adapter's name; False for none; None for the default
    overflow: Literal["error", "shift"] = "error"
    edits: Sequence[Edit] = ()  # of the forward pass, for this request alone

    # Only with messages.
    tools: Sequence[Mapping[str, Any]] | None = None  # in OpenAI's format, `strict` included
    tool_choice: str | Mapping[str, Any] | None = None  # auto, none, required, or which tool
    parallel_tool_calls: bool = True
    thinking: bool | None = None  # None leaves it to the model
    template_variables: Mapping[str, Any] | None = None
    date: datetime.date | None = None  # what the template takes for today

    # Not keywords of the library.
    limit_includes_reasoning: bool = False  # what `max_tokens` means over HTTP
    penalty_window: int | None = None  # how many tokens the penalties look back; by default, all
    untrusted: bool = False  # a stranger sent it, so it names no file, and its grammar has limits
    pictures: Sequence[object] = ()  # for a prompt of token ids: those whose rows it has
    other_files: Sequence[OtherFile] = ()  # with a suffix
    # Tokens that the answer starts with. All but the last are read as part of the prompt.
    answer_start: Sequence[int] = ()

    def __post_init__(self) -> None:
        if (self.prompt is None) == (self.messages is None):
            raise RequestError("give either a prompt or messages", "prompt")
        if not (is_whole(self.n) and 1 <= self.n <= MAX_CHOICES):
            raise RequestError(f"n must be from 1 to {MAX_CHOICES}, not {self.n!r}", "n")
        if self.overflow not in ("error", "shift"):
            message = f"overflow must be 'error' or 'shift', not {self.overflow!r}"
            raise RequestError(message, "overflow")
        if self.suffix is not None and (type(self.prompt) is not str or self.overflow == "shift"):
            raise RequestError("suffix needs a prompt that is text, and no shift", "suffix")
        edits = self.edits
        if not (isinstance(edits, list | tuple) and all(isinstance(e, Edit) for e in edits)):
            raise RequestError(f"edits must be a list of Edit, not {edits!r:.80}", "edits")
        if self.overflow == "shift" and any(edit.positions is not None for edit in edits):
            raise RequestError("a shift would move the edits' positions: use no overflow", "edits")
        for name in ("thinking", "parallel_tool_calls"):
            if not isinstance(value := getattr(self, name), bool | None):
                raise RequestError(f"{name} must be True or False, not {value!r}", name)
        if not isinstance(self.date, datetime.date | None):
            raise RequestError(f"date must be a datetime.date, not {self.date!r}", "date")
        for name in ("tools", "tool_choice", "thinking", "template_variables", "date"):
            if self.messages is None and getattr(self, name) is not None:
                raise RequestError(f"{name} needs the chat template: send messages", name)


@dataclass(frozen=True, kw_only=True)
class Prepared:
    """A request that has been checked and turned into tokens, and is ready to run."""

    request: Request
    sampling: Sampling  # with the model's defaults filled in
    token_ids: list[int]
    reply_start: int | None  # where the template's generation prompt begins
    views: Sequence[Placed] = ()  # of its pictures
    adapter: str | None
    hooks: Mapping[str, RowHook]  # edits, and a trace's recording
    hooks_from: int = 0
    grammar: Matcher | None  # for the whole reply: reasoning, calls and answer
    checker: Checker | None  # of the schemas behind that grammar
    labels: Labels | None  # the `choices`, if they compete whole
    known_answer: Sequence[int] = ()  # its tokens, where it is said again for a trace
    format: ReplyFormat | None  # a chat's
    new_reader: Callable[[], ReplyReader]
    end_tokens: frozenset[int]


_SAMPLING_KEYWORDS = {setting.name for setting in fields(Sampling)}


def as_input(prompt: Prompt | Sequence[Message]) -> dict[str, Any]:
    """The field of a `Request` for what may be text, token ids or messages."""
    is_chat = isinstance(prompt, list | tuple) and any(isinstance(m, Mapping) for m in prompt)
    return {"messages" if is_chat else "prompt": prompt}


def from_keywords(sampling: Sampling | None, keywords: Mapping[str, Any], **input: Any) -> Request:
    """Sorts the library's keywords into the request and its sampling, which they override."""
    check_keywords(keywords, KEYWORDS, "see the fields of Sampling")
    if not isinstance(sampling, Sampling | None):
        raise RequestError(f"sampling must be a Sampling, not {sampling!r:.80}", "sampling")
    overrides = {name: keywords[name] for name in keywords.keys() & _SAMPLING_KEYWORDS}
    others = {name: keywords[name] for name in keywords.keys() - _SAMPLING_KEYWORDS}
    return Request(sampling=replace(sampling or Sampling(), **overrides), **others, **input)
