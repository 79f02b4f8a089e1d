"""Chooses how many guessed tokens are worth a row in the step."""

from itertools import accumulate
from typing import Protocol

from forwardpass.engine.drafting.costs import MAX_ROWS, StepCosts
from forwardpass.engine.sequence import Sequence

MAX_DRAFT = 15
LIKELY = 0.45
MIN_GAIN = 0.05  # tokens that a draft must promise beyond its cost, as the estimates are rough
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
            gains = list(accumulate((chance for _, chance in guesses), initial=0.0))
            length = self._best_length(gains, rows, expected)
            if length:
                drafts[sequence] = [token for token, _ in guesses[:length]]
                rows, expected = rows + length, expected + gains[length]
        return drafts

    def _best_length(self, gains: list[float], rows: int, expected: float) -> int:
        """A draft of n tokens adds `gains[n]` to the `expected` tokens of a step of `rows`."""
        costs = self._costs.relative
        length, best = 0, (expected + MIN_GAIN) / costs[rows]
        for count in range(1, len(gains)):
            rate = (expected + gains[count]) / costs[rows + count]
            if rate > best or (self._insist and count == 1 and gains[1] >= LIKELY):
                length, best = count, rate
        if length:
            self._drafts += 1
            if self._drafts % EXPLORE_INTERVAL == 0 and length + 1 < len(gains):
                length += 1  # or a row that once seemed dear would never be timed again
        return length
