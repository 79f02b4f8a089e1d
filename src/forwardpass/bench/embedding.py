"""Embedding texts of mixed lengths, and one short query, alone or in turn with other engines."""

import logging
import random
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import numpy as np

from forwardpass.arrays import Floats
from forwardpass.bench.embedding_peers import Embed, batch_sizes, open_peer
from forwardpass.bench.figures import OURS, Figure, Row
from forwardpass.bench.processes import OwnProcess
from forwardpass.llm.service import Service

log = logging.getLogger("forwardpass")

TEXTS, QUERIES = 128, 15
QUERY = "How do I catch an exception?"
_REST = 0.1  # seconds, for the last engine's threads to stop spinning


def mixed_texts(count: int) -> list[str]:
    """Stretches of Python's manual, from 4 to 128 words: as many in each doubling of the length."""
    from pydoc_data.topics import topics

    rng = random.Random(0)
    words = [word for topic in topics.values() for word in topic.split() if word.isalpha()]
    starts = [rng.randrange(len(words) - 128) for _ in range(count)]
    return [" ".join(words[start : start + round(2 ** rng.uniform(2, 7))]) for start in starts]


def measure(settings: dict[str, Any], runs: int, peers: Sequence[str] = ()) -> Iterator[Row]:
    """Each time is from texts to vectors. A peer gets the batch size that is fastest for it."""
    texts = mixed_texts(TEXTS)
    with ExitStack() as stack:
        reader = stack.enter_context(Service(**settings)).reader("embed")

        def embed(texts: Sequence[str]) -> Floats:
            return reader.run(reader.prepare_texts((("", t) for t in texts), overflow="truncate"))

        tokens = reader.prepare_texts((("", t) for t in texts), overflow="truncate").tokens
        log.info(f"{len(texts)} texts of {tokens / len(texts):.0f} tokens on average")
        turns = {(OURS, ""): partial(_timed, embed)}
        for peer in peers:
            process = stack.enter_context(closing(OwnProcess(f"the peer {peer}")))
            opening = (peer, str(settings["model"]), settings["threads"])
            turn = partial(_ask, process, opening)
            trials = [(turn(size, texts)[0], size) for size in batch_sizes(peer) for _ in range(2)]
            size = min(trials)[1]
            turns[peer.rpartition("/")[2], f"batch={size}"] = partial(turn, size)
        embed(texts)
        results = [{who: turn(texts) for who, turn in turns.items()} for _ in range(runs)]

    for who in turns:
        yield Row(Figure("mixed lengths", "texts/s", [TEXTS / r[who][0] for r in results]), *who)
    for who in turns:
        yield Row(Figure("one short query", "ms", [1e3 * r[who][1] for r in results]), *who)
    for who in list(turns)[1:]:
        cosine = _least_cosine(results[0][OURS, ""][2], results[0][who][2])
        log.info(f"{who[0]} agrees with our vectors to a cosine of {cosine:.4f} or more")


def _timed(embed: Embed, texts: Sequence[str]) -> tuple[float, float, Floats]:
    """The seconds for all the texts, those for the query, and the texts' vectors."""
    time.sleep(_REST)
    times = [time.perf_counter()]
    vectors = embed(texts)
    times.append(time.perf_counter())
    for _ in range(QUERIES):
        embed([QUERY])
        times.append(time.perf_counter())
    whole, *queries = np.diff(times).tolist()
    return whole, statistics.median(queries), vectors


def _least_cosine(ours: Floats, theirs: Floats) -> float:
    lengths = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
    return float(((ours * theirs).sum(axis=1) / lengths).min())


def _ask(
    process: OwnProcess, opening: tuple[str, str, int], size: int, texts: Sequence[str]
) -> tuple[float, float, Floats]:
    return process.call(_in_the_peers_process, opening, size, texts)


def _in_the_peers_process(
    opening: tuple[str, str, int], size: int, texts: Sequence[str]
) -> tuple[float, float, Floats]:
    return _timed(partial(open_peer(*opening), size), texts)
