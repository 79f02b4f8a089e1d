"""Attention over paged keys and values.

Each page gives a query a summary, from that page alone: its highest score, the sum of
exp(score - highest), and the values weighted likewise. Summaries are merged from left to right.
So the result has the same bits in prefill and decode, and when threads share one query's pages.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from forwardpass.backends.cpu.kernels.pages import Cache, HeadPage
from forwardpass.backends.cpu.kernels.tile import Matrix, Tile, in_groups, pieces, round_up
from forwardpass.backends.step import PAGE_SIZE, KVType
from forwardpass.jit.control import Variable, loop, when
from forwardpass.jit.kernel import F32Pointer, Float, Int, kernel
from forwardpass.jit.maths import exp, fma, max_lanes, maximum, minimum, sum_lanes, tanh
from forwardpass.jit.memory import Index, Pointer
from forwardpass.jit.tracing import target
from forwardpass.jit.types import F32, I32, U8
from forwardpass.jit.values import Value, constant, select

_UNSEEN = -1e30  # the highest score of nothing
NO_SINK = -1e29  # loses to any real score


@dataclass(frozen=True)
class Heads:
    size: int
    group: int  # query heads per key-value head
    kv: KVType
    softcap: float | None

    @property
    def summary(self) -> int:
        """Floats in a summary: the weighted values, the highest score, the sum."""
        return round_up(self.size + 2, 16)

    def scratch_bytes(self, rows: int) -> int:
        return 4 * rows * self.group * (3 * self.summary + PAGE_SIZE)


def _product(
    out: list[Pointer],
    left: list[Pointer],
    right: Callable[[Value, Index, int], Value],
    inner: tuple[Index, Index],
    width: int,
    prefetch: Callable[[Value, Index], None],
) -> None:
    """out[q][n] = Σ left[q][k] · right(k, n) over k in `inner`, in that order for any tile."""
    lanes = target().lanes
    fitting = (target().registers - 4) // len(out)
    vectors = max(n for n in (1, 2, 4, 8) if n <= fitting)
    for first, count in pieces(width, vectors * lanes):
        parts = [(first + i, min(lanes, count - i)) for i in range(0, count, lanes)]
        totals = [[Variable(constant(0, F32, n)) for _, n in parts] for _ in out]
        for k in loop(*inner):
            for offset in range(0, count, 32):
                prefetch(k, first + offset)
            numbers = [right(k, column, n) for column, n in parts]
            for row, row_totals in zip(left, totals, strict=True):
                for number, total in zip(numbers, row_totals, strict=True):
                    total.value = fma(number, row[k], total.value)
        for place, row_totals in zip(out, totals, strict=True):
            for (column, _), total in zip(parts, row_totals, strict=True):
                place[column] = total.value


def _exponentiate(
    scores: Pointer, summary: Pointer, newest: Value, window: Value, heads: Heads
) -> None:
    """Turns a page's scores into weights. `newest` is the query's position within the page."""
    score = scores.load(0, PAGE_SIZE)
    if heads.softcap:
        score = tanh(score * (1 / heads.softcap)) * heads.softcap
    scores[0] = score
    with when((newest < PAGE_SIZE - 1) | (newest >= window)):
        # Select, never multiply: the rest of the page may hold anything, NaN too.
        age = newest.to(I32) - constant(range(PAGE_SIZE), I32)
        scores[0] = select((age >= 0) & (age < window.to(I32)), score, 2 * _UNSEEN)
    score = scores.load(0, PAGE_SIZE)
    highest = maximum(max_lanes(score), _UNSEEN)
    lanes = target().lanes
    total = constant(0, F32, lanes)
    for i in range(0, PAGE_SIZE, lanes):
        scores[i] = weights = exp(scores.load(i, lanes) - highest)
        total += weights
    summary[heads.size], summary[heads.size + 1] = highest, sum_lanes(total)


def _clear(total: Pointer, sink: Value, size: int) -> None:
    """Starts from the sink: a score with no value."""
    for i, lanes in pieces(size, target().lanes):
        total[i] = constant(0, F32, lanes)
    total[size], total[size + 1] = sink, 1.0


def _merge(total: Pointer, summary: Pointer, size: int) -> None:
    rise = summary[size] - total[size]
    shrink = exp(-abs(rise))
    old, new = select(rise > 0.0, shrink, 1.0), select(rise > 0.0, 1.0, shrink)
    for i, lanes in pieces(size, 4 * target().lanes):
        total[i] = fma(summary.load(i, lanes), new, total.load(i, lanes) * old)
    total[size] = maximum(summary[size], total[size])
    total[size + 1] = fma(summary[size + 1], new, total[size + 1] * old)


def _finish(out: Pointer, total: Pointer, size: int) -> None:
    inverse = 1.0 / total[size + 1]
    for i, lanes in pieces(size, target().lanes):
        out[i] = total.load(i, lanes) * inverse


class _Work:
    """The queries of a tile that share one key-value head, numbered row by row."""

    def __init__(self, tile: Tile, cache: Cache, window: Value, heads: Heads) -> None:
        self.tile, self.heads, self.head = tile, heads, tile.first_column
        self.count = (tile.end_row - tile.first_row) * heads.group
        self.position, self.last = cache.position(tile.first_row), cache.position(tile.end_row - 1)
        self.oldest = maximum(self.position - window + 1, 0)
        self.first_page, self.end_page = self.oldest // PAGE_SIZE, self.last // PAGE_SIZE + 1

    def queries(self) -> Iterator[tuple[Value, Value, Value]]:
        """Each one's number, row and head."""
        group = self.heads.group
        for number in loop(self.count):
            yield number, self.tile.first_row + number // group, self.head * group + number % group

    def shared_summaries(self, shared: Matrix, page: Value, kv_heads: Value) -> Pointer:
        """`shared` has a row per page, of [step's rows × query heads] summaries."""
        before = self.tile.first_row * kv_heads * self.heads.group + self.head * self.count
        return shared.row(page) + before * self.heads.summary


