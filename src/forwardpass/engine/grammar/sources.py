"""Each kind of constraint in `Sampling`, as an llguidance grammar."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import any_to_lark

from forwardpass.errors import RequestError

# At most one space after a comma or colon: given free whitespace, a model may never leave it.
_JSON_STYLE: Any = {
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "lenient": False,  # a keyword that can't be enforced is an error
    "coerce_one_of": False,
}


def grammar_for(field: str, value: Any) -> str:
    try:
        return _TRANSLATORS[field](value)
    except Exception as error:  # Pydantic and the GBNF parser raise all kinds
        reason = " ".join(str(error).split())
        raise RequestError(f"{field} is invalid: {reason:.300}", field) from None


def _from_schema(schema: Any) -> str:
    schema = dict(schema) if isinstance(schema, Mapping) else schema.model_json_schema()
    return LLMatcher.grammar_from_json_schema(
        json.dumps(schema, allow_nan=False), overrides=_JSON_STYLE
    )


def _from_choices(choices: Sequence[str]) -> str:
    return LLMatcher.grammar_from_lark("start: " + " | ".join(map(json.dumps, choices)))


_TRANSLATORS: Mapping[str, Callable[[Any], str]] = {
    "json_schema": _from_schema,
    "json_object": lambda _: _from_schema({"type": "object"}),
    "regex": LLMatcher.grammar_from_regex,
    "choices": _from_choices,
    "grammar": lambda text: LLMatcher.grammar_from_lark(any_to_lark(text)),
}
