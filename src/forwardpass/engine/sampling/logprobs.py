"""How probable the model found a token, before any sampling stage."""

from dataclasses import dataclass
from typing import NamedTuple


class Alternative(NamedTuple):
    token_id: int
    logprob: float


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    """Natural logarithms, of the raw distribution."""

    token_id: int
    logprob: float
    top: list[Alternative]  # the most probable tokens at this position, best first
