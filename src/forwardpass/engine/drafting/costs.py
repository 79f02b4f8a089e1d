"""What another row in a step costs on this machine, learnt from the steps themselves."""

from itertools import accumulate

MAX_ROWS = 64
PRIOR_ROW_COST = 0.15
LEARNING_RATE = 0.15


class StepCosts:
    """`relative[rows]` is a step's time, with a step of one row as the unit.

    Only neighbouring steps are compared, since all steps slow down as the context grows or the
    machine gets busy.
    """

    def __init__(self) -> None:
        self._extra = [PRIOR_ROW_COST] * (MAX_ROWS - 1)  # of the second row, the third, ...
        self.relative = [0.0, *accumulate(self._extra, initial=1.0)]
        self.unit_seconds = 0.0
        self._last = (0, 0, 0.0)

    def learn(self, sequences: int, rows: int, seconds: float) -> None:
        last_sequences, last_rows, last_seconds = self._last
        self._last = (sequences if rows <= MAX_ROWS else 0, rows, seconds)
        if rows > MAX_ROWS:
            return
        self.unit_seconds = seconds / self.relative[rows]
        if sequences != last_sequences or rows == last_rows:
            return
        (few, short), (many, long) = sorted([(rows, seconds), (last_rows, last_seconds)])
        surprise = self.relative[few] * long / short - self.relative[many]
        # One step that the system held up must not teach much.
        change = LEARNING_RATE * min(max(surprise / (many - few), -0.2), 0.2)
        for row in range(few - 1, many - 1):
            self._extra[row] = min(max(self._extra[row] + change, 0.01), 1.0)
        self.relative = [0.0, *accumulate(self._extra, initial=1.0)]
