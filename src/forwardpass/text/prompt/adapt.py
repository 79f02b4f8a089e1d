"""Rewrites a conversation until the template takes it and prints all of it.

Templates reject or silently drop what their model never saw in training, each in its own way. So
we try: a stand-in conversation, with a number for each text, shows what reaches the prompt.
"""

import hashlib
import itertools
import logging
import re
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

from forwardpass.errors import RequestError
from forwardpass.text.prompt.messages import Message

Step = Callable[[list[Message]], list[Message]]
WriteCalls = Callable[[Sequence[dict[str, Any]]], str]

_FILLER = "..."  # the turn of a side that said nothing, where turns must alternate
_NUMBER = re.compile(r"90817263\d{8}")


def adapt(
    messages: list[Message], render: Callable[[list[Message]], str], write_calls: WriteCalls
) -> list[Message]:
    """Applies only the steps that this template needs for this conversation.

    Returns `messages` itself only if the template prints all of it.
    """
    stand_in, numbers = _stand_in(messages)

    def works(steps: list[Step]) -> bool:
        try:
            return numbers <= set(_NUMBER.findall(render(_apply(steps, stand_in))))
        except RequestError:
            return False

    if works([]):
        return messages
    chosen: list[Step] = []
    for step in _steps(write_calls):
        if _apply([*chosen, step], stand_in) != _apply(chosen, stand_in):
            chosen.append(step)
            if works(chosen):
                break
    else:
        render(messages)  # raises, with the template's own words, if it rejects them
        logging.getLogger("forwardpass").warning("the chat template leaves out part of this chat")
        return list(messages)
    return _apply(_needed(chosen, works), messages)


def tools_as_text(messages: list[Message], write_calls: WriteCalls, note: str) -> list[Message]:
    """For a model that knows neither calls nor results as such. `note` follows the results."""
    return _results_as_user(_calls_as_text(messages, write_calls), note)


def _steps(write_calls: WriteCalls) -> list[Step]:
    """The mildest first."""
    return [
        _short_ids,
        _one_call_each,
        _text_before_calls,
        _one_system_message,
        _merge_turns,
        _system_as_user,
        _alternate,
        partial(_calls_as_text, write_calls=write_calls),
        lambda messages: _alternate(_results_as_user(messages)),
    ]


def _needed(steps: list[Step], works: Callable[[list[Step]], bool]) -> list[Step]:
    """Drops the harshest first. Those also rewrite the start, which the cache holds."""
    for step in reversed(steps[:-1]):
        if works(fewer := [other for other in steps if other is not step]):
            steps = fewer
    while len(steps) > 1 and works(steps[:-1]):  # the last only made up for one that is gone
        steps = steps[:-1]
    return steps


def _apply(steps: list[Step], messages: list[Message]) -> list[Message]:
    return reduce(lambda messages, step: step(messages), steps, messages)


def _stand_in(messages: list[Message]) -> tuple[list[Message], set[str]]:
    numbers: set[str] = set()

    def number() -> str:
        numbers.add(text := f"90817263{len(numbers):08}")
        return text

    copies = [{**message, "content": message["content"] and number()} for message in messages]
    for copy in copies:
        if calls := copy.get("tool_calls"):
            copy["tool_calls"] = [
                {**call, "function": {**call["function"], "name": number()}} for call in calls
            ]
    return copies, numbers


def _short_ids(messages: list[Message]) -> list[Message]:
    """Mistral takes only ids of 9 letters or digits."""

    def short(id: str) -> str:
        fits = re.fullmatch("[A-Za-z0-9]{9}", id)
        return id if fits else hashlib.sha256(id.encode(errors="ignore")).hexdigest()[:9]

    copies = [dict(message) for message in messages]
    for copy in copies:
        if "tool_calls" in copy:
            copy["tool_calls"] = [{**call, "id": short(call["id"])} for call in copy["tool_calls"]]
        if copy["role"] == "tool":
            copy["tool_call_id"] = short(copy["tool_call_id"])
    return copies


def _one_call_each(messages: list[Message]) -> list[Message]:
    """Parallel calls become one turn each, followed by its result."""
    adapted: list[Message] = []
    rest = deque(messages)
    while rest:
        message = rest.popleft()
        if len(message.get("tool_calls", [])) < 2:
            adapted.append(message)
            continue
        results: dict[int, Message] = {}
        places: dict[str, deque[int]] = defaultdict(deque)  # by id, which calls may share
        while rest and rest[0]["role"] == "tool":
            places[rest[0]["tool_call_id"]].append(place := len(results))
            results[place] = rest.popleft()
        for call in message["tool_calls"]:
            adapted.append({**message, "tool_calls": [call]})
            message = {"role": "assistant", "content": ""}
            if waiting := places[call["id"]]:
                adapted.append(results.pop(waiting.popleft()))
        adapted += results.values()
    return adapted


def _text_before_calls(messages: list[Message]) -> list[Message]:
    adapted = []
    for message in messages:
        if message["content"] and "tool_calls" in message:
            adapted.append({"role": "assistant", "content": message["content"]})
            message = {**message, "content": ""}
        adapted.append(message)
    return adapted


def _one_system_message(messages: list[Message]) -> list[Message]:
    """Those at the start are joined. Later ones stay in place, as the user's."""
    leading = list(itertools.takewhile(_instructs, messages))
    first = [{"role": "system", "content": _joined(leading)}] if leading else []
    return first + [_as_user(m) if _instructs(m) else m for m in messages[len(leading) :]]


def _system_as_user(messages: list[Message]) -> list[Message]:
    return _merge_turns([_as_user(m) if _instructs(m) else m for m in messages])


def _merge_turns(messages: list[Message]) -> list[Message]:
    """Joins neighbours of the same role, and leaves out empty replies."""
    runs: list[list[Message]] = []
    for message in messages:
        if not _is_turn(message):
            runs.append([message])
        elif runs and _is_turn(runs[-1][0]) and runs[-1][0]["role"] == message["role"]:
            runs[-1].append(message)
        elif message["content"] or message["role"] == "user":
            runs.append([message])
    return [
        {key: value for each in run for key, value in each.items()} | {"content": _joined(run)}
        for run in runs
    ]


def _alternate(messages: list[Message]) -> list[Message]:
    """User and assistant take turns, the user first. Calls and results do not count."""
    adapted, expected = [], "user"
    for message in _merge_turns(messages):
        if _is_turn(message):
            if message["role"] != expected:
                adapted.append({"role": expected, "content": _FILLER})
            expected = "assistant" if message["role"] == "user" else "user"
        adapted.append(message)
    return adapted


def _calls_as_text(messages: list[Message], write_calls: WriteCalls) -> list[Message]:
    copies = [dict(message) for message in messages]
    for copy in copies:
        if calls := copy.pop("tool_calls", None):
            written = write_calls([call["function"] for call in calls])
            copy["content"] = _joined([copy, {"content": written}])
    return copies


def _results_as_user(messages: list[Message], note: str = "") -> list[Message]:
    adapted: list[Message] = []
    for is_result, group in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"Tool result: {m['content']}" for m in group)
            adapted.append({"role": "user", "content": "\n".join(results) + note})
        else:
            adapted += group
    return adapted


def _instructs(message: Message) -> bool:
    return message["role"] in ("system", "developer")


def _is_turn(message: Message) -> bool:
    return message["role"] in ("user", "assistant") and "tool_calls" not in message


def _as_user(message: Message) -> Message:
    return {**message, "role": "user"}


def _joined(messages: list[Message]) -> str:
    return "\n\n".join(message["content"] for message in messages if message["content"])
