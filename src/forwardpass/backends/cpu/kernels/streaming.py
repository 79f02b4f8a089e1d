"""How matrix products walk their weights, to suit the memory system."""

from collections.abc import Callable, Iterator

from forwardpass.backends.cpu.kernels.layout import panel_rows
from forwardpass.backends.cpu.kernels.tile import Tile
from forwardpass.jit.control import Variable, loop
from forwardpass.jit.maths import maximum, minimum
from forwardpass.jit.memory import Pointer
from forwardpass.jit.tracing import target
from forwardpass.jit.values import Value, as_value

MANY_ROWS = 16  # from here on, arithmetic is the limit rather than memory
STRIP_BYTES = 160 * 1024  # weights that stay in the L2 cache while all the rows pass by
_PREFETCH_BYTES = 2048


def prefetch_ahead(weights: Pointer, length: int) -> None:
    for line in range(0, length, 64):
        weights.prefetch(_PREFETCH_BYTES + line)


class Trickle:
    """Fetches the next strip a little at a time, while the arithmetic on this one goes on."""

    def __init__(self, start: Pointer, bytes_per_turn: int, passes: Value) -> None:
        """Each of `passes` over this strip calls `fetch` once per `bytes_per_turn` of it."""
        self._next = Variable(start.address)
        self._step = minimum((passes + (bytes_per_turn - 1)) // passes, 64)

    def fetch(self) -> None:
        Pointer.at(self._next.value).prefetch()
        self._next.value += self._step


def strip_columns(column_bytes: Value) -> Value:
    """How many columns, in whole panels, make a strip."""
    rows = panel_rows(target())
    return maximum(as_value(STRIP_BYTES // rows) // column_bytes, 1) * rows


def interleaved(tile: Tile, streams: int = 4) -> Iterator[Callable[[], Iterator[Value]]]:
    """Cuts the tile's panels into a few streams, and steps through them side by side:
    a core reads several distant places at once faster than it reads one.

    Each step gives a loop over the first columns of its panels, one from each stream.
    """
    rows = panel_rows(target())
    length = (tile.end_column - tile.first_column + (streams * rows - 1)) // (streams * rows) * rows
    for first in loop(tile.first_column, tile.first_column + length, rows):
        yield lambda: loop(first, tile.end_column, length)  # noqa: B023
