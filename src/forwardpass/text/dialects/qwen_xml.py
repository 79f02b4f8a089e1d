"""Qwen3-Coder and Qwen3.5: tags around each argument, and only the schema to tell its type.

<tool_call>
<function=f>
<parameter=a>
1
</parameter>
</function>
</tool_call>
"""

from contextlib import suppress
from functools import partial
from typing import Any

from forwardpass.errors import RequestError
from forwardpass.text.cursor import Cursor, Emit, Malformed, Parse
from forwardpass.text.dialects import schemas
from forwardpass.text.dialects.dialect import Dialect, end_call, read_name
from forwardpass.text.dialects.literals import parse_value
from forwardpass.text.lark import Lark, quoted
from forwardpass.text.pieces import Output, to_json
from forwardpass.text.tools import Offer, Schema

_PARAMETER, _END_PARAMETER, _END_FUNCTION = "<parameter=", "</parameter>", "</function>"
_TYPE_NAMES = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


class QwenXml(Dialect):
    opener, closer = markers = ("<tool_call>", "</tool_call>")

    def read_calls(self, text: Cursor, out: Output, offer: Offer) -> Parse[None]:
        yield from text.expect("<function=")
        name = yield from read_name(text)
        yield from text.expect(">")
        out.begin_call(name)
        out.arguments("{")
        comma = ""
        while (yield from text.expect(_PARAMETER, _END_FUNCTION)) == _PARAMETER:
            key = yield from text.span(r"[^>\n]")
            yield from text.expect(">")
            out.arguments(f"{comma}{to_json(key)}: ")
            yield from _read_argument(text, out, _types(offer.parameters(name) or {}, key))
            comma = ", "
        out.arguments("}")
        end_call(text, out)
        yield from text.accept(self.closer)

    def calls_rule(self, lark: Lark, offer: Offer) -> str:
        function = lark.one_of(
            rf'{quoted(name + ">")} "\n" '
            + schemas.arguments_rule(lark, schema, partial(_argument_rule, lark, schema), "")
            for name, schema in offer.schemas().items()
        )
        call = rf'"\n<function=" {function} "{_END_FUNCTION}\n" {lark.markup(self.closer)}'
        return lark.repeated(call, rf'"\n" {lark.markup(self.opener)}', offer.parallel)


def _read_argument(text: Cursor, out: Output, types: set[str]) -> Parse[None]:
    if types == {"string"}:
        out.arguments('"')
        yield from _read_raw(text, out.string)
        out.arguments('"')
        return
    parts: list[str] = []
    yield from _read_raw(text, parts.append)
    value: object = "".join(parts)
    with suppress(Malformed):
        parsed = parse_value("".join(parts))
        if not isinstance(parsed, str) and ("string" not in types or types & _type_of(parsed)):
            value = parsed
    out.arguments(to_json(value))


def _read_raw(text: Cursor, emit: Emit) -> Parse[None]:
    """Nothing is escaped, so an end tag counts only if what comes next fits."""
    text.take(len((yield from text.sees("\n"))))
    while tag := (yield from text.until(["\n" + _END_PARAMETER, _END_PARAMETER], emit)):
        space = yield from text.space()
        if (yield from text.sees(_PARAMETER, _END_FUNCTION)):
            return
        emit(tag + space)
    raise Malformed


def _type_of(value: object) -> set[str]:
    return _TYPE_NAMES[type(value)]


def _types(root: Schema, key: str) -> set[str]:
    """The types that the argument may have."""
    try:
        cases = [
            case
            for arguments in schemas.cases(root, root)
            if key in arguments.get("properties", {})
            for case in schemas.cases(arguments["properties"][key], root)
        ]
        types = [_type_of(case["const"]) if "const" in case else {case["type"]} for case in cases]
    except (RequestError, TypeError, AttributeError):  # only strict schemas have been checked
        types = []
    return set().union(*types) or set(schemas.TYPES)


def _argument_rule(lark: Lark, root: Schema, key: str, schema: Any) -> str:
    end = f"\n{_END_PARAMETER}"
    values = []
    for case in schemas.cases(schema, root):
        if isinstance(case.get("const"), str):
            values.append(quoted(case["const"] + end))
        elif case.get("type") == "string" and "const" not in case:
            values.append(lark.text_until(end, schemas.string_terminal(lark, case)))
        else:
            values.append(f"{schemas.python_or_json_rule(lark, root, case)} {quoted(end)}")
    return rf'"{_PARAMETER}" {key} ">\n" {lark.one_of(values)} "\n"'
