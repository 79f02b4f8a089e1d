"""Reads a schema's `pattern`, which is JavaScript, for Python and as a tree."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass

import regex

from forwardpass.recent import Recent

_CLASS = r"\[\^?(?:\[:\^?[a-z]+:\]|\\.|[^\]])*\]"
_PAIR = r"\\u([dD][89abAB][0-9a-fA-F]{2})\\u([dD][c-fC-F][0-9a-fA-F]{2})"  # one character in UTF-16
_ESCAPE = r"\\(?:[pPux]\{[^}]*\}|[pP].|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|c[A-Za-z]|k<\w+>|U\w{8}|.)"
_OPENER = r"\((?:\?(?:<?[=!]|P?<\w+>|[a-z-]*[:)]))?"
_COUNT = r"\{(\d+)(,?)(\d*)\}"
_TOKEN = re.compile(rf"{_CLASS}|{_ESCAPE}|{_OPENER}|(?:[*+?]|{_COUNT})\??|.", re.S)
_IN_CLASS = re.compile(rf"\[:\^?[a-z]+:\]|{_ESCAPE}|.", re.S)
_ASCII_CLASSES = {
    r"\d": "0-9",
    r"\w": "0-9A-Za-z_",
    r"\D": r"\x00-\x2f\x3a-\U0010ffff",
    r"\W": r"\x00-\x2f\x3a-\x40\x5b-\x5e\x60\x7b-\U0010ffff",
}
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
START, END, BOUNDARY = "^", "$", r"\b"
ANY = r"[\x00-\U0010ffff]"


@dataclass(frozen=True)
class Group:
    branches: tuple["Nodes", ...]
    opener: str = "(?:"


@dataclass(frozen=True)
class Repeat:
    node: "Node"
    least: int
    most: int | None


Node = str | Group | Repeat  # a string matches one character, or is an anchor
Nodes = tuple[Node, ...]
ANYTHING = Repeat(ANY, 0, None)


# The package writes repetitions out, so `(a{1000}){1000}` takes 100 MB.
_compiled = Recent[str, regex.Pattern[str]](8 << 20)
_LARGE = 32 << 10  # bytes


def compiled(pattern: str) -> regex.Pattern[str]:
    """With JavaScript's meaning: `\\d`, `\\w` and `\\b` are ASCII."""
    if (found := _compiled.get(pattern)) is None:
        own = {END: r"\Z", BOUNDARY: r"(?a:\b)", r"\B": r"(?a:\B)"}
        found = regex.compile("".join(own.get(token, token) for token in _tokens(pattern)))
        _compiled.put(pattern, found, size := sys.getsizeof(found) + sys.getsizeof(pattern))
        if size > _LARGE:
            regex.purge()  # its own cache keeps 500 of any size
    return found


def parse(pattern: str) -> Group:
    return _group(iter(_tokens(pattern)), "(?:")


def written(node: Node) -> str:
    match node:
        case Group(branches, opener):
            return opener + "|".join("".join(map(written, branch)) for branch in branches) + ")"
        case Repeat(inner, least, most):
            body = written(Group(((inner,),)) if isinstance(inner, Repeat) else inner)
            return f"{body}{{{least},{'' if most is None else most}}}"
    return node


def literal(character: str) -> str:
    """In a form that Python, Rust and Lark all read alike, in a class or outside."""
    code = ord(character)
    if character.isascii() and character.isalnum():
        return character
    code = 0xFFFD if 0xD800 <= code < 0xE000 else code  # no text has half a pair
    return rf"\x{code:02x}" if code < 128 else rf"\U{code:08x}"


def _group(tokens: Iterator[str], opener: str) -> Group:
    branches: list[list[Node]] = [[]]
    while (token := next(tokens, ")")) != ")":
        nodes = branches[-1]
        if token == "|":
            branches.append([])
        elif token[0] == "(" and token[-1] == ")":  # flags, for the rest of the group
            inner = _group(tokens, token[:-1] + ":")
            nodes.append(inner)
            break
        elif token[0] == "(":
            is_plain = token == "(" or token[-1] == ">"
            nodes.append(_group(tokens, "(?:" if is_plain else token))
        elif token[0] in _COUNTS:
            nodes.append(Repeat(nodes.pop(), *_COUNTS[token[0]]))
        elif count := re.match(_COUNT, token):
            least, comma, most = count.groups()
            limit = int(most) if most else None if comma else int(least)
            nodes.append(Repeat(nodes.pop(), int(least), limit))
        else:
            nodes.append(token)
    return Group(tuple(map(tuple, branches)), opener)


def _tokens(pattern: str) -> list[str]:
    pattern = re.sub(rf"{_PAIR}|\\.", _pair_joined, pattern)
    return [_token(found[0]) for found in _TOKEN.finditer(pattern)]


def _pair_joined(escape: re.Match[str]) -> str:
    return bytes.fromhex(escape[1] + escape[2]).decode("utf-16-be") if escape[1] else escape[0]


def _token(token: str) -> str:
    if token in ("[^]", "[]"):
        return ANY if token == "[^]" else "(?!)"
    if token in _ASCII_CLASSES:
        return f"[{_ASCII_CLASSES[token]}]"
    if token in (r"\A", r"\z", r"\Z"):
        return START if token == r"\A" else END
    if token.startswith(r"\k<"):
        return rf"\g{token[2:]}"
    if re.fullmatch(r"[(*+?].*|[.|)^$[]|\{.+|\\[bB1-9]", token):
        return token
    return _class(token) if token[0] == "[" else _character(token)


def _class(token: str) -> str:
    opener = "[^" if token[1] == "^" else "["
    items, body = _IN_CLASS.findall(token[len(opener) : -1]), ""
    while items:
        if items[1:2] == ["-"] and len(items) > 2 and not any(map(_is_set, items[0:3:2])):
            body += f"{_character(items[0])}-{_character(items[2])}"
            del items[:3]
        else:
            item = items.pop(0)
            body += _ASCII_CLASSES.get(item) or _character(item)
    return f"{opener}{body}]"


def _is_set(item: str) -> bool:
    return bool(re.match(r"\\[dDwWsSpP]|\[:", item))


def _character(token: str) -> str:
    if _is_set(token) or re.fullmatch(r"\\[fnrtv]", token):
        return token
    if code := re.fullmatch(r"\\[uUx]\{?([0-9a-fA-F]+)\}?", token):
        return literal(chr(int(code[1], 16)))
    if re.fullmatch(r"\\c.", token):
        return literal(chr(ord(token[2]) % 32))
    return literal({r"\b": "\b", r"\0": "\0"}.get(token, token[-1]))
