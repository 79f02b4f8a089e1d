"""Checks a finished value against its whole schema, with the `jsonschema` package."""

import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from fractions import Fraction
from functools import cache, partial
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators

from forwardpass.grammar.schema.regexes import compiled
from forwardpass.text.reply.offer import Schema

_SECONDS = 2.0  # of CPU time, in which the whole batch waits; a usual answer takes a millisecond

_deadline: ContextVar[float] = ContextVar("deadline")

Errors = Iterator[Any]


def violation(value: object, schema: Schema, sets_drop_repeats: bool = False) -> str | None:
    """What is wrong with `value`, in words that don't quote it. `schema` is normalized."""
    validator = _validator_class(sets_drop_repeats)(schema)
    _deadline.set(time.thread_time() + _SECONDS)
    try:
        error = next(validator.iter_errors(value), None)
    except (TimeoutError, RecursionError):
        return "it takes too long to check"
    if error is None:
        return None
    return f"{error.json_path:.80} breaks `{error.validator or 'false'}`"


@cache  # a class is slow to make, and only the cycle collector frees one
def _validator_class(sets_drop_repeats: bool) -> Any:
    """The package's keywords, but with a deadline, JavaScript's patterns and exact decimals."""
    keywords: dict[str, Callable[..., Errors]] = {
        **Draft202012Validator.VALIDATORS,
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
        "multipleOf": _multiple_of,
        **({"uniqueItems": _enough_distinct} if sets_drop_repeats else {}),
    }
    timed = {key: partial(_in_time, check) for key, check in keywords.items()}
    return validators.extend(Draft202012Validator, timed)  # type: ignore[no-untyped-call]


def _in_time(check: Callable[..., Errors], *arguments: object) -> Errors:
    _time_left()
    return check(*arguments)


def _time_left() -> float:
    if (left := _deadline.get() - time.thread_time()) <= 0:
        raise TimeoutError
    return left


def _finds(pattern: str, text: str) -> bool:
    return bool(compiled(pattern).search(text, timeout=_time_left()))


def _pattern(_: Any, pattern: str, value: object, schema: Schema) -> Errors:
    if isinstance(value, str) and not _finds(pattern, value):
        yield ValidationError("")


def _pattern_properties(validator: Any, parts: Schema, value: Any, _: Schema) -> Errors:
    for key in value if isinstance(value, dict) else ():
        for pattern, part in parts.items():
            if _finds(pattern, key):
                yield from validator.descend(value[key], part, path=key)


def _additional_properties(validator: Any, part: Any, value: Any, schema: Schema) -> Errors:
    listed, patterns = schema.get("properties", {}), schema.get("patternProperties", {})
    for key in value if isinstance(value, dict) else ():
        if key not in listed and not any(_finds(pattern, key) for pattern in patterns):
            yield from validator.descend(value[key], part, path=key)


def _multiple_of(validator: Any, step: float, value: object, _: Schema) -> Errors:
    """In floats, 0.07 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError("")


def _enough_distinct(_: Any, unique: bool, value: object, schema: Schema) -> Errors:
    least = schema.get("minItems", 0)
    if unique and isinstance(value, list) and len(set(map(repr, value))) < least:
        yield ValidationError("")
