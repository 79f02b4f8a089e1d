"""How a caller names positions. A negative one counts from the end of the prompt."""

import operator
from collections.abc import Iterable
from typing import Any

from forwardpass.errors import RequestError

Positions = int | slice | Iterable[int]


def whole_numbers(given: Any, field: str) -> list[int]:
    """One number or several, as a list."""
    try:
        each = given if isinstance(given, Iterable) else [given]
        if numbers := [operator.index(number) for number in each]:
            return numbers
    except TypeError:
        pass
    raise RequestError(f"{field} must be one or more whole numbers, not {given!r:.60}", field)


def resolve(positions: Positions | None, prompt_length: int, count: int) -> list[int]:
    """Those meant out of the first `count`, in the order given. None means all."""

    def absolute(position: int) -> int:
        return position + prompt_length if position < 0 else position

    if positions is None:
        return list(range(count))
    if isinstance(positions, slice):
        ends = (positions.start or 0, count if positions.stop is None else positions.stop)
        start, stop, step = whole_numbers([*ends, positions.step or 1], "positions")
        chosen = list(range(count)[max(0, absolute(start)) : max(0, absolute(stop)) : step])
    else:
        chosen = [absolute(position) for position in whole_numbers(positions, "positions")]
    if not chosen or not 0 <= min(chosen) <= max(chosen) < count:
        raise RequestError(
            f"positions must lie from {-prompt_length} to {count - 1}, not {positions!r:.60}",
            "positions",
        )
    return chosen
