"""The arithmetic of a quantized product: a block of a panel or two times a few rows of int8 inputs.

Sums within a block are exact integers, so any way of finding them gives the same bits.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import product

from forwardpass.backends.cpu.kernels.panels import PackedBlock, WideBlock
from forwardpass.backends.cpu.kernels.tile import MatrixFields
from forwardpass.jit.control import Variable, loop
from forwardpass.jit.function import target
from forwardpass.jit.instructions import (
    add_product,
    dot_byte_pairs,
    dot_byte_squares,
    dot_bytes,
    dot_words,
    pin,
)
from forwardpass.jit.maths import ROUNDER, fma
from forwardpass.jit.pointers import Index, Pointer
from forwardpass.jit.types import F32, I16, I32
from forwardpass.jit.values import Value, constant

Block = PackedBlock | WideBlock
Cell = tuple[int, int]  # a row of inputs, and a vector of the weights' rows
Cells = dict[Cell, Value]


def homeless(rows: int, vectors: int) -> list[Cell]:
    """The cells of a second set of sums that would not fit in the registers beside the first."""
    operands = vectors + {"mixed": 3, "pairs": 6, "signed": 3 + rows}[target().byte_dot]
    spare = target().registers - rows * vectors - operands
    fitting = spare if spare >= rows * vectors else max(spare - 3, 0)
    return list(product(range(rows), range(vectors)))[fitting:]


def broadcast(place: Pointer) -> Value:
    return place.view(I32)[0].splat(target().lanes)


def _input_quads(x: Pointer, quads: range) -> Iterator[Value]:
    """Each in all the lanes. x86 broadcasts as it loads; Arm's `sdot` can pick a lane itself."""
    if target().byte_dot != "signed":
        yield from (broadcast(x + 4 * quad) for quad in quads)
        return
    for first in quads[::4]:
        four = x.view(I32).load(first, 4)
        yield from (four.shuffle([lane] * target().lanes) for lane in range(4))


