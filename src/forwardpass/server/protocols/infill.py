"""llama.cpp's /infill, which editor plugins call to complete code at the cursor."""

import re
from collections.abc import Iterable, Iterator, Sequence

from pydantic import Field

from forwardpass.errors import ForwardPassError
from forwardpass.llm.request import Request
from forwardpass.llm.results import Completion, Delta
from forwardpass.llm.service import Service
from forwardpass.server.errors import Json, openai_error
from forwardpass.server.protocols.call import Call, Event
from forwardpass.server.protocols.fields import History, Limit, Many, Stops
from forwardpass.server.protocols.options import NO_PENALTIES, Options
from forwardpass.server.protocols.tables.chat import INFILL
from forwardpass.text.prompt.infill import OtherFile

# For each of llama.cpp's `samplers`, the settings that turn it off.
_TURNED_OFF: dict[str, Json] = {
    "penalties": NO_PENALTIES,
    "temperature": {"temperature": 1.0},
    "top_k": {"top_k": 0},
    "top_p": {"top_p": 1.0},
    "min_p": {"min_p": 0.0},
}
_STOP_TYPES = {"stop_string": "word", "max_tokens": "limit", "context": "limit"}


class Extra(History):
    text: str
    filename: str = "tmp"


class InfillBody(Options):
    TABLE = INFILL

    input_prefix: str
    input_suffix: str
    input_extra: Many[Extra] = Field([], max_length=1024)
    prompt: str = ""  # the cursor's line so far
    max_tokens: Limit | None = None
    stop: Stops | None = None
    samplers: Many[str] | None = None
    n_indent: int = Field(0, ge=0, le=4096)
    response_fields: Many[str] = Field([], max_length=64)


class InfillCall(Call):
    ID_PREFIX = "infill-"
    SPELLINGS = {}

    def __init__(self, service: Service, body: Json) -> None:
        self.body = InfillBody.read(body)
        self._streamed = ""
        super().__init__(service, self.body)

    def requests(self) -> Iterator[Request]:
        body, used = self.body, self.body.samplers
        for stage, settings in _TURNED_OFF.items():
            if used is not None and stage not in used:
                body = body.model_copy(update=settings)
        yield Request(
            prompt=body.input_prefix + body.prompt,
            suffix=body.input_suffix,
            other_files=[OtherFile(extra.filename, extra.text) for extra in body.input_extra],
            sampling=body.sampling(max_tokens=body.max_tokens, stop=body.stop),
        )

    def response(self, completions: Sequence[Completion]) -> Json:
        return self._summary(completions[0], self._indented(completions[0].text))

    def start(self) -> Iterable[Event]:
        return ()

    def update(self, prompt_index: int, delta: Delta) -> Iterator[Event]:
        sent = len(self._indented(self._streamed))
        self._streamed += delta.text
        if text := self._indented(self._streamed)[sent:]:
            yield {"index": 0, "content": text, "stop": False}

    def finish(self, completions: Sequence[Completion]) -> Iterator[Event]:
        yield self._summary(completions[0], "")

    def fail(self, error: ForwardPassError) -> Iterator[Event]:
        yield openai_error(error)

    def _indented(self, text: str) -> str:
        """Up to the first line that is indented by less than `n_indent`."""
        least = self.body.n_indent
        shallow = least and re.search(rf"\n[ \t]{{0,{least - 1}}}(?=\S)", text)
        return text[: shallow.end()] if shallow else text

    def _summary(self, completion: Completion, content: str) -> Json:
        usage, is_cut = completion.usage, self._indented(completion.text) != completion.text
        summary = {
            "index": 0,
            "content": content,
            "stop": True,
            "model": self.model,
            "tokens_predicted": usage.completion_tokens,
            "tokens_evaluated": usage.prompt_tokens,
            "tokens_cached": usage.total_tokens,
            "truncated": False,
            "stop_type": "limit" if is_cut else _STOP_TYPES.get(completion.finish_cause, "eos"),
            "stopping_word": "" if is_cut else completion.stop_string or "",
            "timings": _timings(completion),
        }
        by_path = summary | {f"timings/{name}": n for name, n in _timings(completion).items()}
        asked = self.body.response_fields or summary
        return {path: by_path[path] for path in asked if path in by_path}


def _timings(completion: Completion) -> Json:
    usage, first = completion.usage, completion.timings.time_to_first_token
    timings: Json = {"cache_n": usage.cached_tokens}
    for name, tokens, seconds in [
        ("prompt", usage.prompt_tokens - usage.cached_tokens, first),
        ("predicted", usage.completion_tokens, completion.timings.total_time - first),
    ]:
        timings[f"{name}_n"], timings[f"{name}_ms"] = tokens, 1000 * seconds
        timings[f"{name}_per_token_ms"] = 1000 * seconds / max(tokens, 1)
        timings[f"{name}_per_second"] = tokens / seconds if seconds > 0 else 0.0
    return timings
