"""How probable the model finds given answers: for `LLM.score`, and to pick among `choices`."""

import math
from collections.abc import Callable, Mapping, Sequence

from forwardpass.arrays import Floats
from forwardpass.engine.generation import Generation
from forwardpass.sampling.logprobs import TokenLogprob

Measure = Callable[[int, Floats], TokenLogprob]  # of a token, from the logits before it


class Trial:
    """A `Generation` that says the tokens it is given, and notes their logprobs."""

    def __init__(self, tokens: Sequence[int], measure: Measure) -> None:
        self.tokens, self._measure = tokens, measure
        self.logprobs: list[TokenLogprob] = []
        self.finished = not tokens
        self.dropped_tokens = 0
        self.on_end: Callable[[], None] = lambda: None

    @property
    def score(self) -> float:
        return math.fsum(token.logprob for token in self.logprobs)

    def advance(self, logits: Floats | None) -> int:
        assert logits is not None
        token = self.tokens[len(self.logprobs)]
        self.logprobs.append(self._measure(token, logits))
        if len(self.logprobs) == len(self.tokens):
            self._end()
        return token

    def forced(self) -> Sequence[int]:
        return ()

    def foreseen(self) -> Sequence[int]:
        return self.tokens[len(self.logprobs) :]

    def branches(self) -> Sequence[Generation]:
        return ()

    def run_out_of_context(self) -> None:
        self._end()

    def _end(self) -> None:
        self.finished = True
        self.on_end()


Entrant = Callable[[list[Trial], list[float]], None]  # is told the trials and their scores


class Contest:
    """A trial for each label, from one place in an answer. The answers that stand there each
    `enter` or `leave` it, before any trial has its first token.
    """

    def __init__(self, trials: list[Trial], answers: int, bias: Mapping[int, float]) -> None:
        self.trials, self._answers, self._bias = trials, answers, bias
        self._entrants: list[Entrant] = []
        self._running = len(trials)
        for trial in trials:
            trial.on_end = self._trial_ended

    def enter(self, entrant: Entrant) -> None:
        self._entrants.append(entrant)

    def leave(self) -> None:
        self._answers -= 1
        if not self._answers:
            for trial in self.trials:
                trial.finished = True
            self.release()

    def release(self) -> None:
        """Or it and its trials and entrants would keep each other alive."""
        self.trials, self._entrants = [], []

    def _trial_ended(self) -> None:
        self._running -= 1
        if not self._running:
            trials, entrants = self.trials, self._entrants
            scores = [self._score(trial) for trial in trials]
            self.release()
            for entrant in entrants:
                entrant(trials, scores)

    def _score(self, trial: Trial) -> float:
        """A label that begins a longer one would always beat it, so it loses that one's share."""
        longer = [other for other in self.trials if _begins(trial, other)]
        nearest = (one for one in longer if not any(_begins(other, one) for other in longer))
        left = 1 - math.fsum(math.exp(min(0, other.score - trial.score)) for other in nearest)
        bias = sum(self._bias.get(token, 0) for token in trial.tokens)
        return trial.score + math.log(max(left, 1e-30)) + bias


def _begins(short: Trial, long: Trial) -> bool:
    count = len(short.tokens)
    return count < len(long.tokens) and long.tokens[:count] == short.tokens
