"""How well a model predicts a text, and how far it is from another model on the same tokens."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from forwardpass.arrays import Floats
from forwardpass.errors import RequestError
from forwardpass.inspection.drift import log_softmax

Logits = Callable[[Sequence[int]], Floats]  # token ids to [positions, vocabulary]
ROWS_AT_ONCE = 32  # keeps the float64 copies of a large vocabulary small


@dataclass(frozen=True)
class Chunk:
    """Tokens that are read with no memory of those before."""

    tokens: list[int]
    first_scored: int


def all_tokens(tokens: list[int], start: list[int], size: int) -> list[Chunk]:
    """Scores each token of the text that has one before it. `start` is [BOS] or empty.

    Without BOS, a chunk starts with the last token of the one before.
    """
    whole = start + tokens
    if len(whole) < 2:
        raise RequestError("the text is too short to score: it needs two tokens or more")
    steps = range(1, len(whole), size - 1)
    return [Chunk((start or [whole[i - 1]]) + whole[i : i + size - 1], 1) for i in steps]


def second_halves(tokens: list[int], start: list[int], size: int) -> list[Chunk]:
    """As llama-perplexity: only full chunks, BOS in place of the first token of each, and only
    the predictions made from the second half.
    """
    whole = start + tokens
    if len(whole) < size:
        message = f"the text has {len(whole)} tokens, less than one chunk of {size}: lower --chunk"
        raise RequestError(message)
    steps = range(0, len(whole) - size + 1, size)
    return [Chunk(start + whole[i + len(start) : i + size], size // 2 + 1) for i in steps]


@dataclass
class Scores:
    """One entry for each scored token, in nats. The last three need a reference model."""

    losses: list[float] = field(default_factory=list)
    reference_losses: list[float] = field(default_factory=list)
    divergences: list[float] = field(default_factory=list)  # KL(reference ‖ model)
    agreements: list[bool] = field(default_factory=list)  # on the best token

    def add(self, chunk: Chunk, model: Logits, reference: Logits | None) -> None:
        # Row i predicts token i + 1.
        predictions = model(chunk.tokens[:-1])
        expected = reference(chunk.tokens[:-1]) if reference else None
        for row in range(chunk.first_scored - 1, len(predictions), ROWS_AT_ONCE):
            rows = slice(row, row + ROWS_AT_ONCE)
            targets = chunk.tokens[1:][rows]
            ours = log_softmax(predictions[rows].astype(np.float64))
            self.losses += _losses(ours, targets)
            if expected is not None:
                self._compare(ours, log_softmax(expected[rows].astype(np.float64)), targets)

    def _compare(
        self, ours: NDArray[np.float64], theirs: NDArray[np.float64], targets: list[int]
    ) -> None:
        self.reference_losses += _losses(theirs, targets)
        self.agreements += (ours.argmax(axis=1) == theirs.argmax(axis=1)).tolist()
        shared = min(ours.shape[1], theirs.shape[1])  # one may have more padding after its tokens
        ours, theirs = ours[:, :shared], theirs[:, :shared]
        self.divergences += (np.exp(theirs) * (theirs - ours)).sum(axis=1).tolist()

    def summary(self) -> dict[str, float]:
        perplexity = math.exp(np.mean(self.losses))
        figures = {
            "tokens": len(self.losses),
            "perplexity": perplexity,
            "perplexity_error": perplexity * float(np.std(self.losses)) / len(self.losses) ** 0.5,
        }
        if self.divergences:
            figures |= {
                "reference_perplexity": math.exp(np.mean(self.reference_losses)),
                "kl_mean": float(np.mean(self.divergences)),
                "kl_99th_percentile": float(np.percentile(self.divergences, 99)),
                "kl_max": max(self.divergences),
                "top_token_agreement": float(np.mean(self.agreements)),
            }
        return figures


def _losses(logprobs: NDArray[np.float64], targets: list[int]) -> list[float]:
    return [-float(logprobs[row, target]) for row, target in enumerate(targets)]
