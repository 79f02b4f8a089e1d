"""Quantized weights times int8 inputs.

A register tile is a few rows of inputs by one panel. Sums within a block are exact integers, and
each lane adds its blocks from left to right, so a result never depends on the tile it fell in.
"""

from collections.abc import Callable, Iterator
from itertools import product

from forwardpass.backends.cpu.kernels.layout import PANEL_VECTORS, Layout
from forwardpass.backends.cpu.kernels.panels import PackedBlock, WideBlock
from forwardpass.backends.cpu.kernels.tile import Matrix, Tile, in_groups
from forwardpass.jit.control import Variable, leave, loop, when
from forwardpass.jit.instructions import dot_byte_pairs, dot_bytes, dot_word_pairs
from forwardpass.jit.kernel import BytePointer, Int, kernel
from forwardpass.jit.maths import fma, maximum, minimum
from forwardpass.jit.memory import Index, Pointer
from forwardpass.jit.tracing import target
from forwardpass.jit.types import F32, I16, I32, U8
from forwardpass.jit.values import Value, constant
from forwardpass.quant.formats import Format
import os

MANY_ROWS = int(os.environ.get("MANY", 16))  # from here on, arithmetic is the limit rather than memory
STRIP_BYTES = int(os.environ.get("STRIP", 160)) * 1024  # weights that stay in the L2 cache while all the rows pass by
PREFETCH_BYTES = int(os.environ.get("PF", 2048))

Block = PackedBlock | WideBlock
Cells = dict[tuple[int, int], Value]  # by (input row, vector of the panel)
_VECTORS = range(PANEL_VECTORS)


def prefetch_ahead(weights: Pointer, length: int) -> None:
    for line in range(0, length, 64):
        weights.prefetch(PREFETCH_BYTES + line)


def _broadcast(place: Pointer) -> Value:
    return place.view(I32)[0].splat(target().lanes)


