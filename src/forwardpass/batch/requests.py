"""Turns a row into requests for the engine, and their completions into its result."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from forwardpass.batch.csv_rows import column_key
from forwardpass.batch.results import openai_result, plain_result
from forwardpass.batch.row import Json, Row
from forwardpass.errors import RequestError
from forwardpass.images.sources import with_pictures
from forwardpass.llm.request import Prepared, from_keywords
from forwardpass.llm.results import Completion
from forwardpass.llm.service import Service
from forwardpass.sampling.settings import CONSTRAINTS
from forwardpass.server.protocols.call import Call
from forwardpass.server.protocols.chat import ChatCall
from forwardpass.server.protocols.completions import CompletionCall
from forwardpass.server.protocols.responses import ResponsesCall

Finish = Callable[[Sequence[Completion]], Json]

ENDPOINTS: dict[str, Callable[[Service, Json], Call]] = {
    "/v1/chat/completions": ChatCall,
    "/v1/completions": CompletionCall,
    "/v1/responses": ResponsesCall,
}


@dataclass(frozen=True)
class Defaults:
    """What the command line sets for the rows that don't."""

    sampling: Json = field(default_factory=dict)
    chatting: Json = field(default_factory=dict)  # this and the rest only for plain rows
    system: str | None = None
    raw: bool = False  # a prompt is continued as it is
    image_column: str | None = None  # has the path of a picture to put before the prompt


def translate(service: Service, row: Row, defaults: Defaults) -> tuple[list[Prepared], Finish]:
    if row.problem:
        raise RequestError(row.problem)
    if row.is_openai:
        call = _openai_call(service, row.fields, defaults.sampling)
        return call.prompts, lambda completions: openai_result(row, call.response(completions))
    prompt = _plain(service, _with_pictures(row, defaults.image_column), defaults)
    return [prompt], partial(plain_result, row)


def _with_pictures(row: Row, column: str | None) -> Json:
    """A cell has one picture, or in JSON perhaps a list. An empty one has none."""
    if column is None or not row.line:
        return row.fields
    cells = [cell for name, cell in row.extra.items() if column_key(name) == column_key(column)]
    if not cells:
        raise RequestError(f"the row has no column {column!r}; leave it empty for no picture")
    cell = cells[0].strip() if isinstance(cells[0], str) else cells[0]
    if not cell:
        return row.fields
    fields = dict(row.fields)
    if not isinstance(prompt := fields.pop("prompt", None), str) or "messages" in fields:
        raise RequestError(f'{column!r} needs a "prompt" of text; messages hold their own pictures')
    content = with_pictures(cell if isinstance(cell, list) else [cell], prompt)
    return {**fields, "messages": [{"role": "user", "content": content}]}


def _plain(service: Service, fields: Json, defaults: Defaults) -> Prepared:
    options = _over(defaults.sampling, fields)
    prompt, messages = options.pop("prompt", None), options.pop("messages", None)
    if (prompt is None) == (messages is None):
        raise RequestError('a row needs either "prompt" or "messages", in lower case')
    if isinstance(bias := options.get("logit_bias"), dict):  # JSON's keys are strings
        with contextlib.suppress(ValueError):  # `Sampling` says what is wrong
            options["logit_bias"] = {int(token): value for token, value in bias.items()}

    if prompt is not None and (defaults.raw or not isinstance(prompt, str)):
        if "system" in options:
            raise RequestError("system needs the chat template, and this prompt is raw")
        return service.prepare(from_keywords(None, options, prompt=prompt))
    if messages is None or isinstance(messages, str):
        messages = [{"role": "user", "content": prompt if messages is None else messages}]
    own_system = options.pop("system", None)
    system = own_system if own_system or _starts_with_system(messages) else defaults.system
    if system and isinstance(messages, list):
        messages = [{"role": "system", "content": system}, *messages]
    return service.prepare(from_keywords(None, defaults.chatting | options, messages=messages))


def _starts_with_system(messages: object) -> bool:
    match messages:
        case [{"role": "system" | "developer"}, *_]:
            return True
    return False


def _over(defaults: Json, own: Json) -> Json:
    """The row's own options win, and its constraint replaces the default one."""
    own = {name: value for name, value in own.items() if value is not None}
    replaced = CONSTRAINTS if own.keys() & {*CONSTRAINTS, "response_format", "text"} else ()
    return {name: value for name, value in defaults.items() if name not in replaced} | own


def _openai_call(service: Service, fields: Json, sampling: Json) -> Call:
    url, body = fields.get("url"), fields["body"]
    if not (isinstance(url, str) and url in ENDPOINTS):
        raise RequestError(f"url must be one of {', '.join(ENDPOINTS)}, not {url!r:.80}")
    if fields.get("method", "POST") != "POST":
        raise RequestError("method must be POST")
    if not isinstance(body, dict) or body.get("stream"):
        raise RequestError("body must be an object, without stream")
    return ENDPOINTS[url](service, _over(_as_parameters(sampling, url), body))


def _as_parameters(sampling: Json, url: str) -> Json:
    """The library's keywords, as the HTTP APIs spell them."""
    parameters = dict(sampling)
    if bias := parameters.get("logit_bias"):
        parameters["logit_bias"] = {str(token): value for token, value in bias.items()}
    if parameters.pop("json_object", False):
        parameters["json_schema"] = {"type": "object"}
    if url == "/v1/responses" and "max_tokens" in parameters:
        parameters["max_output_tokens"] = parameters.pop("max_tokens")
    return parameters
