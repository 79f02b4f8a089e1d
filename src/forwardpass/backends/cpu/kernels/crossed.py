"""A quantized product with half the multiplications, for cores that add faster than they multiply.

Winograd's identity crosses two weights a, b with their two inputs x, y:

    (a + y)·(b + x) = a·x + b·y + a·b + x·y

The last two terms are found once for a panel and once for a row of inputs, and each sum starts from
minus them. Sums wrap in 16 bits and only their totals count, so the result is exact. The first
factor is 128 higher, since x86 wants it unsigned; `InputLayout.crossed` keeps all this in range.
"""

from forwardpass.backends.cpu.kernels.panels import PackedBlock, WideBlock
from forwardpass.backends.cpu.kernels.sums import Block, BlockProduct, Cells, broadcast
from forwardpass.jit.control import loop
from forwardpass.jit.function import target
from forwardpass.jit.instructions import dot_byte_pairs, pin
from forwardpass.jit.pointers import Index, Pointer
from forwardpass.jit.types import I16, U8, U32
from forwardpass.jit.values import Value, constant


def _start_at(block: Block, span: Index, vector: int) -> Pointer:
    """The spans' -Σ a·b are the last fields of a block."""
    spans = block.format.block // block.layout.inputs.span
    return block.place(block.layout.wide_block_bytes + 4 * (span - spans), vector, U32)


class CrossedBlock(WideBlock):
    """Its quads are centred on 128 and on 0, in turn: the a and the b of the identity."""

    def fill_codes(self, packed: PackedBlock) -> None:
        layout, form, lanes = self.layout, self.layout.inputs, target().lanes
        for chunk in loop(layout.chunks):
            read = packed.operands(chunk)
            for v in range(layout.rows // lanes):
                for first in range(0, layout.chunk, form.span):
                    start = constant(0, I16, 2 * lanes)
                    for column in range(first, first + form.span, 8):
                        a = read(column // 4, v).view(U8) + (128 - form.crossed)
                        b = read(column // 4 + 1, v).view(U8) - form.crossed
                        self.place(chunk * layout.chunk + column, v, U32)[0] = a.view(U32)
                        self.place(chunk * layout.chunk + column + 4, v, U32)[0] = b.view(U32)
                        start -= dot_byte_pairs(a, b)
                    span = (chunk * layout.chunk + first) // form.span
                    _start_at(self, span, v)[0] = start.view(U32)


class CrossedProduct(BlockProduct):
    def span_sums(self, chunk: Value, span: int) -> Cells:
        form, lanes = self.form, target().lanes
        number = chunk * (self.layout.chunk // form.span) + span
        starts = [broadcast(x + form.crossed_starts_at) for x in self._inputs(4 * number)]
        sums = {}
        for t, v in self.cells:
            block, vector = self.vectors[v]
            own = _start_at(block, number, vector).load(0, lanes)
            sums[t, v] = pin(starts[t].view(I16) + own.view(I16))
        inputs = self._inputs(chunk * self.layout.chunk)
        for quad in range(span * form.span // 4, (span + 1) * form.span // 4, 2):
            for t, row in enumerate(inputs):
                x, y = (pin(broadcast(row + 4 * q)).view(U8) for q in (quad, quad + 1))
                for v, (block, vector) in enumerate(self.vectors):
                    read = block.operands(chunk)
                    a, b = (read(q, vector).view(U8) for q in (quad, quad + 1))
                    sums[t, v] = pin(sums[t, v] + dot_byte_pairs(a + y, b + x))
        return sums