def _span_sums(block: Block, inputs: list[Pointer], chunk: Value, span: int) -> Cells:
    """Σ level · input over one span: I32, or pairs of I16 that are still to be added."""
    layout, form = block.layout, block.layout.inputs
    index = chunk * (layout.chunk // form.span) + span
    sums: Cells = {}
    for t, x in enumerate(inputs):
        zero = constant(0, I32, target().lanes)
        start = _broadcast(x + form.starts_at + 4 * index) if form.bias else zero
        sums.update({(t, v): start.view(I16) if form.paired else start for v in _VECTORS})
    for quad in range(span * form.span // 4, (span + 1) * form.span // 4):
        weights = [block.operands(chunk, quad, v) for v in _VECTORS]
        for t, x in enumerate(inputs):
            codes = _broadcast(x + chunk * layout.chunk + 4 * quad)
            for v in _VECTORS:
                if form.paired:
                    sums[t, v] += dot_byte_pairs(weights[v], codes)
                else:
                    sums[t, v] = dot_bytes(sums[t, v], weights[v], codes)
    return sums


def _block_sums(block: Block, inputs: list[Pointer], before_chunk: Callable[[Value], None]) -> Cells:
    """Σ multiplier · level · input over one block."""
    layout, format, form = block.layout, block.format, block.layout.inputs
    cells = product(range(len(inputs)), _VECTORS)
    totals = {cell: Variable(constant(0, I32, target().lanes)) for cell in cells}
    ones = constant(0x10001 if form.paired else 1, I32, target().lanes)
    for chunk in loop(format.block // layout.chunk):
        before_chunk(chunk)
        for span in range(layout.chunk // form.span):
            sums = _span_sums(block, inputs, chunk, span)
            run = chunk * (layout.chunk // format.run) + span * form.span // format.run
            factors = [block.multiplier(run, v) if format.runs > 1 else ones for v in _VECTORS]
            for (t, v), sum in sums.items():
                term = dot_word_pairs(sum, factors[v]) if form.paired else sum * factors[v]
                totals[t, v].value += term
    return {cell: total.value for cell, total in totals.items()}


def _multiply_tile(
    blocks: Iterator[tuple[Value, Block]], x: list[Pointer], out: list[Pointer], stream: bool
) -> None:
    lanes = target().lanes
    totals = {cell: Variable(constant(0, F32, lanes)) for cell in product(range(len(x)), _VECTORS)}
    for index, block in blocks:
        layout, form = block.layout, block.layout.inputs
        inputs = [row + index * form.block_bytes for row in x]
        chunk_bytes = -(-layout.block_bytes * layout.rows * layout.chunk // form.block)

        def prefetch(chunk: Value) -> None:
            if stream:
                prefetch_ahead(block.start + chunk * chunk_bytes, chunk_bytes)

        sums = _block_sums(block, inputs, prefetch)
        scales = [block.scale(v) for v in _VECTORS]
        for (t, v), sum in sums.items():
            scale = scales[v] * (inputs[t] + form.scale_at).view(F32)[0]
            totals[t, v].value = fma(sum.to(F32), scale, totals[t, v].value)
        if block.format.has_offset:
            for run in loop(block.format.runs):
                offsets = [block.offset(run, v) for v in _VECTORS]
                for (t, v), total in totals.items():
                    input_sum = (inputs[t] + form.sums_at).view(F32)[run]
                    total.value = fma(offsets[v], input_sum, total.value)
    for (t, v), total in totals.items():
        out[t][v * lanes] = total.value


@kernel
def matmul_quantized(
    tile: Tile,
    out: Matrix,
    x: Matrix,
    weights: BytePointer,
    expert_bytes: Int,
    width: Int,
    *,
    format: Format,
) -> None:
    """`width` is that of the inputs. The scratch must hold a strip, and at least one wide panel."""
    layout, blocks = Layout(format, target()), width // format.block
    most = int(os.environ.get("TILE", 4)) if target().registers == 16 else 6
    weights += tile.part * expert_bytes

    def packed(column: Value, index: Index) -> PackedBlock:
        return PackedBlock(layout, weights + (column * blocks + index * layout.rows) * layout.block_bytes)

    def wide(column: Value, index: Index) -> WideBlock:
        return WideBlock(layout, tile.scratch + (column * blocks + index * layout.rows) * layout.wide_block_bytes)

    def multiply(row: Value, count: int, column: Value, block_at: Callable[[Value], Block], stream: bool) -> None:
        inputs = [x.row(row + t).view(U8) for t in range(count)]
        results = [out.row(row + t) + column for t in range(count)]
        _multiply_tile(((i, block_at(i)) for i in loop(blocks)), inputs, results, stream)

    # With many rows, unpack a strip of panels once and run all the whole tiles over it.
    rest = Variable(tile.first_row)
    with when(tile.end_row - tile.first_row >= MANY_ROWS):
        rest.value = tile.end_row - (tile.end_row - tile.first_row) % most
        strip = maximum(blocks * 0 + STRIP_BYTES // layout.rows, 0) // (blocks * layout.wide_block_bytes)
        strip = maximum(strip, 1) * layout.rows
        for first in loop(tile.first_column, tile.end_column, strip):
            columns = minimum(strip, tile.end_column - first)
            for column in loop(0, columns, layout.rows):
                for index in loop(blocks):
                    source = packed(first + column, index)
                    prefetch_ahead(source.start, layout.block_bytes * layout.rows)
                    wide(column, index).fill_from(source)
            for row in loop(tile.first_row, rest.value, most):
                for column in loop(0, columns, layout.rows):
                    multiply(row, most, first + column, lambda i: wide(column, i), False)
    for column in loop(tile.first_column, tile.end_column, layout.rows):
        for row, count in in_groups(rest.value, tile.end_row, range(most, 0, -1)):
            multiply(row, count, column, lambda i: packed(column, i), True)
