"""Turns a `pattern` into regexes for the whole string, with no anchors and no look-around."""

import re
import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import groupby, takewhile

import regex

from forwardpass.grammar.schema.regexes import (
    ANY,
    ANYTHING,
    BOUNDARY,
    END,
    START,
    Group,
    Node,
    Nodes,
    Repeat,
    literal,
    parse,
    written,
)
from forwardpass.recent import Recent

_AHEAD, _NOT_AHEAD = "(?=", "(?!"
_WORD = [code for code in range(128) if re.match(r"\w", chr(code))]
# Only those on which all regex engines agree: ASCII, and general punctuation.
_NOT_WORD = [code for code in (*range(128), *range(0x2000, 0x203F)) if code not in _WORD]
_NO_CHARACTER = f"[^{ANY[1:]}"
_MOST_STATES, _LONGEST = 200, 20_000  # of an opposite
_translated = Recent[str, tuple[str, ...]](4 << 20)


def whole_matches(pattern: str) -> tuple[str, ...]:
    """A string has to match them all. Look-aheads at the start each give one of their own.

    Other look-arounds, and back-references, are left for the validation.
    """
    if (found := _translated.get(pattern)) is None:
        found = _whole_matches(parse(pattern))
        _translated.put(pattern, found, sum(map(sys.getsizeof, (pattern, found, *found))))
    return found


def _whole_matches(tree: Group) -> tuple[str, ...]:
    if len(tree.branches) > 1 or not any(map(_looks_ahead, _leading(tree.branches[0]))):
        return (written(_whole(tree)),)
    leading = _leading(tree.branches[0])
    rest = [node for node in tree.branches[0] if not (node in leading and _looks_ahead(node))]
    parts: list[str | None] = [written(_whole(Group(((START, *rest),))))]
    for node in leading:
        if isinstance(node, Group):
            ahead = Group(tuple((START, *branch) for branch in node.branches))
            parts.append(written(_whole(ahead)) if node.opener == _AHEAD else _opposite(ahead))
    return tuple(part for part in parts if part is not None)


def opposite(pattern: str) -> str | None:
    """A regex for the whole strings in which `pattern` is not found, unless that is too hard."""
    return _opposite(parse(pattern))


def _looks_ahead(node: Node) -> bool:
    return isinstance(node, Group) and node.opener in (_AHEAD, _NOT_AHEAD)


def _leading(nodes: Nodes) -> list[Node]:
    return list(takewhile(lambda node: node in (START, BOUNDARY) or _looks_ahead(node), nodes))


def _whole(tree: Group) -> Node:
    return _without_assertions(_spanning(tree))


def _spanning(tree: Group) -> Node:
    """A pattern may match anywhere, unless it is anchored. The end is the start in a mirror."""
    return _mirrored(_from_start(_mirrored(_from_start(tree))))


def _from_start(node: Node) -> Node:
    assert isinstance(node, Group)
    return Group(tuple(map(_branch_from_start, node.branches)), node.opener)


def _branch_from_start(nodes: Nodes) -> Nodes:
    anchors = list(takewhile(lambda node: node in (START, BOUNDARY), nodes))
    rest = nodes[len(anchors) :]
    if BOUNDARY in anchors:
        return (_after_boundary(rest, at_start=START in anchors),)
    if anchors:
        return rest
    match nodes:
        case (Group(_, opener) as first, *_) if opener[-1] == ":" and _has_anchor(first):
            return (_from_start(first), *nodes[1:])
        case (Repeat(Group() as first, least, 1), *_) if not least and _has_anchor(first):
            return _branch_from_start((Group(((first,), ())), *nodes[1:]))
    return (ANYTHING, *nodes)


def _has_anchor(group: Group) -> bool:
    firsts = (branch[0] for branch in group.branches if branch)
    return any(
        _has_anchor(first) if isinstance(first, Group) else first in (START, BOUNDARY)
        for first in firsts
    )


def _after_boundary(nodes: Nodes, at_start: bool) -> Node:
    """Of the first character and the one before, just one is part of a word."""
    outside = Repeat(Group(((ANYTHING, _class(_NOT_WORD)),)), 0, 1)
    ways: list[tuple[Nodes, list[int]]] = [((), _WORD)]
    if not at_start:
        ways = [((outside,), _WORD), ((ANYTHING, _class(_WORD)), _NOT_WORD)]
    steps = _first_steps(nodes)
    branches = tuple(
        (*before, _class(codes), *rest)
        for first, rest in steps
        for before, allowed in ways
        if first and (codes := [code for code in allowed if _matches(first, code)])
    )
    is_impossible = at_start and all(first for first, _ in steps)
    return Group(branches or ((_NO_CHARACTER,) if is_impossible else nodes,))


def _mirrored(node: Node) -> Node:
    match node:
        case Group(branches, opener):
            return Group(tuple(tuple(map(_mirrored, b[::-1])) for b in branches), opener)
        case Repeat(inner, least, most):
            return Repeat(_mirrored(inner), least, most)
    return {START: END, END: START}.get(node, node)


