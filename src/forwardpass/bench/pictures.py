"""From a photo's bytes to the first token of an answer, alone or in turn with other engines."""

import io
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from forwardpass.bench.figures import Figure, Row
from forwardpass.bench.picture_peers import Peer, first_token, settings_of
from forwardpass.bench.processes import OwnProcess
from forwardpass.images.sources import with_pictures
from forwardpass.llm.request import from_keywords
from forwardpass.llm.service import Service

SIZE = (640, 480)
STRIP = (640, 120)  # has fewer tiles: for warming up, and for trying a peer's settings
QUESTION, SECOND_QUESTION = "Describe this picture.", "Which colour does it have most of?"

Turn = Callable[[bytes], tuple[float, int]]  # from a photo to the seconds, and the prompt's tokens


def photo(size: tuple[int, int], seed: int) -> bytes:
    """Each run has its own, so that no cache knows it."""
    coarse = np.random.default_rng(seed).integers(256, size=(24, 32, 3), dtype=np.uint8)
    Image.fromarray(coarse).resize(size).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def measure(settings: dict[str, Any], runs: int, peers: Sequence[str] = ()) -> Iterator[Row]:
    with ExitStack() as stack:
        service = stack.enter_context(Service(**settings))
        _ask(service, photo(STRIP, 0), QUESTION)
        turns = dict(_start(stack, name, service, settings["threads"]) for name in peers)
        firsts, seconds = [], []
        theirs: dict[tuple[str, str], list[tuple[float, int]]] = {who: [] for who in turns}
        for run in range(runs):
            logging.getLogger("forwardpass").info(f"run {run + 1} of {runs}")
            data = photo(SIZE, 1 + run)
            firsts.append(_ask(service, data, QUESTION))
            seconds.append(_ask(service, data, SECOND_QUESTION)[0])
            for who, turn in turns.items():
                theirs[who].append(turn(data))

    for column, (name, unit) in enumerate([("first token", "s"), ("prompt", "tokens")]):
        yield Row(Figure(name, unit, [result[column] for result in firsts]))
        for who, results in theirs.items():
            yield Row(Figure(name, unit, [result[column] for result in results]), *who)
    yield Row(Figure("first token of a second question", "s", seconds))
    sooner = [first / second for (first, _), second in zip(firsts, seconds, strict=True)]
    yield Row(Figure("first question ÷ second", "×", sooner))


def _ask(service: Service, data: bytes, question: str) -> tuple[float, int]:
    messages = [{"role": "user", "content": with_pictures([data], question)}]
    started = time.perf_counter()
    options = {"max_tokens": 1, "temperature": 0, "thinking": False}
    prepared = service.prepare(from_keywords(None, options, messages=messages))
    service.complete_all([prepared])
    return time.perf_counter() - started, len(prepared.token_ids)


def _start(
    stack: ExitStack, name: str, service: Service, threads: int
) -> tuple[tuple[str, str], Turn]:
    """In a process of its own, at its fastest setting."""
    peer = Peer.of(name, service.sight, threads)
    process = stack.enter_context(closing(OwnProcess(f"the peer {name}")))

    def turn(setting: str, data: bytes) -> tuple[float, int]:
        return process.call(first_token, peer, setting, data, QUESTION)

    best = min(settings_of(name), key=lambda setting: turn(setting, photo(STRIP, 0))[0])
    return (name, best), partial(turn, best)
