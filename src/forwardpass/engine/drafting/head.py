"""Guesses with the model's own prediction head, from the states that the model's steps leave."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np

from forwardpass.arrays import Floats
from forwardpass.backends.ops import LOGITS
from forwardpass.backends.step import EMPTY_STATE, PAGE_SIZE, Capacity, Runner, Span, StateLayout
from forwardpass.engine.drafting.ngram import NgramGuesser
from forwardpass.engine.drafting.passes import Lookahead, PassGuesser
from forwardpass.engine.drafting.speculator import MAX_DRAFT
from forwardpass.engine.job import Plan, Sequence
from forwardpass.models.model import STATE
from forwardpass.models.predictor import Predictor

SEATS = 4  # sequences that it serves at once: in a larger batch, guesses seldom pay
SEAT_PAGES = 32  # when they are full, the head starts again from the backlog
BACKLOG = 512  # the most states that are kept for a sequence
STEP_ROWS = 128
SURE_COPY = 0.85  # the chance from which a guess by n-grams, which is free, goes first


@dataclass(slots=True)
class _Trail:
    """A sequence's latest states, up to the position `end`."""

    end: int
    shifts: int  # the sequence's
    states: deque[Floats] = field(default_factory=lambda: deque(maxlen=BACKLOG))
    seat: int | None = None
    length: int = 0  # of the head's own past, in its seat
    read: int = 0  # the position of the first state that is not in that past


class HeadGuesser(PassGuesser):
    """The head reads only when a guess is wanted, and only what the model has lately computed.
    So the caches and preemption need not know of it, and one that fails costs next to nothing.
    """

    def __init__(self, predictor: Predictor, layout: StateLayout, main: Runner) -> None:
        super().__init__()
        self._pools, self._recurs = len(layout.pools), layout.state_bytes > 0
        pages = (SEATS * SEAT_PAGES,) * self._pools
        capacity = Capacity(SEAT_PAGES * PAGE_SIZE, pages, SEATS + 2, STEP_ROWS, 1)
        self._runner = main.sibling(predictor.forward, capacity)
        self._trails: WeakKeyDictionary[Sequence, _Trail] = WeakKeyDictionary()
        self._copies = NgramGuesser()

    def ask(self, plan: Plan) -> None:
        """Before a step: has each span give the states that may be read."""
        for sequence, span in plan:
            first = max(0, len(sequence.tokens) - BACKLOG - span.start)
            span.asks = {**span.asks, STATE: range(first, len(span.tokens))}

    def keep(self, plan: Plan, results: Mapping[str, Floats]) -> None:
        """After it. Those of a draft may be wrong; the next step then replaces them."""
        states = results[STATE]
        for sequence, span in plan:
            count = len(span.asks[STATE])
            self._extend(sequence, span, states[:count])
            states = states[count:]

    def _extend(self, sequence: Sequence, span: Span, states: Floats) -> None:
        end, trail = span.start + len(span.tokens), self._trails.get(sequence)
        start = end - len(states)
        goes_on = trail and max(trail.read, trail.end - len(trail.states)) <= start <= trail.end
        if not (trail and goes_on and trail.shifts == sequence.shifts):
            trail = self._trails[sequence] = _Trail(start, sequence.shifts)
        _cut(trail, start)
        trail.states.extend(states.copy())
        trail.end = end

    def guess(
        self, sequence: Sequence, checks: list[float], price: float
    ) -> list[tuple[int, float]]:
        copied = self._copies.guess(sequence, checks, price)
        if copied and copied[0][1] >= SURE_COPY:
            return copied
        own = super().guess(sequence, checks, price)
        return max(own, copied, key=lambda guesses: sum(chance for _, chance in guesses))

    def reset(self) -> None:
        self._trails.clear()
        self._copies.reset()

    def close(self) -> None:
        self._runner.close()

    def lookahead(self, sequence: Sequence) -> Lookahead:
        trail, end = self._trails.get(sequence), len(sequence.tokens) - 1
        if not trail or not trail.end - len(trail.states) < end <= trail.end or trail.read >= end:
            return
        _cut(trail, end)
        if (seat := self._seat(trail)) is None:
            return
        first = end - len(trail.states)
        is_full = trail.length + end - trail.read + MAX_DRAFT > SEAT_PAGES * PAGE_SIZE
        if is_full or not trail.length or trail.read < first:
            trail.length, trail.read = 0, first  # RoPE cares only for distances
        slot = seat + 1
        while trail.read < end:
            tokens = sequence.tokens[trail.read + 1 :][:STEP_ROWS]
            states = np.stack([trail.states[trail.read - first + i] for i in range(len(tokens))])
            before = slot if trail.length else EMPTY_STATE
            results = self._step(seat, trail.length, tokens, states, before, slot)
            trail.length, trail.read = trail.length + len(tokens), trail.read + len(tokens)
        for length in range(trail.length, trail.length + MAX_DRAFT):
            token = yield results[LOGITS][0]
            results = self._step(seat, length, [token], results[STATE].copy(), slot, SEATS + 1)
            slot = SEATS + 1  # guesses go on in a spare one

    def _seat(self, trail: _Trail) -> int | None:
        if trail.seat is None:
            for sequence, other in self._trails.items():
                if not sequence.past.length:  # it has ended, or waits
                    other.seat = None
            taken = {other.seat for other in self._trails.values()}
            trail.seat, trail.length = min(set(range(SEATS)) - taken, default=None), 0
        return trail.seat

    def _step(
        self, seat: int, start: int, tokens: list[int], states: Floats, before: int, after: int
    ) -> Mapping[str, Floats]:
        pages = [range(seat * SEAT_PAGES, (seat + 1) * SEAT_PAGES)] * self._pools
        slots = [before, *[after] * len(tokens)] if self._recurs else []
        return self._run(self._runner, Span(tokens, start, 1, pages, slots, inputs={STATE: states}))


def _cut(trail: _Trail, end: int) -> None:
    for _ in range(trail.end - end):
        trail.states.pop()
    trail.end = end