def _without_assertions(node: Node) -> Node:
    match node:
        case Group(branches, opener) if opener[-1] == ":":
            return Group(tuple(tuple(map(_without_assertions, b)) for b in branches), opener)
        case Repeat(inner, least, most):
            return Repeat(_without_assertions(inner), least, most)
        case str() if re.match(r"\\[1-9g]", node):
            return ANYTHING
        case str() if not _is_assertion(node):
            return node
    return Group(((),))


def _is_assertion(node: Node) -> bool:
    if isinstance(node, Group):
        return node.opener[-1] != ":"
    return node in (START, END, BOUNDARY, r"\B", "(?!)")


def _first_steps(nodes: Nodes) -> list[tuple[str, Nodes]]:
    """Each first character with what must follow it; "" if there may be none."""
    steps, seen, pending = [], set(), [nodes]
    while pending:
        if (nodes := pending.pop()) in seen:
            continue
        seen.add(nodes)
        first, rest = nodes[0] if nodes else "", nodes[1:]
        if _is_assertion(first):
            pending.append(rest)
        elif isinstance(first, Group):
            pending += [branch + rest for branch in first.branches]
        elif isinstance(first, Repeat):
            pending += [] if first.least else [rest]
            again = Repeat(first.node, max(first.least - 1, 0), first.most and first.most - 1)
            pending += [] if first.most == 0 else [(first.node, again, *rest)]
        else:
            steps.append((first, rest))
    return steps


def _opposite(tree: Group) -> str | None:
    """Makes an automaton, swaps its accepting states for the others, and reads a regex off it."""
    spanning = _spanning(tree)
    source = written(spanning)
    if spanning != _without_assertions(spanning) or re.search(r"\\[pP]|\(\?[^:]", source):
        return None
    # Each code stands for all up to the next, since the pattern tells none of those apart.
    named = [int(code, 16) for code in re.findall(r"\\U(\w{8})", source)]
    codes = sorted({*range(129), *named, *(code + 1 for code in named)} - {0x110000})
    states: list[frozenset[Nodes]] = [frozenset({(spanning,)})]
    edges: dict[tuple[int, int], str] = {(-1, 0): ""}  # -1 is the way in, and -2 the way out
    for number, state in enumerate(states):
        if number > _MOST_STATES:
            return None
        steps = [step for nodes in state for step in _first_steps(nodes)]
        if all(first for first, _ in steps):
            edges[number, -2] = ""
        elif (ANY, (ANYTHING,)) in steps:
            continue  # whatever follows, the pattern has matched
        for after, spans in _moves(steps, codes).items():
            states += [] if after in states else [after]
            edges[number, states.index(after)] = _spans_as_class(spans)
    return _regex_of(edges, len(states))


def _moves(
    steps: list[tuple[str, Nodes]], codes: list[int]
) -> dict[frozenset[tuple[Node, ...]], list[tuple[int, int]]]:
    """The states that come next, each with the spans of characters that lead there."""
    moves: dict[frozenset[Nodes], list[tuple[int, int]]] = {}
    for code, end in zip(codes, [*codes[1:], 0x110000], strict=True):
        after = frozenset(rest for first, rest in steps if first and _matches(first, code))
        spans = moves.setdefault(after, [])
        spans.append((spans.pop()[0] if spans and spans[-1][1] == code - 1 else code, end - 1))
    return moves


def _regex_of(edges: dict[tuple[int, int], str], count: int) -> str | None:
    """Takes the states out one by one, and joins the edges that went through each."""
    for state in reversed(range(count)):
        loop = f"(?:{edges.pop((state, state))})*" if (state, state) in edges else ""
        into = {a: edges.pop((a, b)) for a, b in list(edges) if b == state}
        out = {b: edges.pop((a, b)) for a, b in list(edges) if a == state}
        for a, before in into.items():
            for b, after in out.items():
                way = before + loop + after
                edges[a, b] = f"(?:{edges[a, b]}|{way})" if (a, b) in edges else way
                if len(edges[a, b]) > _LONGEST:
                    return None
    return edges.get((-1, -2), _NO_CHARACTER)


@lru_cache(2**14)
def _matches(character: str, code: int) -> bool:
    return bool(re.match(r"\\[1-9g]", character) or regex.match(character, chr(code)))


def _class(codes: list[int]) -> str:
    return _spans_as_class(_spans(codes))


def _spans(codes: list[int]) -> Iterator[tuple[int, int]]:
    for _, run in groupby(enumerate(codes), lambda pair: pair[1] - pair[0]):
        span = [code for _, code in run]
        yield span[0], span[-1]


def _spans_as_class(spans: Iterable[tuple[int, int]]) -> str:
    return "[" + "".join(f"{literal(chr(a))}-{literal(chr(b))}" for a, b in spans) + "]"
