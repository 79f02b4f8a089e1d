"""What another row in a step costs on this machine, learnt from the steps themselves."""

from itertools import accumulate

MAX_ROWS = 64
PRIOR_ROW_COST = 0.2
MAX_ROW_COST = 0.9  # so that the surest guesses are still tried
MAX_WEIGHT = 12.0  # in comparisons; older ones fade
MAX_SURPRISE = 0.4  # per row: one step that the system held up must not teach much


class StepCosts:
    """`relative[rows]` is a step's time, with a step of one row as the unit.

    Only neighbouring steps are compared, since all steps slow down as the context grows or the
    machine gets busy. Each row has a cost of its own, since kernels work in tiles.
    """

    def __init__(self) -> None:
        self._extra = [PRIOR_ROW_COST] * (MAX_ROWS - 1)  # of the second row, the third, ...
        self._weights = [1.0] * (MAX_ROWS - 1)
        self._most_rows = 1  # in any comparison so far
        self._last = (0, 0, 0.0)
        self.relative = [0.0, *accumulate(self._extra, initial=1.0)]
        self.unit_seconds = 0.0

    def learn(self, sequences: int, rows: int, seconds: float) -> None:
        """From a step of up to MAX_ROWS rows, all with logits."""
        last_sequences, last_rows, last_seconds = self._last
        self._last = (sequences, rows, seconds)
        self.unit_seconds = seconds / self.relative[rows]
        if sequences == last_sequences and rows != last_rows:
            (few, short), (many, long) = sorted([(rows, seconds), (last_rows, last_seconds)])
            self._compare(few, many, long / short)

    def _compare(self, few: int, many: int, ratio: float) -> None:
        surprise = (self.relative[few] * ratio - self.relative[many]) / (many - few)
        surprise = min(max(surprise, -MAX_SURPRISE), MAX_SURPRISE)
        extra, weights = self._extra, self._weights
        for row in range(few - 1, many - 1):
            weights[row] = min(weights[row] + 1, MAX_WEIGHT)
            extra[row] = min(max(extra[row] + surprise / weights[row], 0.01), MAX_ROW_COST)
        if many >= self._most_rows:  # rows that were never tried are taken to cost like the last
            self._most_rows = many
            extra[many - 1 :] = [extra[many - 2]] * (MAX_ROWS - many)
        self.relative = [0.0, *accumulate(extra, initial=1.0)]
