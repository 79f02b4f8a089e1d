"""How quantized weights and their int8 inputs lie in memory.

Output rows go across the lanes. A panel is two vectors' worth of rows, stored block after block,
and a 32-bit lane holds codes of four consecutive weights (a quad) of one row. One instruction then
multiplies a quad of inputs, broadcast, with many rows, and no sum ever crosses lanes.

A core reads several distant places at once faster than it reads one. So a band of panels is dealt
out over planes: each has a cache line or two of every chunk of codes, and a last one the scales.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from forwardpass.jit.isa import Isa
from forwardpass.jit.values import Value
from forwardpass.quant.formats import Format
from forwardpass.quant.formats.description import EACH_BYTE

PANEL_VECTORS = 2
BAND_ROWS = 1024
LINE = 64  # bytes
_MOST_PLANES = 10
_INT16_MAX = 32767
_WIDEST_CROSSED = 8  # a level and an input share a byte, so wider ones would cost too many bits

Number = TypeVar("Number", int, Value)


def panel_rows(isa: Isa) -> int:
    return PANEL_VECTORS * isa.lanes


@dataclass(frozen=True)
class Piece:
    """Some bits of a quad's four codes, one code in each byte of a word."""

    word: int
    in_byte: int  # where its lowest bit is stored
    in_code: int  # and where that bit belongs
    width: int

    def read(self, word: Value) -> Value:
        return self._move(word, self.in_byte, self.in_code)

    def stored(self, codes: Value) -> Value:
        return self._move(codes, self.in_code, self.in_byte)

    def _move(self, bits: Value, old: int, new: int) -> Value:
        moved = bits >> old - new if old > new else bits << new - old
        return moved & (EACH_BYTE * ((1 << self.width) - 1) << new)


def _pieces(places: list[tuple[int, int]]) -> list[Piece]:
    """Joins the (word, bit) places of one code, word by word."""
    words = [word for word, _ in places]
    firsts = [words.index(word) for word in dict.fromkeys(words)]
    return [Piece(*places[first], first, words.count(words[first])) for first in firsts]


def code_pieces(bits: int, count: int) -> list[list[Piece]]:
    """Where each quad of `count` codes has its bits, low bits first.

    A byte holds as many whole codes as fit, since one mask then reads them. The bits left over at
    the top of the bytes, strung together, hold the other codes.
    """
    words, whole = count * bits // 32, 8 // bits
    order = [(word, bit) for word in range(words) for bit in range(whole * bits)]
    order += [(word, bit) for word in range(words) for bit in range(whole * bits, 8)]
    return [_pieces(order[first : first + bits]) for first in range(0, len(order), bits)]


