"""A Lark grammar as one regular expression.

A custom tool's text stands inside a call, where each dialect escapes it in its own way. A string's
`pattern` is enforced in all of them, and a grammar is not. Repetition is exact, also where it is
written as recursion. True nesting is unrolled some levels deep, so whatever matches is valid.
"""

import json
import re
from collections import Counter
from typing import NamedTuple

from forwardpass.errors import RequestError

_DEPTHS = (8, 6, 4, 3, 2)  # of nesting: the first that fits is taken
_MAX_LENGTH = 60_000  # characters, of the grammar and of the expression

_TOKEN = re.compile(
    r"""(?://|\#).*|[ \t\r]+
    |("(?:\\.|[^"\\])*"i?|/(?:\\.|[^/\\])+/[imsux]*|%?\w+|\.\.|->|\S|\n)""",
    re.VERBOSE,
)
_INT = "[0-9]+"
_DECIMAL = r"[0-9]+\.[0-9]*|\.[0-9]+"
_FLOAT = rf"[0-9]+[eE][+-]?[0-9]+|(?:{_DECIMAL})(?:[eE][+-]?[0-9]+)?"
_COMMON = {  # what `%import common.NAME` gives
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": _INT,
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "NUMBER": f"{_FLOAT}|{_INT}",
    "SIGNED_INT": f"[+-]?{_INT}",
    "SIGNED_FLOAT": f"[+-]?(?:{_FLOAT})",
    "SIGNED_NUMBER": f"[+-]?(?:{_FLOAT}|{_INT})",
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[A-Za-z_][A-Za-z0-9_]*",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
}


class _Item(NamedTuple):
    """One of `regex`, `name` and `group`, so many `times`."""

    regex: str | None = None
    name: str = ""
    group: "_Choices | None" = None
    times: str = ""  # a quantifier


_Choices = list[list[_Item]]


class _TooLong(Exception):
    pass


def as_regex(source: str) -> str:
    try:
        if len(source) <= _MAX_LENGTH:
            grammar = _Parser(source)
            for depth in _DEPTHS:
                try:
                    return _Unroller(grammar, depth).whole()
                except (_TooLong, RecursionError):
                    continue
        problem = "it is too large, or its rules nest in too many ways"
    except (ValueError, RecursionError) as error:
        problem = str(error)
    raise RequestError(f"a custom tool's grammar cannot be enforced: {problem:.200}", "tools")


def _tokens(source: str) -> list[str]:
    tokens: list[str] = []
    for token in filter(None, (found[1] for found in _TOKEN.finditer(source))):
        if token in ('"', "/"):
            raise ValueError(f"a {token} is never closed")
        while token == "|" and tokens[-1:] == ["\n"]:  # the rule goes on
            tokens.pop()
        tokens.append(token)
    return tokens


