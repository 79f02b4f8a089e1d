"""Rounds activations to the form that a weight type multiplies: int8 blocks, or bfloat16."""

from forwardpass.backends.cpu.kernels.layout import InputLayout
from forwardpass.backends.cpu.kernels.tile import Matrix, Tile
from forwardpass.jit.control import Variable, loop
from forwardpass.jit.function import target
from forwardpass.jit.kernel import kernel
from forwardpass.jit.maths import ROUNDER_BITS, fma, max_lanes, maximum, round_to_int, to_bfloat
from forwardpass.jit.pointers import Pointer, stack_array
from forwardpass.jit.types import F32, I8, I16, I32, U8, U16
from forwardpass.jit.values import Value, constant, select


def _partners(x: Value, distance: int) -> Value:
    return x.shuffle([lane ^ distance for lane in range(x.lanes or 1)])


def _add_across(x: Value, distances: list[int]) -> Value:
    """Adds to each lane the lane whose number differs by each of these bits, in turn."""
    for distance in distances:
        x = x + _partners(x, distance)
    return x


def _distances(span: int, paired: bool) -> list[int]:
    """Those that sum a span, or each of its halves: lanes 2 apart are in different halves."""
    return [d for d in (16, 8, 4, 2, 1) if d < span and not (paired and d == 2)]


def _sums(x: Value, span: int, paired: bool) -> Value:
    firsts = range(0, x.lanes or 1, span)
    lanes = [first + half for first in firsts for half in ((0, 2) if paired else (0,))]
    return _add_across(x, _distances(span, paired)).shuffle(lanes)


def _reach(x: Value, layout: InputLayout) -> Value:
    """Per lane, a size that must map to at most 127. Limits leave room for rounding up."""
    reach = abs(x)
    if layout.span_limit:
        totals = _add_across(reach, _distances(layout.span, layout.paired))
        room = layout.span_limit - layout.span / (4 if layout.paired else 2)
        reach = maximum(totals * (127 / room), reach)
    if layout.pair_limit:
        reach = maximum(abs(_add_across(x, [1])) * (127 / (layout.pair_limit - 1)), reach)
    return maximum(_crossed_reach(x, layout.crossed), reach) if layout.crossed else reach


def _first_quads(x: Value) -> Value:
    """Zeros in place of every second quad."""
    return select(constant(range(x.lanes or 1), I32) & 4 == 0, x, 0)


def _crossed_reach(x: Value, level: int) -> Value:
    """An input plus a level must fit in a byte, and (128 + level + y)·(|x + x'| + 2·level) in 16
    bits. That holds if half of the first factor and the second add up to less than 256.
    """
    y = _partners(x, 4)
    both = abs(_add_across(x, [1])) + maximum(y, 0.0) * 0.5
    room = 254.5 - 2 * level - (128 + level) / 2
    return maximum(_first_quads(both) * (127 / room), abs(x) * (127 / (128 - level)))


def _find_scale(x: Pointer, block: Pointer, layout: InputLayout) -> None:
    chunk = min(32, layout.block)
    # Sizes are compared as integers: then NaN is the largest, and spoils the scale as it should.
    largest = Variable(constant(0, I32, chunk))
    for first in loop(0, layout.block, chunk):
        largest.value = maximum(_reach(x.load(first, chunk), layout).view(I32), largest.value)
    (block + layout.scale_at).view(F32)[0] = max_lanes(largest.value).view(F32) * (1 / 127)


def _round_block(x: Pointer, block: Pointer, layout: InputLayout) -> None:
    chunk, scale = min(32, layout.block), (block + layout.scale_at).view(F32)[0]
    inverse = select(scale > 1e-32, 1.0 / scale, 0.0)
    for first in loop(0, layout.block, chunk):
        codes = round_to_int(x.load(first, chunk) * inverse)
        block.view(I8)[first] = codes.to(I8)
        if layout.bias:
            starts = _sums(codes, layout.span, layout.paired) * -layout.bias
            starts += ROUNDER_BITS if layout.floating else 0
            place = block + layout.starts_at + first // layout.span * 4
            place.view(I16 if layout.paired else I32)[0] = starts.to(I16 if layout.paired else I32)
        if layout.crossed:
            crossings = _first_quads(codes * (_partners(codes, 4) + 128))
            starts = _sums(codes * (layout.crossed - layout.bias) - crossings, layout.span, True)
            place = block + layout.crossed_starts_at + first // layout.span * 4
            place.view(I16)[0] = starts.to(I16)
        if layout.sum_run:
            sums = _sums(codes, layout.sum_run, paired=False).to(F32) * scale
            (block + layout.sums_at).view(F32)[first // layout.sum_run] = sums


@kernel
def quantize_inputs(tile: Tile, out: Matrix, x: Matrix, *, layout: InputLayout) -> None:
    for row in tile.rows():
        for step in (_find_scale, _round_block):  # apart, more blocks overlap in the core
            for column in loop(tile.first_column, tile.end_column, layout.block):
                block = out.row(row).view(U8) + column // layout.block * layout.block_bytes
                step(x.row(row) + column, block, layout)


@kernel
def quantize_inputs_twice(tile: Tile, out: Matrix, x: Matrix, *, layout: InputLayout) -> None:
    """Each block is followed by a second, of what its rounding left out."""
    rest = stack_array(F32, layout.block)
    for row in tile.rows():
        for column in loop(tile.first_column, tile.end_column, layout.block):
            given = x.row(row) + column
            block = out.row(row).view(U8) + column // layout.block * (2 * layout.block_bytes)
            _find_scale(given, block, layout)
            _round_block(given, block, layout)
            codes, scale = (
                block.view(I8).load(0, layout.block),
                (block + layout.scale_at).view(F32)[0],
            )
            rest[0] = fma(codes.to(F32), -scale, given.load(0, layout.block))
            _find_scale(rest, block + layout.block_bytes, layout)
            _round_block(rest, block + layout.block_bytes, layout)


@kernel
def round_inputs_to_bfloat(tile: Tile, out: Matrix, x: Matrix) -> None:
    for row in tile.rows():
        for column in tile.vectors():
            out.row(row).view(U16)[column] = to_bfloat(x.row(row).load(column, target().lanes))
