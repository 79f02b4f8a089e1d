"""Chooses how many guessed tokens are worth a row in the step."""

from typing import Protocol

from forwardpass.engine.drafting.costs import MAX_ROWS, StepCosts
from forwardpass.engine.sequence import Sequence

MAX_DRAFT = 15
LIKELY = 0.45
CAUTION = 0.03  # off each chance: the estimates are rough, and a near tie gains nothing
EXPLORE_INTERVAL = 16  # drafts


class Guesser(Protocol):
    def guess(self, sequence: Sequence, limit: int, price: float) -> list[tuple[int, float]]:
        """Up to `limit` next tokens, each with the chance that it and all before it are right.

        `price` is the seconds that a token takes without guessing.
        """

    def reset(self) -> None:
        """Forgets every sequence."""

    def close(self) -> None: ...


class Speculator:
    """Timing decides only what is drafted. What comes out never depends on that."""

    def __init__(self, guesser: Guesser, context: int, *, insist: bool) -> None:
        """With `insist`, a likely first guess is checked whatever a row costs."""
        self._guesser = guesser
        self._context = context
        self._insist = insist
        self._costs = StepCosts()
        self._drafts = 0
        self.observe_step = self._costs.learn
        self.reset = guesser.reset
        self.close = guesser.close

    def propose(self, batch: list[Sequence], room: int) -> dict[Sequence, list[int]]:
        """The drafts that promise the most tokens per second, in at most `room` more rows."""
        costs = self._costs.relative
        rows = len(batch)
        expected = float(rows)
        max_rows = min(rows + room, MAX_ROWS)
        drafts = {}
        for sequence in batch:
            limit = min(MAX_DRAFT, max_rows - rows, self._context - len(sequence.tokens) - 1)
            if limit <= 0 or sequence.job.hooks or not sequence.job.prefilled_at:
                continue
            price = self._costs.unit_seconds * costs[rows] / expected
            guesses = self._guesser.guess(sequence, limit, price)
            length, best, gain = 0, expected, 0.0
            for count, (_, chance) in enumerate(guesses, 1):
                gain += chance - CAUTION
                pays = (expected + gain) / costs[rows + count] > best / costs[rows + length]
                if pays or (self._insist and count == 1 and chance >= LIKELY):
                    length, best = count, expected + gain
            if length:
                self._drafts += 1
                if self._drafts % EXPLORE_INTERVAL == 0 and length < len(guesses):
                    length += 1  # or a row that once seemed dear would never be timed again
                drafts[sequence] = [token for token, _ in guesses[:length]]
                rows, expected = rows + length, best
        return drafts
