"""How keys and values lie in a page, and the kernel that stores them.

Per head, a page holds keys [columns, positions], so that a vector has one column of many
positions, and then values [positions, columns]. Where an instruction multiplies two or four
integers in each lane, that many neighbours along the first axis lie side by side.

But for f32, the numbers are integers, and each of the two arrays is followed by its 16-bit
scales, [groups, positions]. A group is 32 columns in q8_0, and the whole head in 16 bits.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from forwardpass.backends.cpu.kernels.tile import Matrix, Tile, pieces, round_up
from forwardpass.backends.graph import KV_SCALE_GROUP, head_page_bytes
from forwardpass.backends.step import PAGE_SIZE, KVType
from forwardpass.jit import maths
from forwardpass.jit.control import Variable, loop
from forwardpass.jit.function import target
from forwardpass.jit.kernel import Words, kernel
from forwardpass.jit.pointers import Index, Pointer, stack_array
from forwardpass.jit.types import F32, I8, I16, I32, I64, U16, U32, Type
from forwardpass.jit.values import Value, constant, select

# Sums of 16-bit products have to fit in 32 bits. A query and a key are scaled to this length,
# which bounds their product whatever the head's size; a page's 64 weights and values, to these.
WORD_LENGTH, WORD_WEIGHT, WORD_VALUE = 32_500, 8191, 4095
_CHUNK = 32  # columns that are rounded at once


@dataclass(frozen=True)
class PageForm:
    """What a head's numbers are stored as, and multiplied as."""

    size: int
    kv: KVType

    @property
    def stored(self) -> Type:
        return {"f32": F32, "f16": I16, "q8_0": I8}[self.kv]

    @property
    def operand(self) -> Type:
        """Arm has no product of 16-bit pairs, and AVX2's of bytes would saturate."""
        if self.kv == "f32" or target().byte_dot == "signed":
            return F32
        return self.stored if target().byte_dot == "mixed" else I16

    @property
    def crossed(self) -> bool:
        """Whether many queries' products are found as in `crossed.py`."""
        return bool(target().adds_faster_on) and self.kv == "f16" and self.size % _CHUNK == 0

    @property
    def word_length(self) -> int:
        """A crossed product adds a query's number to a key's, in 16 bits."""
        return WORD_LENGTH // 2 if self.crossed else WORD_LENGTH

    @property
    def per_lane(self) -> int:
        return 4 // self.operand.bytes

    @property
    def columns(self) -> int:
        """Those of keys and queries, with zeros to fill the last lane."""
        return round_up(self.size, self.per_lane)

    @property
    def group(self) -> int:
        return KV_SCALE_GROUP if self.kv == "q8_0" else round_up(self.size, _CHUNK)

    @property
    def groups(self) -> int:
        return math.ceil(self.size / self.group)

    @property
    def half_bytes(self) -> int:
        """Of the keys with their scales, or of the values."""
        return head_page_bytes(self.size, self.kv)


