"""Checks a conversation, and brings it into the one form that the rest of the package reads."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from forwardpass.errors import RequestError
from forwardpass.text.prompt.pictures import EXAMPLE, place
from forwardpass.text.tokenizer.vocabulary import checked_text

# Has "role" and a string "content". Each of its "tool_calls", if any, is
# {"id": ..., "type": "function", "function": {"name": ..., "arguments": {...}}}.
Message = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_DEEPEST = 64


def read_messages(messages: object) -> list[Message]:
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    given = plain_data(messages, "messages")
    if not isinstance(given, list) or not given:
        raise RequestError(
            "messages must be a string or a list of at least one message", "messages"
        )
    read = [_read_message(message, f"messages[{n}]") for n, message in enumerate(given)]
    _link_results(read)
    return read


def plain_data(value: Any, field: str, depth: int = 0) -> Any:
    """A copy made of JSON's types only: a template must not get hold of any other object."""
    if depth > _DEEPEST:
        raise RequestError(f"{field} is nested more than {_DEEPEST} deep", field)
    if isinstance(value, str):
        return checked_text(str.__str__(value), field)
    if value is None or type(value) in (bool, int, float):
        return value
    if hasattr(value, "model_dump") and not isinstance(value, type):  # an SDK's message object
        value = value.model_dump()
    if isinstance(value, Mapping):
        items = value.items()
        return {checked_text(str(k), field): plain_data(v, field, depth + 1) for k, v in items}
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return [plain_data(item, field, depth + 1) for item in value]
    kind = type(value).__name__
    raise RequestError(f"{field} may hold only text and JSON, not other objects: {kind}", field)


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _read_message(given: Any, where: str) -> Message:
    if not isinstance(given, dict) or given.get("role") not in _ROLES:
        raise _invalid(f"{where} needs a role, one of: {', '.join(_ROLES)}")
    message = {key: value for key, value in given.items() if value not in (None, [])}
    if "images" in message:
        raise _invalid(f"{where} has images: put each in its content, as a part like {EXAMPLE}")
    if "audio" in message:
        raise _unsupported(where, "audio")
    if given.get("content") is None and message["role"] != "assistant":
        raise _invalid(f"{where} needs content")
    content = given.get("content")
    content = message.get("refusal") if content is None else content
    message["content"] = _read_content(content, message["role"], where)
    reasoning = next((message[key] for key in _REASONING_KEYS if key in message), None)
    if reasoning is not None:  # templates read it under one name or the other
        reasoning = checked_text(reasoning, f"{where}.reasoning_content")
        message |= {"reasoning_content": reasoning, "thinking": reasoning}
    if calls := message.pop("tool_calls", None):
        if message["role"] != "assistant" or not isinstance(calls, list):
            raise _invalid(f"{where}.tool_calls must be a list, in an assistant message")
        message["tool_calls"] = [
            _read_call(call, f"{where}.tool_calls[{n}]") for n, call in enumerate(calls)
        ]
    return message


def _read_content(content: Any, role: str, where: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and all(isinstance(p, dict) and "type" in p for p in content):
        return "".join(_read_part(part, where) for part in content)
    if role == "tool":
        return json.dumps(content, ensure_ascii=False)
    raise _invalid(f"{where}.content must be a string or a list of parts")


def _read_part(part: dict[str, Any], where: str) -> str:
    if part["type"] == "refusal":
        return checked_text(part.get("refusal"), f"{where}.content.refusal")
    if part["type"] == "image" and type(part.get("number")) is int:  # from `lift_pictures`
        return place(part["number"])
    if part["type"] not in ("text", "input_text", "output_text"):
        raise _unsupported(where, f"a part of type {part['type']!r:.40}")
    return checked_text(part.get("text"), f"{where}.content.text")


def _read_call(call: Any, where: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise _invalid(f"{where} needs a function with a name")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = _read_arguments(arguments)
    if not isinstance(arguments, dict):
        raise _invalid(f"the arguments of {where} must be a JSON object")
    function = {"name": function["name"], "arguments": arguments}
    return {"id": str(call.get("id") or ""), "type": "function", "function": function}


def _read_arguments(text: str) -> dict[str, Any]:
    """A limit may have cut the call, and clients send back what they got. Templates need an
    object, so the fragment goes into one as it is.
    """
    try:
        arguments = plain_data(json.loads(text.strip() or "null"), "messages")
    except (ValueError, RecursionError):
        arguments = text
    return arguments or {} if isinstance(arguments, dict | None) else {"invalid_json": text}


def _link_results(messages: list[Message]) -> None:
    """Gives ids to calls that have none, and pairs them with their results in order."""
    waiting: dict[str, None] = {}  # ids, in order
    for index, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            for number, call in enumerate(calls):
                call["id"] = call["id"] or f"c{index:05}{number:03}"
            waiting = dict.fromkeys(call["id"] for call in calls)
        elif message["role"] == "tool":
            id = str(message.get("tool_call_id") or next(iter(waiting), f"r{index:08}"))
            message["tool_call_id"] = id
            waiting.pop(id, None)


def _unsupported(where: str, what: str) -> RequestError:
    return _invalid(f"{where} holds {what}, which is not supported: send text, or pictures")


def _invalid(problem: str) -> RequestError:
    return RequestError(problem, "messages")
