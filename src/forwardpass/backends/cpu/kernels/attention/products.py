"""Attention's two matrix products, a register tile at a time: queries by keys, weights by values.

Sums of integers are exact, and each lane adds floats in order, so no bit depends on the tile.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product

from forwardpass.backends.cpu.kernels.attention import crossed, pages
from forwardpass.backends.cpu.kernels.attention.pages import HeadPage, PageForm
from forwardpass.backends.cpu.kernels.tile import in_groups, pieces, round_up
from forwardpass.backends.step import PAGE_SIZE
from forwardpass.jit.control import Variable, loop, when
from forwardpass.jit.function import target
from forwardpass.jit.instructions import dot_bytes, dot_words, pin
from forwardpass.jit.maths import fma, sum_lanes
from forwardpass.jit.pointers import Index, Pointer
from forwardpass.jit.types import F32, I8, I16, I32
from forwardpass.jit.values import Value, as_value, constant, select

QUERY_TILES = (6, 4, 3, 2, 1)
_LEAST_CROSSED = 9  # queries; fewer would not repay the work on the page alone
Cell = tuple[int, int]  # a query of a tile, and the first column of one of its vectors


@dataclass(frozen=True)
class PerQuery:
    """An array with a row for each query."""

    start: Pointer
    stride: Index

    def __getitem__(self, query: Index) -> Pointer:
        return self.start + query * self.stride

    def part(self, query: Index, column: Index = 0) -> "PerQuery":
        return PerQuery((self[query] + column).pinned(), self.stride)


@dataclass(frozen=True)
class _Tile:
    """A few queries by a few vectors of columns."""

    query: Value
    queries: int
    column: Index
    columns: int

    def sums(
        self,
        form: PageForm,
        steps: Iterator[Value],
        left: Callable[[Value, int, int], Pointer],
        right: Callable[[Value, int], Value],
        start: Callable[[int], Value],
        unsigned_left: bool,
    ) -> dict[Cell, Value]:
        """start(query) + Σ left(step, query, column) · right(step, column).

        `left` has a lane's worth of numbers, the same throughout a group of columns.
        """
        lanes = target().lanes
        cells = list(product(range(self.queries), range(0, self.columns, lanes)))
        if self.columns > self.queries * lanes:  # whichever side is shorter stays in registers
            cells.sort(key=lambda cell: cell[1])
        totals = {(q, c): Variable(start(q)) for q, c in cells}
        for step in steps:
            factor = cache(lambda q, c, step=step: left(step, q, c).view(I32)[0].splat(lanes))
            numbers = cache(lambda c, step=step: right(step, c))
            for (q, c), total in totals.items():
                a, b = factor(q, c - c % form.group if unsigned_left else 0), numbers(c)
                if form.operand == I8:
                    more = dot_bytes(total.value, *((a, b) if unsigned_left else (b, a)))
                elif form.operand == I16:
                    more = dot_words(total.value, b, a)
                else:
                    more = fma(b, a.view(F32), total.value)
                total.value = pin(more)
        return {cell: total.value for cell, total in totals.items()}


def _tiles(first: Index, end: Value, width: int, sizes: Sequence[int]) -> Iterator[_Tile]:
    spare = target().registers - 2
    for query, queries in in_groups(first, end, sizes):
        vectors = max(n for n in (1, 2, 4, 8) if n * queries + min(n, queries) <= spare)
        for column, columns in pieces(width, vectors * target().lanes):
            yield _Tile(query, queries, column, columns)


def how_many_crossed(form: PageForm, count: Value, all_seen: Value) -> Index:
    """Of `count` queries. A position that is not written yet might overflow its partner."""
    worthwhile = all_seen & (count >= _LEAST_CROSSED)
    return select(worthwhile, count - count % crossed.QUERIES, 0) if form.crossed else 0


def _crossed_tiles(
    left: PerQuery,
    count: Index,
    right: Pointer,
    shape: tuple[int, int],
    fetch: Callable[[Index, Value, int], None],
) -> Iterator[tuple[_Tile, dict[Cell, Value]]]:
    """Each with its sums. `right` is [steps, columns] lanes; `fetch` is a `HeadPage.prefetch`."""
    if isinstance(count, int):
        return
    (steps, width), columns = shape, crossed.VECTORS * target().lanes

    def paced(column: Value) -> Iterator[Value]:
        for step in loop(steps // 2):
            fetch(4 * steps * column, step, 8 * columns)
            yield step

    with when(count > 0):
        numbers = crossed.Right(right, steps, width)
        for query in loop(0, count, crossed.QUERIES):
            rows = [left.part(query)[q] for q in range(crossed.QUERIES)]
            starts = [crossed.left_start(row, steps) for row in rows]
            for column in loop(0, width, columns):
                sums = numbers.sums(rows, starts, column, paced(column))
                yield _Tile(query, crossed.QUERIES, column, columns), sums


def _zero(form: PageForm) -> Value:
    return constant(0, F32 if form.operand == F32 else I32, target().lanes)


def _as_floats(sums: Value) -> Value:
    return sums if sums.type == F32 else sums.to(F32)


def query_floats(form: PageForm) -> int:
    """The room for a rounded query: its numbers, then a scale and a start for each group."""
    return round_up(form.size + 2 * form.groups + 4, 16)


def _factors_at(query: Pointer, form: PageForm, group: Index) -> Pointer:
    return query + (round_up(form.size, 4) + 2 * group)


def round_query(out: Pointer, x: Pointer, gain: Value, form: PageForm) -> None:
    """Writes x · gain in the form that keys are multiplied by."""
    if form.operand == F32:
        for i, lanes in pieces(form.size, target().lanes):
            out[i] = x.load(i, lanes) * gain
        return
    for first, count in pieces(form.size, form.group):
        codes, factors = out.view(form.operand) + first, _factors_at(out, form, first // form.group)
        if form.operand == I16:
            scale = pages.length(x + first, count) * (1 / form.word_length)
        else:
            scale = pages.largest(x + first, count) * (1 / 127)
        pages.round_numbers(codes, x + first, count, scale)
        factors[0] = scale * gain
        if form.operand == I8:  # keys are stored 128 too high
            total = sum_lanes(pages.widened(codes.load(0, count), form.group).to(I32))
            factors.view(I32)[1] = total * -128


def _paced(steps: Iterator[Value], upcoming: HeadPage, before: Index, size: int) -> Iterator[Value]:
    """Fetches the next page from memory, as fast as this one is read."""
    for step in steps:
        upcoming.prefetch(before, step, size * upcoming.form.per_lane * upcoming.form.stored.bytes)
        yield step


def score(
    out: PerQuery,
    queries: PerQuery,
    count: Value,
    page: HeadPage,
    upcoming: HeadPage,
    crossing: Index = 0,
    sizes: Sequence[int] = QUERY_TILES,
) -> None:
    """out[query][position] = query · key. `crossing` is from `how_many_crossed`."""
    form = page.form
    shape = form.columns // form.per_lane, PAGE_SIZE
    for tile, sums in _crossed_tiles(
        queries, crossing, page.key_at(0, 0), shape, upcoming.prefetch
    ):
        _store_scores(
            out.part(tile.query, tile.column), queries.part(tile.query), page, tile, 0, sums
        )
    for tile in _tiles(crossing, count, PAGE_SIZE, sizes):
        rows, results = queries.part(tile.query), out.part(tile.query, tile.column)
        for first, columns in pieces(form.columns, form.group):
            steps = loop(first // form.per_lane, (first + columns) // form.per_lane)
            before = tile.column * (form.half_bytes // PAGE_SIZE)
            steps = _paced(steps, upcoming, before, tile.columns)
            _score_group(results, rows, page, tile, first // form.group, steps)


def _score_group(
    out: PerQuery, rows: PerQuery, page: HeadPage, tile: _Tile, group: Index, steps: Iterator[Value]
) -> None:
    form, lanes = page.form, target().lanes

    def start(q: int) -> Value:
        if form.operand != I8:
            return _zero(form)
        return _factors_at(rows[q], form, group).view(I32)[1].splat(lanes)

    def keys(step: Value, c: int) -> Value:
        return page.operands(page.key_at(step, tile.column) + c * form.per_lane, lanes)

    sums = tile.sums(form, steps, lambda k, q, c: rows[q] + k, keys, start, unsigned_left=False)
    _store_scores(out, rows, page, tile, group, sums)


def _store_scores(
    out: PerQuery,
    rows: PerQuery,
    page: HeadPage,
    tile: _Tile,
    group: Index,
    sums: dict[Cell, Value],
) -> None:
    form, lanes = page.form, target().lanes
    scales = cache(lambda c: page.scales(page.key_scales(group) + (tile.column + c), lanes))
    for (q, c), total in sorted(sums.items(), key=lambda item: item[0][1]):
        scores = _as_floats(total)
        if form.operand != F32:
            scores *= _factors_at(rows[q], form, group)[0]
        if form.groups > 1:
            earlier = select(as_value(group) > 0, out[q].load(c, lanes), 0.0)
            scores = fma(scores, scales(c), earlier)
        elif form.kv != "f32":
            scores *= scales(c)
        out[q][c] = scores


def weigh_values(
    weights: PerQuery,
    count: Value,
    page: HeadPage,
    seen: tuple[Value, Value],
    upcoming: HeadPage,
    crossing: Index,
) -> Iterator[tuple[Value, Index, dict[Cell, Value]]]:
    """Σ weight · value over the positions in `seen`. Yields each tile's first query, first column
    and sums. A query's row of `weights` is [groups, positions].
    """
    form, per_lane = page.form, page.form.per_lane
    shape = PAGE_SIZE // per_lane, form.size

    def fetch(before: Index, step: Value, size: int) -> None:
        upcoming.prefetch(before + form.half_bytes, step, size)

    for tile, sums in _crossed_tiles(weights, crossing, page.value_at(0, 0), shape, fetch):
        yield tile.query, tile.column, {cell: total.to(F32) for cell, total in sums.items()}
    for tile in _tiles(crossing, count, form.size, QUERY_TILES):
        steps = loop(seen[0] // per_lane, (seen[1] + (per_lane - 1)) // per_lane)
        before = form.half_bytes + tile.column * (form.half_bytes // form.size)
        steps = _paced(steps, upcoming, before, tile.columns)
        yield tile.query, tile.column, _weigh_tile(weights, page, tile, steps)


def _weigh_tile(
    weights: PerQuery, page: HeadPage, tile: _Tile, steps: Iterator[Value]
) -> dict[Cell, Value]:
    form, per_group = page.form, PAGE_SIZE // page.form.per_lane
    rows = weights.part(tile.query, tile.column // form.group * per_group)

    def weight(step: Value, q: int, c: int) -> Pointer:
        return rows[q] + c // form.group * per_group + step

    def values(step: Value, c: int) -> Value:
        place = page.value_at(step, tile.column) + c * form.per_lane
        return page.operands(place, min(target().lanes, tile.columns - c))

    sums = tile.sums(form, steps, weight, values, lambda q: _zero(form), unsigned_left=True)
    return {cell: _as_floats(total) for cell, total in sums.items()}
