"""How far two models' passes over the same tokens lie apart, layer by layer."""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from forwardpass.arrays import Floats
from forwardpass.errors import RequestError
from forwardpass.inspection.trace import Trace

TAPS = ("embeddings", "*.output", "*.residual", "logits")
_Precision = TypeVar("_Precision", np.float32, np.float64)


@dataclass(frozen=True)
class Drift:
    errors: dict[str, float]  # by tap: |ours - theirs| / |theirs|, averaged over the positions
    divergence: float  # mean KL(theirs ‖ ours) of the next token, in nats
    agreements: int  # positions with the same best token


def drift(ours: Trace, theirs: Trace) -> Drift:
    """`theirs` holds TAPS, and `ours` at least those."""
    if (
        ours.tokens[: len(theirs.tokens)] != theirs.tokens
        or any(tap not in ours or ours[tap].shape != theirs[tap].shape for tap in theirs)
        or any(tap.endswith(".residual") and tap not in theirs for tap in ours)
    ):
        raise RequestError(
            f"{theirs.model} has other layers, sizes or tokens than {ours.model}: "
            "compare two files of one model"
        )
    errors = {tap: _relative_error(ours[tap], theirs[tap]) for tap in theirs if tap != "logits"}
    divergences, agreements = [], 0
    for q, p in zip(
        map(log_softmax, ours["logits"]), map(log_softmax, theirs["logits"]), strict=True
    ):
        divergences.append((np.exp(p) * (p - q)).sum(dtype=np.float64))
        agreements += int(p.argmax() == q.argmax())
    return Drift(errors, max(0.0, float(np.mean(divergences))), agreements)


def log_softmax(logits: NDArray[_Precision]) -> NDArray[_Precision]:
    shifted: NDArray[_Precision] = logits - logits.max(axis=-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted


def _relative_error(ours: Floats, theirs: Floats) -> float:
    lengths = np.maximum(np.linalg.norm(theirs, axis=1), 1e-30)
    return float((np.linalg.norm(ours - theirs, axis=1) / lengths).mean())
