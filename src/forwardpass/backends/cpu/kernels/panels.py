"""Reads one block of a panel, packed or unpacked, in the form that the dot products take.

`vector` picks a vector's worth of the panel's rows.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache

from forwardpass.backends.cpu.kernels.layout import BAND_ROWS, LINE, Layout
from forwardpass.jit.control import loop
from forwardpass.jit.function import target
from forwardpass.jit.instructions import look_up_bytes, pin
from forwardpass.jit.maths import from_half, minimum
from forwardpass.jit.pointers import Index, Pointer
from forwardpass.jit.types import F32, I8, I32, U8, U16, U32, Type
from forwardpass.jit.values import Value, as_value, constant, select

# Of one chunk, by quad and vector: each row's four levels plus the layout's bias, in a U32.
Operands = Callable[[int, int], Value]


@dataclass(frozen=True)
class Panel:
    layout: Layout
    headers: Pointer
    codes: Pointer  # in the first plane
    plane_bytes: Value

    def block(self, index: Index) -> "PackedBlock":
        layout = self.layout
        header = self.headers + index * (layout.rows * layout.header_bytes)
        codes = self.codes + index * (layout.chunks * layout.share)
        return PackedBlock(layout, header, codes, self.plane_bytes)


@dataclass(frozen=True)
class PackedMatrix:
    layout: Layout
    start: Pointer
    rows: Value
    blocks: Value  # in a row

    def panel(self, row: Value) -> Panel:
        """The one that has `row`."""
        layout, blocks, within = self.layout, self.blocks, row % BAND_ROWS
        band = self.start + row // BAND_ROWS * layout.band_bytes(as_value(BAND_ROWS), blocks)
        plane_bytes = layout.plane_bytes(minimum(self.rows - (row - within), BAND_ROWS), blocks)
        first = Panel(layout, band + layout.planes * plane_bytes, band, plane_bytes)
        block = first.block(within // layout.rows * blocks)
        return Panel(layout, block.start.pinned(), block.codes.pinned(), plane_bytes)


class _Block:
    def __init__(self, layout: Layout, start: Pointer) -> None:
        self.layout, self.format, self.start = layout, layout.format, start

    def place(self, offset: Index, vector: Index, type: Type) -> Pointer:
        return (self.start + offset * self.layout.rows).view(type) + vector * target().lanes

    def _field(self, offset: Index, vector: Index, type: Type) -> Value:
        return self.place(offset, vector, type).load(0, target().lanes)


class PackedBlock(_Block):
    """As it lies in memory, near its size in the file. It starts at its header."""

    def __init__(self, layout: Layout, header: Pointer, codes: Pointer, plane_bytes: Value) -> None:
        super().__init__(layout, header)
        self.codes, self.plane_bytes = codes, plane_bytes

    def word_at(self, chunk: Index, word: int, row: Index) -> Pointer:
        """A word of a chunk's codes, from one of the panel's rows on."""
        place, share = 4 * (word * self.layout.rows + row), self.layout.share
        plane = self.codes + place // share * self.plane_bytes
        return (plane + chunk * share + place % share).view(U32)

    def _planes(self, offset: Index) -> list[Pointer]:
        return (self.codes + offset).spaced(self.plane_bytes, self.layout.planes)

    def prefetch(self, chunk: Value, ahead: Index = 0, level: int = 1) -> None:
        """Fetches as much as a chunk has, from `ahead` bytes further on in each plane."""
        layout = self.layout
        for plane in self._planes(chunk * layout.share + ahead):
            for line in range(0, layout.share, LINE):
                plane.prefetch(line, level)
        header = layout.rows * layout.header_bytes // layout.chunks
        for line in range(0, header, LINE):
            (self.start + 2 * ahead + chunk * header).prefetch(line, level)

    def operands(self, chunk: Value) -> Operands:
        layout, lanes = self.layout, target().lanes
        planes = self._planes(chunk * layout.share)

        @cache
        def word(number: int, vector: int) -> Value:
            plane, offset = divmod(4 * (number * layout.rows + vector * lanes), layout.share)
            return pin((planes[plane] + offset).view(U32).load(0, lanes))

        return lambda quad, vector: self.join(quad, lambda number: word(number, vector))

    def join(self, quad: int, word: Callable[[int], Value]) -> Value:
        """A quad's operands, from the words of its chunk."""
        codes = constant(0, U32, target().lanes)
        for piece in self.layout.pieces[quad]:
            codes |= piece.read(word(piece.word))
        if not self.format.table:
            return codes
        table = [level + self.layout.bias for level in self.format.table]
        return look_up_bytes(table + [0] * (16 - len(table)), codes)

    def scale(self, vector: Index) -> Value:
        if self.format.scale_type == "exponent":  # 2 ** (e - 128), subnormal for e < 2
            e = self._field(0, vector, U8).to(I32)
            return select(e < 2, (e + 1) << 21, (e - 1) << 23).view(F32)
        return from_half(self._field(0, vector, U16)) * self.format.unit

    def multiplier(self, run: Index, vector: Index) -> Value:
        """I32. For short sums it is in the low half, and for 16-bit pairs in both."""
        number = self._field(run + self.layout.multipliers_at, vector, I8).to(I32)
        if self.format.small_multipliers:
            number &= 15
        form = self.layout.inputs
        if form.short:
            return number & 0xFFFF
        return (number << 16) | (number & 0xFFFF) if form.paired else number

    def offsets(self, vector: Index) -> Iterator[Value]:
        """Per run, with its multiplier applied; none if the format has no offset."""
        if not self.format.has_offset:
            return
        offset = from_half(self._field(self.layout.offset_at, vector, U16))
        if self.format.runs == 1:
            yield offset
            return
        for run in range(self.format.runs):
            number = self._field(self.layout.offset_multipliers_at + run, vector, U8).to(I32)
            yield offset * (number >> 4 if self.format.small_multipliers else number).to(F32)