class BlockProduct:
    """`x` starts at the block of the first of `rows`."""

    def __init__(self, blocks: Sequence[Block], x: MatrixFields, rows: int) -> None:
        self.blocks, self.x, self.rows, self.layout = blocks, x, rows, blocks[0].layout
        self.format, self.form = self.layout.format, self.layout.inputs
        self.vectors = list(product(blocks, range(self.layout.rows // target().lanes)))
        self.cells = list(product(range(rows), range(len(self.vectors))))
        self.zero = constant(0, I32, target().lanes)

    def _inputs(self, offset: Index = 0) -> list[Pointer]:
        return (self.x.start + offset).spaced(self.x.stride, self.rows)

    def add_to(self, totals: dict[Cell, Variable], each_chunk: Callable[[Value], None]) -> None:
        form, sums, results = self.form, self._block_sums(each_chunk), {}
        inputs, scales = self._inputs(), cache(self._scale)
        input_scales = cache(lambda t: broadcast(inputs[t] + form.scale_at).view(F32))
        for t, v in self._in_order():
            scale, excess = scales(v)
            if form.floating:  # one operation converts and scales
                factors = fma(sums[t, v].view(F32), scale, excess), input_scales(t)
            elif form.paired:  # the scales meet while the sums are still being widened
                factors = sums[t, v].to(F32), scale * input_scales(t)
            else:
                factors = sums[t, v].to(F32) * scale, input_scales(t)
            results[t, v] = add_product(totals[t, v].value, *factors)
        offsets = [block.offsets(v) for block, v in self.vectors]
        for run in range(self.format.runs * self.format.has_offset):
            offset = cache(lambda v: next(offsets[v]))
            input_sum = cache(lambda t, at=form.sums_at + 4 * run: broadcast(inputs[t] + at))
            for t, v in self._in_order():
                results[t, v] = add_product(results[t, v], offset(v), input_sum(t).view(F32))
        for cell, result in results.items():
            totals[cell].value = result

    def _in_order(self) -> list[Cell]:
        """Whichever side is shorter stays in registers."""
        return sorted(self.cells, key=lambda cell: cell[self.rows < len(self.vectors)])

    def _scale(self, vector: int) -> tuple[Value, Value]:
        block, v = self.vectors[vector]
        scale = block.scale(v)
        return scale, scale * -ROUNDER  # exact: a scale has only 11 bits

    def _block_sums(self, each_chunk: Callable[[Value], None]) -> Cells:
        """Σ multiplier · level · input."""
        layout, format, form = self.layout, self.format, self.form
        on_stack = homeless(self.rows, len(self.vectors)) if layout.chunks > 1 else []
        totals = {cell: Variable(self.zero, on_stack=cell in on_stack) for cell in self.cells}
        ones = self.zero + (0x10001 if form.paired else 1)
        for chunk in loop(layout.chunks):
            each_chunk(chunk)
            for span in range(layout.chunk // form.span):
                sums = self.span_sums(chunk, span)
                run = chunk * (layout.chunk // format.run) + span * form.span // format.run
                factors = [
                    b.multiplier(run, v) if format.runs > 1 else ones for b, v in self.vectors
                ]
                for (t, v), part in sums.items():
                    total = totals[t, v]
                    if form.paired:
                        total.value = dot_words(total.value, part, factors[v])
                    elif form.short:
                        total.value = pin(dot_words(total.value, part, factors[v]))
                    else:
                        total.value = pin(total.value + part * factors[v])
        return {cell: total.value for cell, total in totals.items()}

    def starts(self, chunk: Value, span: int) -> list[Value]:
        """For each row, what makes up for the bias of the weights' operands."""
        form = self.form
        inputs = self._inputs(chunk * (4 * self.layout.chunk // form.span))
        return [
            broadcast(x + form.starts_at + 4 * span) if form.bias else self.zero for x in inputs
        ]

    def span_sums(self, chunk: Value, span: int) -> Cells:
        """Σ level · input over one span: I32, or pairs of I16 that are still to be added."""
        form, starts = self.form, self.starts(chunk, span)
        quads = range(span * form.span // 4, (span + 1) * form.span // 4)
        inputs = self._inputs(chunk * self.layout.chunk)
        read = {block: block.operands(chunk) for block in self.blocks}
        weights = ([read[block](quad, v) for block, v in self.vectors] for quad in quads)
        if target().has_byte_squares and isinstance(self.blocks[0], WideBlock):
            return self._in_squares(starts, inputs, weights, quads)
        sums = {(t, v): starts[t] for t, v in self.cells}
        streams = [_input_quads(x, quads) for x in inputs]
        for operands in weights:
            for t, codes in enumerate(map(next, streams)):
                if form.paired:  # both products, then both sums: AMD's pipes share that order best
                    pairs = [pin(dot_byte_pairs(w, codes)) for w in operands]
                    sums |= {(t, v): pin(sums[t, v].view(I16) + p) for v, p in enumerate(pairs)}
                else:
                    for v, w in enumerate(operands):
                        sums[t, v] = pin(dot_bytes(sums[t, v], w, codes))
        return sums

    def _in_squares(
        self,
        starts: list[Value],
        inputs: list[Pointer],
        weights: Iterator[list[Value]],
        quads: range,
    ) -> Cells:
        """A register sums two rows of inputs by two of weights. An odd row pairs with itself."""
        partners = {t: min(t + 1, len(inputs) - 1) for t in range(0, len(inputs), 2)}
        halves = list(product(range(len(self.vectors)), (0, 1)))
        squares = {
            (t, half): starts[t].shuffle([0, 0, 4, 4], starts[u])
            for t, u in partners.items()
            for half in halves
        }
        for quad in quads[::2]:
            operands = next(weights), next(weights)
            for t, u in partners.items():
                upper, lower = (inputs[row].view(I32).load(quad, 2) for row in (t, u))
                codes = upper.shuffle(range(4), lower)
                for v, h in halves:
                    squares[t, (v, h)] = pin(
                        dot_byte_squares(squares[t, (v, h)], codes, operands[h][v])
                    )
        lanes = [0, 1, 4, 5], [2, 3, 6, 7]
        return {
            (t, v): squares[t - t % 2, (v, 0)].shuffle(lanes[t % 2], squares[t - t % 2, (v, 1)])
            for t, v in self.cells
        }