class _Parser:
    def __init__(self, source: str) -> None:
        self.rules: dict[str, _Choices] = {}
        self.ignored: _Choices = []  # may stand between any two terminals
        self._left = ["\n", *reversed(_tokens(source))]
        while self._left:
            if not self._take("\n"):
                self._statement()

    def _statement(self) -> None:
        if self._take("%ignore"):
            self.ignored += self._choices()
        elif self._take("%import"):
            self._import()
        else:
            self._take("?", "!")
            name = self._name()
            if self._take("."):  # a priority, which only picks among parses
                self._name()
            self._expect(":")
            self.rules[name] = _without_end_recursion(name, self._choices())
        self._expect("\n")

    def _import(self) -> None:
        self._expect("common")
        is_list = self._expect(".", "(") == "("
        while name := self._name():
            if name not in _COMMON:
                raise ValueError(f"common.{name} is not known")
            self.rules[self._name() if self._take("->") else name] = [[_Item(_COMMON[name])]]
            if not is_list or self._expect(",", ")") == ")":
                return

    def _choices(self) -> _Choices:
        choices: _Choices = [[]]
        while self._left[-1] not in ("\n", ")", "]"):
            if self._take("|"):
                choices.append([])
            elif self._take("->"):  # names the branch
                self._name()
            else:
                choices[-1].append(self._atom()._replace(times=self._times()))
        return choices

    def _atom(self) -> _Item:
        if opener := self._take("(", "["):
            group = self._choices()
            self._expect(")" if opener == "(" else "]")
            return _Item(group=group if opener == "(" else [*group, []])
        if len(token := self._left[-1]) < 2 or token[0] not in '"/':
            return _Item(name=self._name())
        body, _, flags = self._left.pop()[1:].rpartition(token[0])
        if token[0] == "/":
            body = body.replace(r"\/", "/")
        elif self._take(".."):
            if not self._left[-1].startswith('"'):
                raise ValueError("a range has no end")
            body = f"[{_literal(body)}-{_literal(self._left.pop()[1:-1])}]"
        else:
            body = _literal(body)
        return _Item(f"(?{flags}:{body})" if flags else body)

    def _times(self) -> str:
        if self._take("~"):
            least = int(self._name())
            return f"{{{least},{int(self._name()) if self._take('..') else least}}}"
        if self._take("{"):
            bounds = ""
            while not self._take("}"):
                bounds += self._take(",") or str(int(self._name()))
            return f"{{{'0' * bounds.startswith(',')}{bounds}}}"
        return self._take("?", "*", "+")

    def _name(self) -> str:
        if not re.fullmatch(r"\w+", token := self._left[-1] if self._left else ""):
            raise ValueError(f"{token!r} is not understood")
        return self._left.pop()

    def _take(self, *tokens: str) -> str:
        return self._left.pop() if self._left and self._left[-1] in tokens else ""

    def _expect(self, *tokens: str) -> str:
        if not (token := self._take(*tokens)):
            raise ValueError(f"expected {tokens[0]!r} before {''.join(self._left[-1:])!r}")
        return token


def _literal(escaped: str) -> str:
    escaped = re.sub(r"\\.", lambda found: r"\u00" if found[0] == r"\x" else found[0], escaped)
    text = json.loads(f'"{escaped}"', strict=False)
    text = re.sub(r"[\\^$.|?*+()\[\]{}-]", r"\\\g<0>", text)
    return re.sub(r"[\0-\x1f]", lambda found: f"\\x{ord(found[0]):02x}", text)


def _without_end_recursion(name: str, choices: _Choices) -> _Choices:
    """`a: a x | y a | z` is `y* z x*`."""
    itself = [_Item(name=name)]
    after = [items[1:] for items in choices if items[:1] == itself]
    before = [items[:-1] for items in choices if items[-1:] == itself != items[:1]]
    if not (after or before):
        return choices
    others = [items for items in choices if itself not in (items[:1], items[-1:])]
    return [[_Item(group=before, times="*"), _Item(group=others), _Item(group=after, times="*")]]


class _Unroller:
    """Each method gives an expression, or None for what matches nothing at this depth."""

    def __init__(self, grammar: _Parser, depth: int) -> None:
        self._rules, self._depth = grammar.rules, depth
        self._open: Counter[str] = Counter()  # the rules that are being written
        self._room = _MAX_LENGTH
        ignored = self._choices(grammar.ignored, "")
        self._gap = f"(?:{ignored})*" if ignored else ""

    def whole(self) -> str:
        if (regex := self._rule("start", self._gap)) is None:
            raise ValueError("it matches nothing")
        return regex + self._gap

    def _rule(self, name: str, gap: str) -> str | None:
        if name not in self._rules:
            raise ValueError(f"{name} is not defined")
        if self._open[name] == self._depth:
            return None
        self._open[name] += 1
        regex = self._choices(self._rules[name], "" if name.isupper() else gap)
        self._open[name] -= 1
        return f"{gap}{regex}" if regex is not None and name.isupper() else regex

    def _choices(self, choices: _Choices, gap: str) -> str | None:
        sequences = ([self._item(item, gap) for item in items] for items in choices)
        possible = ["".join(filter(None, parts)) for parts in sequences if None not in parts]
        return f"(?:{'|'.join(possible)})" if possible else None

    def _item(self, item: _Item, gap: str) -> str | None:
        self._room -= len(item.regex or "") + len(gap) + 8
        if self._room < 0:
            raise _TooLong
        regex: str | None
        if item.regex is not None:
            regex = f"{gap}(?:{item.regex})"
        else:
            regex = (
                self._rule(item.name, gap) if item.name else self._choices(item.group or [], gap)
            )
        if regex is None:
            return "" if item.times.startswith(("?", "*", "{0")) else None
        return f"(?:{regex}){item.times}" if item.times else regex
