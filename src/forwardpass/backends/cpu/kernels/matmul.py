"""Quantized weights times int8 inputs: the order in which a product's tiles are walked.

A register tile is a few rows of inputs by one panel. Each lane adds its blocks from left to right,
so a result never depends on the tile it fell in.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from forwardpass.backends.cpu.kernels.crossed import CrossedBlock, CrossedProduct
from forwardpass.backends.cpu.kernels.layout import Layout
from forwardpass.backends.cpu.kernels.panels import PackedMatrix, WideBlock
from forwardpass.backends.cpu.kernels.sums import BlockProduct, Cell, homeless
from forwardpass.backends.cpu.kernels.tile import Matrix, MatrixFields, Tile, in_groups
from forwardpass.backends.cpu.kernels.tile_sums import FoundProduct, block_sums_bytes, find_sums
from forwardpass.jit.control import Variable, leave, loop, when
from forwardpass.jit.function import half_width, target
from forwardpass.jit.kernel import BytePointer, I64Pointer, Int, kernel
from forwardpass.jit.maths import maximum, minimum
from forwardpass.jit.pointers import Index, Pointer
from forwardpass.jit.tiles import ROW_BYTES, TILE_ROWS, tiles_in_use
from forwardpass.jit.types import F32, U8
from forwardpass.jit.values import Value, as_value, constant, select
from forwardpass.quant.formats import Format

USUAL_AHEAD = 512  # bytes by which prefetching leads in each plane
SCRATCH_BYTES = 1 << 18
_SUMS_AT = 1 << 15  # in the scratch, after a slice
_STRIP_COLUMNS = 256


@dataclass(frozen=True)
class _Slice:
    """Some blocks of a few panels that lie side by side."""

    column: Value
    panels: int
    first: Value
    end: Value


class _Product:
    def __init__(
        self, tile: Tile, out: Matrix, x: Matrix, weights: PackedMatrix, terms: int
    ) -> None:
        self.tile, self.out, self.x, self.weights = tile, out, x, weights
        self.layout, self.terms = weights.layout, terms

    def _inputs(self, row: Value, index: Index) -> MatrixFields:
        start = self.x.row(row).view(U8).pinned()
        return MatrixFields(start + index * self.layout.inputs.block_bytes, self.x.stride)

    def _tile(
        self, part: _Slice, row: Value, count: int
    ) -> Iterator[tuple[Value, MatrixFields, dict[Cell, Variable]]]:
        """For each block of a slice: its index, the inputs that it meets, and the tile's totals."""
        layout, lanes, zero = self.layout, target().lanes, constant(0, F32, target().lanes)
        vectors, x = part.panels * layout.rows // lanes, self._inputs(row, 0)
        rows = (self.out.row(row) + part.column).view(U8).spaced(self.out.stride, count)
        places = {
            (t, v): rows[t].view(F32) + v * lanes for t in range(count) for v in range(vectors)
        }
        in_memory = list(places) if layout.chunks > 1 else homeless(count, vectors)
        # The long slices of "pairs" repay a copy on the stack, whose lines don't evict each other.
        in_place = [] if layout.inputs.paired else in_memory
        totals = {
            c: Variable.at(at, zero) if c in in_place else Variable(zero, on_stack=c in in_memory)
            for c, at in places.items()
        }
        with when(part.first == 0):
            for cell in in_place:
                totals[cell].value = zero
        with when(part.first > 0):
            for cell, place in places.items():
                totals[cell].value = place.load(0, lanes)
        for term in loop(part.first * self.terms, part.end * self.terms):
            inputs = MatrixFields(x.start + term * layout.inputs.block_bytes, x.stride)
            yield term // self.terms, inputs, totals
        for cell, place in places.items():
            place[0] = totals[cell].value

    def stream(self, start: Value, sizes: Sequence[int], ahead: Value) -> None:
        """For few rows: reads the packed panels straight from memory, from column `start` on."""
        tile = self.tile
        for column in loop(start, tile.end_column, self.layout.rows):
            whole = _Slice(column, 1, as_value(0), self.weights.blocks)
            panel = self.weights.panel(column)
            for row, count in in_groups(tile.first_row, tile.end_row, sizes):
                for index, x, totals in self._tile(whole, row, count):
                    block = panel.block(index)
                    BlockProduct([block], x, count).add_to(
                        totals, partial(block.prefetch, ahead=ahead)
                    )

    def unpack(self, end: Value, panels: int, sizes: Sequence[int], size: Value) -> None:
        """For many rows: unpacks `size` bytes into the cache, and takes all the rows across."""
        tile, layout = self.tile, self.layout
        passes = (tile.end_row - tile.first_row) // sizes[0]
        for part, upcoming in self._slices(end, panels, size):
            for number in range(panels):
                panel = self.weights.panel(part.column + number * layout.rows)
                for index in loop(part.first, part.end):
                    self._wide(part, index)[number].fill(panel.block(index))
            fetch = self._fetcher(upcoming, passes)
            for row, count in in_groups(tile.first_row, tile.end_row, sizes):
                if count == sizes[0]:
                    fetch()
                if count == TILE_ROWS:
                    self._cross_with_amx(part, row)
                    continue
                for index, x, totals in self._tile(part, row, count):
                    kind = CrossedProduct if layout.inputs.crossed else BlockProduct
                    product = kind(self._wide(part, index), x, count)
                    product.add_to(totals, self._input_fetcher(x, count))

    def _cross_with_amx(self, part: _Slice, row: Value) -> None:
        def sums(index: Value) -> Pointer:
            return (
                self.tile.scratch + _SUMS_AT + (index - part.first) * block_sums_bytes(self.layout)
            )

        for index in loop(part.first, part.end):
            find_sums(sums(index), self._wide(part, index), self._inputs(row, index))
        for done in loop(0, TILE_ROWS, 2):
            for index, x, totals in self._tile(part, row + done, 2):
                product = FoundProduct(
                    self._wide(part, index), x, 2, sums(index) + done * ROW_BYTES
                )
                product.add_to(totals, lambda chunk: None)

    def _slices(self, end: Value, panels: int, size: Value) -> Iterator[tuple[_Slice, _Slice]]:
        """Each with the next. Those of a strip share their inputs, in the L2 cache."""
        blocks, step = self.weights.blocks, panels * self.layout.rows
        most = maximum(size // (step * self.layout.wide_block_bytes), 1)
        count = (blocks + most - 1) // most
        length = (blocks + count - 1) // count

        def at(column: Value, first: Value) -> _Slice:
            return _Slice(column, panels, first, minimum(first + length, blocks))

        for strip in loop(self.tile.first_column, end, _STRIP_COLUMNS):
            strip_end = minimum(strip + _STRIP_COLUMNS, end)
            for first in loop(0, blocks, length):
                for column in loop(strip, strip_end, step):
                    beside, below = column + step < strip_end, first + length < blocks
                    next_column = select(below & ~beside, strip, column + step)
                    next_first = select(beside, first, select(below, first + length, 0))
                    yield at(column, first), at(next_column, next_first)

    def _wide(self, part: _Slice, index: Value) -> list[WideBlock]:
        size = self.layout.rows * self.layout.wide_block_bytes
        start = self.tile.scratch + (index - part.first) * (part.panels * size)
        kind = CrossedBlock if self.layout.inputs.crossed else WideBlock
        return [kind(self.layout, start + number * size) for number in range(part.panels)]

    def _fetcher(self, part: _Slice, calls: Value) -> Callable[[], None]:
        """A function that, called that many times, fetches the slice from memory."""
        layout, done = self.layout, Variable(0)
        chunks = (part.end - part.first) * (layout.chunks * part.panels)
        each = (chunks + calls - 1) // calls

        def fetch() -> None:
            for number in loop(done.value, minimum(done.value + each, chunks)):
                panel = self.weights.panel(part.column + number % part.panels * layout.rows)
                panel.block(part.first).prefetch(number // part.panels, level=2)
            done.value += each

        return fetch

    def _input_fetcher(self, x: MatrixFields, count: int) -> Callable[[Value], None]:
        """What to do at each chunk, to have the next rows' inputs in the cache."""
        step = self.layout.inputs.block_bytes // self.layout.chunks

        def fetch(chunk: Value) -> None:
            for row in (x.start + count * x.stride + chunk * step).spaced(x.stride, count):
                row.prefetch()

        return fetch


@kernel
def matmul_quantized(
    tile: Tile,
    out: Matrix,
    x: Matrix,
    weights: BytePointer,
    expert_bytes: Int,
    height: Int,
    width: Int,
    tuning: I64Pointer,
    *,
    format: Format,
    terms: int = 1,
) -> None:
    """The weights are [height, width]. `tuning` has the words of a `Tuner`. A block of them meets
    `terms` consecutive blocks of inputs.
    """
    start, layout = weights + tile.part * expert_bytes, Layout(format, target())
    work = _Product(tile, out, x, PackedMatrix(layout, start, height, width // format.block), terms)
    rows, widest = tile.end_row - tile.first_row, target().lanes == 16
    most = 4 if target().registers == 16 else 6
    streamed = [8, 6, 4, 3, 2, 1] if widest else [*range(most, 0, -1)]
    panels, unpacked = 1, sorted({most, 4, 2, 1}, reverse=True)
    if widest or layout.inputs.crossed:  # three rows by four vectors take the fewest instructions
        panels, unpacked = 2, [3, 2, 1]
    columns = tile.end_column - tile.first_column + (layout.rows - 1)
    many = rows > (6 if most == 4 else 2) * streamed[0]  # else unpacking again beats a copy
    rest = tile.first_column + select(many, columns - columns % (panels * layout.rows), 0)
    ahead, narrow, slice_bytes = tuning[0], tuning[1], tuning[2]
    if target().has_tiles:
        with when(many), tiles_in_use(layout.inputs.span):
            work.unpack(rest, panels, (TILE_ROWS, *unpacked), slice_bytes // 2)
    else:
        work.unpack(rest, panels, unpacked, slice_bytes)
    if widest:
        with when((rows == 1) & (narrow != 0)), half_width():
            work.stream(rest, [1], ahead)
            leave()
    work.stream(rest, streamed, select(rows == 1, ahead, USUAL_AHEAD))
