"""Attention's 16-bit products with half the multiplications: see `kernels/crossed.py`.

Each step of a sum's first half is crossed with one of its second. The sums are the same integers.
"""

from collections.abc import Iterator
from itertools import product

from forwardpass.jit.control import Variable, loop
from forwardpass.jit.function import target
from forwardpass.jit.instructions import dot_word_pairs, dot_words, pin
from forwardpass.jit.maths import sum_lanes
from forwardpass.jit.pointers import Index, Pointer, stack_array
from forwardpass.jit.types import I16, I32
from forwardpass.jit.values import Value, constant

QUERIES, VECTORS = 3, 4  # of a tile


def left_start(row: Pointer, steps: int) -> Value:
    """-Σ x·y of a row that has a lane for each step."""
    lanes, half = target().lanes, steps // 2
    total = constant(0, I32, lanes)
    for step in range(0, half, lanes):
        total = dot_words(total, *(row.view(I32).load(step + i, lanes) for i in (0, half)))
    return -sum_lanes(total)


class Right:
    """A page's keys or values, [steps, columns] lanes, and each column's -Σ a·b."""

    def __init__(self, start: Pointer, steps: int, columns: int) -> None:
        self.start, self.half, self.columns = start.view(I32), steps // 2, columns
        self.starts, lanes = stack_array(I32, columns), target().lanes
        for column in loop(0, columns, VECTORS * lanes):
            totals = [Variable(constant(0, I32, lanes)) for _ in range(VECTORS)]
            for step in loop(self.half):
                for v, total in enumerate(totals):
                    total.value -= dot_word_pairs(*self._pair(step, column + v * lanes))
            for v, total in enumerate(totals):
                self.starts[column + v * lanes] = total.value

    def _pair(self, step: Value, column: Index) -> list[Value]:
        place = self.start + step * self.columns + column
        return [place.load(i * self.columns, target().lanes).view(I16) for i in (0, self.half)]

    def sums(
        self, rows: list[Pointer], starts: list[Value], column: Index, steps: Iterator[Value]
    ) -> dict[tuple[int, int], Value]:
        """Σ row · column, by row and by vector. `steps` counts to half of a row."""
        lanes = target().lanes
        totals = {
            (q, c): Variable(self.starts.load(column + c, lanes) + starts[q])
            for q, c in product(range(len(rows)), range(0, VECTORS * lanes, lanes))
        }
        for step in steps:
            for q, row in enumerate(rows):
                x, y = (pin(row.view(I32)[step + i].splat(lanes)).view(I16) for i in (0, self.half))
                for c in range(0, VECTORS * lanes, lanes):
                    a, b = self._pair(step, column + c)
                    totals[q, c].value = pin(dot_words(totals[q, c].value, a + y, b + x))
        return {cell: total.value for cell, total in totals.items()}