@dataclass(frozen=True)
class HeadPage:
    """One head's part of a page. A step is a lane's worth of columns, or of positions."""

    start: Pointer
    form: PageForm

    def key_at(self, step: Index, position: Index) -> Pointer:
        place = (step * PAGE_SIZE + position) * self.form.per_lane
        return self.start.view(self.form.stored) + place

    def value_at(self, step: Index, column: Index) -> Pointer:
        values = (self.start + self.form.half_bytes).view(self.form.stored)
        return values + (step * self.form.size + column) * self.form.per_lane

    def key_scales(self, group: Index) -> Pointer:
        end = (self.start + self.form.half_bytes).view(U16)
        return end + (group - self.form.groups) * PAGE_SIZE

    def value_scales(self, group: Index) -> Pointer:
        return self.key_scales(group) + self.form.half_bytes // 2

    def operands(self, place: Pointer, lanes: int) -> Value:
        """A whole register, of which `lanes` lanes come from `place`."""
        count, whole = lanes * self.form.per_lane, target().lanes * self.form.per_lane
        return widened(place.load(0, count), whole).to(self.form.operand)

    def scales(self, place: Pointer, lanes: int) -> Value:
        bits = place.load(0, lanes)
        return maths.from_half(bits) if self.form.kv == "q8_0" else (bits.to(U32) << 16).view(F32)

    def prefetch(self, before: Index, step: Value, count: int) -> None:
        """Fetches this page at the pace at which another is read: that one is at `step` of a loop
        over `count` bytes at a time, which began after `before` bytes.
        """
        streams = max(1, min(4, count // 64))
        stream_bytes = 2 * self.form.half_bytes // streams
        place = (self.start + before // streams).pinned() + step * (count // streams)
        for stream in range(streams):
            for line in range(0, count // streams, 64):
                place.prefetch(stream * stream_bytes + line)


@dataclass(frozen=True)
class CacheFields:
    """One layer's view of its pool, and where the step's rows belong in it."""

    start: Pointer
    page_bytes: Value
    tables: Pointer  # the page tables of all the step's sequences, end to end
    table_starts: Pointer  # per row: where its sequence's table begins
    positions: Pointer  # per row: its slot
    visible_until: Pointer  # per row

    def position(self, row: Value) -> Value:
        return self.positions[row].to(I64)

    def last_seen(self, row: Value, ahead: Value) -> Value:
        return maths.minimum(self.visible_until[row].to(I64), self.position(row) + ahead)

    def page(self, row: Value, number: Value, head: Value, form: PageForm) -> HeadPage:
        page = self.tables[self.table_starts[row].to(I64) + number].to(I64)
        return HeadPage(self.start + (page * self.page_bytes + head * (2 * form.half_bytes)), form)


def _decode_cache(words: Words, context: Pointer) -> CacheFields:
    start, page_bytes = Pointer.at(next(words)), next(words)
    return CacheFields(start, page_bytes, *(Pointer.at(next(words), I32) for _ in range(4)))


Cache = Annotated[CacheFields, _decode_cache]


def widened(x: Value, lanes: int) -> Value:
    """With zeros up to `lanes`."""
    own = x.lanes or 1
    order = [min(lane, own) for lane in range(lanes)]
    return x if own == lanes else x.shuffle(order, constant(0, x.type, own))


def length(x: Pointer, count: int) -> Value:
    squares = Variable(constant(0, F32, _CHUNK))
    for first, lanes in pieces(count, _CHUNK):
        numbers = widened(x.load(first, lanes), _CHUNK)
        squares.value = maths.fma(numbers, numbers, squares.value)
    return maths.maximum(1e-15, maths.sqrt(maths.sum_lanes(squares.value)))  # squares underflow


def largest(x: Pointer, count: int) -> Value:
    """Sizes are compared as integers, so that NaN is the largest."""
    sizes = Variable(constant(0, I32, _CHUNK))
    for first, lanes in pieces(count, _CHUNK):
        size = abs(widened(x.load(first, lanes), _CHUNK)).view(I32)
        sizes.value = maths.maximum(size, sizes.value)
    return maths.max_lanes(sizes.value).view(F32)


def round_numbers(out: Pointer, x: Pointer, count: int, scale: Value) -> None:
    """Writes x / scale as integers, and zeros up to a multiple of four."""
    inverse, limit = select(scale > 1e-30, 1.0 / scale, 0.0), 2.0 ** (out.type.bits - 1) - 1
    for first, lanes in pieces(count, _CHUNK):
        numbers = widened(x.load(first, lanes), round_up(lanes, 4)) * inverse
        out[first] = maths.round_to_int(maths.clamp(numbers, -limit, limit)).to(out.type)


def _encode(
    x: Pointer, page: HeadPage, scale_at: Callable[[Index], Pointer], is_key: bool
) -> Pointer:
    """A head's numbers in their stored type. This also stores their scales."""
    form = page.form
    if form.kv == "f32":
        return x
    codes = stack_array(form.stored, round_up(form.size, 4))
    for first, count in pieces(form.size, form.group):
        numbers, place = x + first, scale_at(first // form.group)
        if form.kv == "q8_0":
            place[0] = maths.to_half(largest(numbers, count) / 127.0)
        else:
            reach = length(numbers, count) if is_key else largest(numbers, count)
            upward = (1 + 2**-8) / (form.word_length if is_key else WORD_VALUE)  # past any rounding
            place[0] = maths.to_bfloat(reach * upward)
        round_numbers(codes + first, numbers, count, page.scales(place, 1)[0])
    return codes


def _store(page: HeadPage, place: Value, key: Pointer, value: Pointer) -> None:
    """Number by number, since another thread may be storing the position beside this one."""
    form, per_lane = page.form, page.form.per_lane
    key = _encode(key, page, lambda group: page.key_scales(group) + place, is_key=True)
    value = _encode(value, page, lambda group: page.value_scales(group) + place, is_key=False)
    for first, count in pieces(form.columns // per_lane, 8):
        steps = page.key_at(first, place).pinned()
        for step in range(count):
            numbers = key.load((first + step) * per_lane, per_lane)
            unsigned = form.operand == I8  # x86 wants one side of a byte product so
            steps[step * PAGE_SIZE * per_lane] = numbers ^ 128 if unsigned else numbers
    for first, count in pieces(form.size, 16):
        columns = (page.value_at(place // per_lane, first) + place % per_lane).pinned()
        for column in range(count):
            columns[column * per_lane] = value[first + column]


@kernel
def remember(tile: Tile, keys: Matrix, values: Matrix, cache: Cache, *, form: PageForm) -> None:
    for head in loop(tile.end_column // form.size):
        for row in tile.rows():
            number, place = cache.position(row) // PAGE_SIZE, cache.position(row) % PAGE_SIZE
            key, value = (matrix.row(row) + head * form.size for matrix in (keys, values))
            _store(cache.page(row, number, head, form), place, key, value)
