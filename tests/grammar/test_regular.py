"""Lark grammars as regular expressions, with llguidance's own reading of Lark as the oracle."""

import itertools
import re

import pytest
from llguidance import LLMatcher, LLTokenizer

from forwardpass.errors import RequestError
from forwardpass.grammar.regular import as_regex

GRAMMARS = [
    'start: "a" ("b" | "(")* [")"]',
    'start: item+ // a list\nitem: "a" -> one\n  | "b" ")"~2',
    'start: list\nlist: list "(" "a" | "b"',
    '?start: "a" start | "b" | start ")"',
    'start: "(" start ")" start | "a" |',
    'start: AB{2,3} /[()]/?\nAB: "a".."b"',
    'start: WORD "(" WORD\n%import common.WORD',
    'start: "a" "b"+ "("\n%ignore ")"',
    'start: "a"\n  | "\\x62"',
]


@pytest.mark.parametrize("grammar", GRAMMARS)
def test_the_same_texts_match(grammar):
    start = LLMatcher(LLTokenizer("byte"), LLMatcher.grammar_from_lark(grammar), log_level=0)
    assert not start.is_error(), start.get_error()
    regex, matches = re.compile(as_regex(grammar)), 0
    for text in ("".join(t) for n in range(6) for t in itertools.product("ab()", repeat=n)):
        if "%ignore" in grammar and text != text.strip(")"):  # Lark allows it there; llguidance not
            continue
        matcher = start.deep_copy()
        fits = matcher.try_consume_tokens(list(text.encode())) == len(text)
        assert bool(regex.fullmatch(text)) == (fits and matcher.is_accepting()), text
        matches += bool(regex.fullmatch(text))
    assert matches


def test_an_escaped_backslash_escapes_nothing():
    assert re.fullmatch(as_regex(r'start: "\\x41\x41"'), r"\x41A")


def test_a_comment_may_stand_between_alternatives():
    assert re.fullmatch(as_regex('start: "a"\n\n  // or else\n  | "b"'), "b")


def test_arithmetic_nests():
    grammar = """
    start: sum
    sum: product (("+" | "-") product)*
    product: atom ("*" atom)*
    atom: INT | "(" sum ")"
    %import common (INT, WS)
    """
    regex = re.compile(as_regex(grammar))
    assert regex.fullmatch("1+2*((3-4)*5)") and not regex.fullmatch("1+(2")


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ("start: other", "other is not defined"),
        ('start: ("a"', "expected"),
        ("start: A\n%import secrets.A", "common"),
        ('start: "a" start', "matches nothing"),
        (
            "start: r0\n" + "".join(f"r{n}: r{n + 1} r{n + 1}\n" for n in range(60)) + 'r60: "a"',
            "large",
        ),
        ("start: " + "(" * 5000, "recursion"),
        ('start: "a"..', "range has no end"),
        ('start: "' + '\\"' * 29_000, "never closed"),
    ],
    ids=range(8),
)
def test_a_grammar_that_cannot_be_enforced(grammar, cause):
    with pytest.raises(RequestError, match=cause):
        as_regex(grammar)