def _summarize_page(
    work: _Work,
    page: HeadPage,
    ahead: Value,
    start: Value,
    window: Value,
    queries: Pointer,
    scores: Pointer,
    summaries: Pointer,
) -> None:
    """`start` is the page's first position; the next page to be read lies `ahead` bytes on."""
    heads, sizes = work.heads, (6, 4, 3, 2, 1)

    def rows(array: Pointer, first: Value, count: int, stride: int) -> list[Pointer]:
        return [array + first * stride + i * stride for i in range(count)]

    def prefetch_keys(column: Value, position: Index) -> None:
        page.key_at(column, position).view(U8).prefetch(ahead)

    def prefetch_values(position: Value, column: Index) -> None:
        page.value_at(position, column).view(U8).prefetch(ahead)

    for first, count in in_groups(0, work.count, sizes):
        out, left = (
            rows(scores, first, count, PAGE_SIZE),
            rows(queries, first, count, heads.summary),
        )
        _product(out, left, page.keys, (0, heads.size), PAGE_SIZE, prefetch_keys)
    for query in loop(work.count):
        newest = work.position + query // heads.group - start
        _exponentiate(
            scores + query * PAGE_SIZE, summaries + query * heads.summary, newest, window, heads
        )
    written = maximum(work.oldest - start, 0), minimum(work.last + 1 - start, PAGE_SIZE)
    for first, count in in_groups(0, work.count, sizes):
        out, left = (
            rows(summaries, first, count, heads.summary),
            rows(scores, first, count, PAGE_SIZE),
        )
        _product(out, left, page.values, written, heads.size, prefetch_values)


@kernel
def attend(
    tile: Tile,
    out: Matrix,
    x: Matrix,
    cache: Cache,
    shared: Matrix,
    sinks: F32Pointer,
    kv_heads: Int,
    window: Int,
    scale: Float,
    *,
    heads: Heads,
) -> None:
    """The tile's column is a key-value head. If the tile is one of several parts, this only
    summarizes its share of the pages, and `merge_parts` does the rest.
    """
    work, size, stride = _Work(tile, cache, window, heads), heads.size, heads.summary
    queries, totals, own, scores = (
        tile.scratch.view(F32) + work.count * (i * stride) for i in range(4)
    )
    for query, row, head in work.queries():
        _clear(totals + query * stride, sinks[head], size)
        for i, lanes in pieces(size, target().lanes):
            queries[query * stride + i] = x.row(row).load(head * size + i, lanes) * scale
    pages = work.end_page - work.first_page
    first, end = (work.first_page + pages * (tile.part + i) // tile.parts for i in (0, 1))
    for number in loop(first, end):
        page = cache.page(tile.first_row, number, work.head, size, heads.kv)
        following = cache.page(
            tile.first_row, minimum(number + 1, end - 1), work.head, size, heads.kv
        )
        ahead = following.start.address - page.start.address
        place = select(
            tile.parts > 1, work.shared_summaries(shared, number, kv_heads).address, own.address
        )
        summaries = Pointer.at(place, F32)
        _summarize_page(work, page, ahead, number * PAGE_SIZE, window, queries, scores, summaries)
        with when(tile.parts == 1):
            for query in loop(work.count):
                _merge(totals + query * stride, own + query * stride, size)
    with when(tile.parts == 1):
        for query, row, head in work.queries():
            _finish(out.row(row) + head * size, totals + query * stride, size)


@kernel
def merge_parts(
    tile: Tile,
    out: Matrix,
    cache: Cache,
    shared: Matrix,
    sinks: F32Pointer,
    kv_heads: Int,
    window: Int,
    *,
    heads: Heads,
) -> None:
    work, size, stride = _Work(tile, cache, window, heads), heads.size, heads.summary
    totals = tile.scratch.view(F32)
    for query, _, head in work.queries():
        _clear(totals + query * stride, sinks[head], size)
    for number in loop(work.first_page, work.end_page):
        summaries = work.shared_summaries(shared, number, kv_heads)
        for query in loop(work.count):
            _merge(totals + query * stride, summaries + query * stride, size)
    for query, row, head in work.queries():
        _finish(out.row(row) + head * size, totals + query * stride, size)