class WideBlock(_Block):
    """Unpacked into a thread's scratch memory, so that many rows of inputs share the unpacking.

    For `dot_byte_squares`, each two quads are regrouped: a vector has both quads of two rows.
    """

    def fill(self, packed: PackedBlock) -> None:
        self.fill_codes(packed)
        for v in range(self.layout.rows // target().lanes):
            self.place(self.format.block, v, F32)[0] = packed.scale(v)
            for run in loop(self.format.runs) if self.format.runs > 1 else ():
                self.place(self._multiplier_at(run), v, I32)[0] = packed.multiplier(run, v)
            for number, offset in enumerate(packed.offsets(v)):
                self.place(self._offset_at(number), v, F32)[0] = offset

    def fill_codes(self, packed: PackedBlock) -> None:
        layout = self.layout
        for chunk in loop(layout.chunks):
            read = packed.operands(chunk)
            for v in range(layout.rows // target().lanes):
                quads = [read(quad, v) for quad in range(layout.chunk // 4)]
                for quad, operands in enumerate(_regrouped(quads)):
                    self.place(chunk * layout.chunk + 4 * quad, v, U32)[0] = operands

    def _multiplier_at(self, run: Index) -> Index:
        return self.format.block + 4 + 4 * run

    def _offset_at(self, run: int) -> Index:
        return self._multiplier_at(0) + 4 * (self.format.runs * (self.format.runs > 1) + run)

    def operands(self, chunk: Value) -> Operands:
        return lambda quad, vector: self._field(chunk * self.layout.chunk + 4 * quad, vector, U32)

    def scale(self, vector: Index) -> Value:
        return self._field(self.format.block, vector, F32)

    def multiplier(self, run: Index, vector: Index) -> Value:
        return self._field(self._multiplier_at(run), vector, I32)

    def offsets(self, vector: Index) -> Iterator[Value]:
        for run in range(self.format.runs * self.format.has_offset):
            yield self._field(self._offset_at(run), vector, F32)


def _regrouped(quads: list[Value]) -> list[Value]:
    if not target().has_byte_squares:
        return quads
    pairs = zip(quads[::2], quads[1::2], strict=True)
    return [a.shuffle([r, r + 4, r + 1, r + 5], b) for a, b in pairs for r in (0, 2)]