@dataclass(frozen=True)
class InputLayout:
    """A block of int8 inputs: codes, a scale, a start per span, and a sum per run if needed."""

    block: int
    span: int  # inputs whose products are summed in one go
    bias: int  # the weights' operands are their levels plus this; starts are -bias · Σ inputs
    paired: bool  # a start is two 16-bit halves: for the first and the last two of each quad
    sum_run: int  # 0, or the length of the runs whose sums the weights' offsets multiply
    # Where 16-bit sums could overflow, the scale keeps these within bounds (0: no need):
    pair_limit: int  # |a + b| of neighbours
    span_limit: int  # Σ|a| of the inputs that meet in one half, or in a short sum
    short: bool = False  # a span's 32-bit sum fits in 16 bits
    floating: bool = False  # starts include the bits of ROUNDER, so a sum is that float plus itself
    crossed: int = 0  # if many rows' products are crossed: what centres the weights' operands

    @property
    def scale_at(self) -> int:
        return self.block

    @property
    def starts_at(self) -> int:
        return self.block + 4

    @property
    def crossed_starts_at(self) -> int:
        return self.starts_at + (4 * self.block // self.span if self.bias else 0)

    @property
    def sums_at(self) -> int:
        return self.crossed_starts_at + (4 * self.block // self.span if self.crossed else 0)

    @property
    def block_bytes(self) -> int:
        return self.sums_at + (4 * self.block // self.sum_run if self.sum_run else 0)


@dataclass(frozen=True)
class Layout:
    """A panel's block has codes, and a header: a scale, an offset and their multipliers.
    Places are in bytes per row: multiply by `rows`.
    """

    format: Format
    isa: Isa

    @property
    def rows(self) -> int:
        return panel_rows(self.isa)

    @property
    def chunk(self) -> int:
        """Weights whose codes are packed together, and that a kernel unrolls."""
        return min(32, self.format.block)

    @property
    def chunks(self) -> int:
        return self.format.block // self.chunk

    @cached_property
    def pieces(self) -> list[list[Piece]]:
        return code_pieces(self.format.bits, self.chunk)

    @property
    def chunk_bytes(self) -> int:
        return self.chunk * self.format.bits // 8

    @property
    def offset_at(self) -> int:
        return 2 if self.format.scale_type == "half" else 1

    @property
    def multipliers_at(self) -> int:
        return self.offset_at + 2 * self.format.has_offset

    @property
    def offset_multipliers_at(self) -> int:
        shared = self.format.runs == 1 or self.format.small_multipliers
        return self.multipliers_at + (0 if shared else self.format.runs)

    @property
    def header_bytes(self) -> int:
        last = self.offset_multipliers_at if self.format.has_offset else self.multipliers_at
        return last + (self.format.runs if self.format.runs > 1 else 0)

    @property
    def planes(self) -> int:
        """Those of codes."""
        size = self.rows * self.chunk_bytes
        return max(n for n in range(1, _MOST_PLANES + 1) if n == 1 or size % (n * LINE) == 0)

    @property
    def share(self) -> int:
        """The bytes that a panel's chunk has in each plane."""
        return self.rows * self.chunk_bytes // self.planes

    def plane_bytes(self, rows: Number, blocks: Number) -> Number:
        """In a band of `rows`. An odd number of lines keeps planes in different sets of a cache."""
        size = (rows + (self.rows - 1)) // self.rows * blocks * (self.chunks * self.share)
        return (size + (LINE - 1)) // LINE * LINE | LINE

    def band_bytes(self, rows: Number, blocks: Number) -> Number:
        headers = (rows + (self.rows - 1)) // self.rows * blocks * (self.rows * self.header_bytes)
        return self.planes * self.plane_bytes(rows, blocks) + (headers + (LINE - 1)) // LINE * LINE

    def matrix_bytes(self, rows: int, columns: int) -> int:
        (bands, rest), blocks = divmod(rows, BAND_ROWS), columns // self.format.block
        return bands * self.band_bytes(BAND_ROWS, blocks) + (rest and self.band_bytes(rest, blocks))

    @property
    def wide_block_bytes(self) -> int:
        """Unpacked: a byte per weight, then 32 bits per scale, multiplier, offset and start."""
        block, runs = self.format.block, self.format.runs
        starts = block // self.inputs.span if self.inputs.crossed else 0
        return block + 4 * (1 + runs * (runs > 1) + runs * self.format.has_offset + starts)

    @property
    def bias(self) -> int:
        """What is added to levels to make them operands: x86 wants those unsigned."""
        already_bytes = self.format.bits == 8 or self.format.table
        return 0 if self.isa.byte_dot == "signed" and already_bytes else -min(self.format.levels)

    @property
    def coarse(self) -> bool:
        """Whether the inputs' rounding loses more than that of the weights did."""
        return self.isa.byte_dot == "pairs" and self.format.bits == 8

    @cached_property
    def inputs(self) -> InputLayout:
        format, span = self.format, min(self.format.run, self.chunk)
        sum_run = format.run if format.has_offset else 0
        span_limit = _INT16_MAX // max(map(abs, format.levels))
        if self.isa.byte_dot == "signed":
            return InputLayout(format.block, span, self.bias, False, sum_run, 0, 0)
        if self.isa.byte_dot == "mixed":
            # One instruction applies a multiplier to a short sum. The largest of 256 inputs is
            # so far above their mean that this limit hardly ever binds.
            short = format.runs > 1 and span_limit >= 60 * span
            span_limit *= short and span_limit < 127 * span
            floating = span == format.block and self.bias > 0 and format.scale_type == "half"
            limits = (0, span_limit, short, floating)
            return InputLayout(format.block, span, self.bias, False, sum_run, *limits)
        # AVX2 sums in 16 bits. Additions wrap, so only a span's true total has to fit; the
        # multiplication saturates, so each pair of products has to fit too.
        pair_limit = _INT16_MAX // (max(format.levels) + self.bias)
        if span_limit < 127 * span // 2:
            span = 16  # 8 would need less headroom, but makes Q8_0 prefill a sixth slower
        pair_limit *= pair_limit < 127 * 2
        span_limit *= span_limit < 127 * span // 2
        middle = (max(format.levels) + self.bias) // 2 + 1
        crossed = middle if self.isa.adds_faster_on and middle <= _WIDEST_CROSSED else 0
        bounds = pair_limit, span_limit
        return InputLayout(format.block, span, self.bias, True, sum_run, *bounds, crossed=crossed)
