"""Hands a GGUF vocabulary's long texts to the `tokenizers` package, for the same ids as `bpe.py`.

Its version 1 encodes some 30 times faster, but first needs 0.3 to 4 s to build its tables.
"""

import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import regex

from forwardpass.text.tokenizer.bpe import Encoder
from forwardpass.text.tokenizer.pipeline import pipeline_encoder
from forwardpass.text.tokenizer.pretokenizers import PreTokenizer
from forwardpass.text.tokenizer.spelling import SPACE, spell_bytes

Pair = tuple[str, str]
Attempt = Callable[[str], list[int] | None]  # None where the ids might differ from ours

_LONG = 2000  # characters
_BUILD_COST = 4  # for each token, our own encoder does so many characters while tables are built
_UNKNOWN = "\0unknown"
_BYTES = spell_bytes(bytes(range(256)))
_KINDS = ("Lu", "Ll", "Lt", "Lm", "Lo", "M", "N", "P")  # all that the patterns tell apart


def with_long_texts(ours: Encoder, build: Callable[[], Attempt], tokens: int) -> Encoder:
    """Builds the tables once long texts have come that would cost `ours` as much."""
    theirs: Attempt | None = None
    seen, lock = 0, threading.Lock()

    def encode(text: str) -> list[int]:
        nonlocal theirs, seen
        if len(text) < _LONG:
            return ours(text)
        with lock:
            seen += len(text)
            if theirs is None and seen >= _BUILD_COST * tokens:
                theirs = build()
        return (theirs and theirs(text)) or ours(text)

    return encode


def byte_level(ids: Mapping[str, int], merges: Sequence[str], pre: PreTokenizer) -> Attempt:
    options = {"ignore_merges": pre.whole_words}
    attempt = _bpe(ids, _BYTES, _listed_pairs(merges), _cutting(pre.patterns, "Isolated"), options)
    knows = _character_check()
    return lambda text: attempt(text) if text.isascii() or knows(text) else None


def by_merges(ids: Mapping[str, int], merges: Sequence[str]) -> Attempt:
    return _sentencepiece(ids, _listed_pairs(merges))


def by_scores(ids: Mapping[str, int], scores: Sequence[float]) -> Attempt:
    """Every way to join two parts to a token is a merge, in the order of the tokens' scores.

    Among tokens with one score we make the leftmost first, which no order of merges can say. So a
    text in which such a token is made is left to us. Llama's runs of spaces are the exception:
    there the leftmost run is always the longest.
    """
    parts = {*ids, *"".join(ids)}
    pairs: dict[str, list[Pair]] = {}
    for token in sorted(ids, key=len):
        for cut in range(1, len(token)):
            if (left := token[:cut]) in parts and (right := token[cut:]) in parts:
                pairs.setdefault(token, []).append((left, right))
    with_score = defaultdict(list)
    for token in pairs:
        with_score[scores[ids[token]]].append(token)
    tied: set[str] = set()
    for group in with_score.values():
        if len(group) > 1 and group != [SPACE * (2 + n) for n in range(len(group))]:
            tied.update(group)
    for token in pairs if tied else ():  # the shortest first, so this reaches all that hold one
        if any(left in tied or right in tied for left, right in pairs[token]):
            tied.add(token)
    order = sorted(pairs, key=lambda token: (-scores[ids[token]], -len(token)))
    return _sentencepiece(ids, [pair for token in order for pair in pairs[token]], tied)


def _cutting(patterns: Sequence[str], behavior: str) -> dict[str, Any]:
    """The stage that cuts a text by `patterns`, and spells the pieces' bytes."""
    cut = {"type": "Split", "behavior": behavior, "invert": False}
    spell = {"add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    steps = [*({**cut, "pattern": {"Regex": p}} for p in patterns), {"type": "ByteLevel", **spell}]
    return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}


def _character_check() -> Callable[[str], bool]:
    """Tells whether the package takes each character of a text for the same kind as we do.

    Its version of Unicode may not be that of `regex`, and each version adds letters.
    """
    pattern = "|".join(rf"{n}\p{{{kind}}}" for n, kind in enumerate(_KINDS))
    model = {"type": "BPE", "vocab": dict(zip(_BYTES, range(256), strict=True)), "merges": []}
    unmatched = pipeline_encoder({**_cutting([pattern], "Removed"), "model": model})
    agreed = np.zeros(sys.maxunicode + 1, bool)
    agreed[:128] = True

    def knows(text: str) -> bool:
        codes = np.frombuffer(text.encode("utf-32-le"), "<u4")
        new = np.unique(codes[~agreed[codes]]).tolist()
        probe = "".join(f"{n}{chr(code)} " for code in new for n in range(len(_KINDS)))
        if alike := bytes(unmatched(probe)) == regex.sub(pattern, "", probe).encode():
            agreed[new] = True
        return alike

    return knows


def _listed_pairs(merges: Sequence[str]) -> list[Pair]:
    last_mentions = reversed(dict.fromkeys(reversed(merges)))
    split = (merge.split(" ") for merge in last_mentions)
    return [(pair[0], pair[1]) for pair in split if len(pair) == 2 and all(pair)]


def _sentencepiece(ids: Mapping[str, int], pairs: list[Pair], tied: Iterable[str] = ()) -> Attempt:
    stages = {"normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}}
    options = {"byte_fallback": True, "unk_token": _UNKNOWN}
    return _bpe(ids, [_UNKNOWN], pairs, stages, options, tied)


def _bpe(
    ids: Mapping[str, int],
    letters: Iterable[str],
    pairs: list[Pair],
    stages: dict[str, Any],
    options: dict[str, Any],
    tied: Iterable[str] = (),
) -> Attempt:
    """The package needs an id for each letter and each part of a merge, so we make some up."""
    needed = {*letters, *(part for left, right in pairs for part in (left, right, left + right))}
    made_up = {part: id for id, part in enumerate(needed - ids.keys(), max(ids.values()) + 1)}
    model = {"type": "BPE", "vocab": {**ids, **made_up}, "merges": pairs, **options}
    encode = pipeline_encoder({**stages, "model": model})
    doubtful = {*made_up.values(), *(ids[token] for token in tied)}

    def attempt(text: str) -> list[int] | None:
        found = encode(text)
        return found if not doubtful or doubtful.isdisjoint(found) else None

    return attempt
