"""How often guesses turn out right."""

from collections.abc import Sequence

PRIOR_WEIGHT = 6.0  # in guesses
MAX_WEIGHT = 24.0  # older guesses fade, as a text can change from copying to prose


class Odds:
    """The chance that a guess is right, for each grade of confidence in it."""

    def __init__(self, priors: Sequence[float]) -> None:
        self.chances = list(priors)
        self._weights = [PRIOR_WEIGHT] * len(priors)

    def learn(self, grade: int, right: bool) -> None:
        weight = self._weights[grade] = min(self._weights[grade] + 1, MAX_WEIGHT)
        self.chances[grade] += (right - self.chances[grade]) / weight
