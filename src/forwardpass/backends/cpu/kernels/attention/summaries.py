"""What pages of keys and values give a query: a summary.

Scores are in base 2. A summary is the values weighted by 2^(score - highest), the sum of those
weights, and `highest` itself. A page's summary depends on that page alone, and any two can be
merged.

A value's scale joins its score as a logarithm. So the weights multiply plain integers, and when
they are rounded themselves, the position that adds the most to the result keeps the most bits.
"""

from collections.abc import Callable
from dataclasses import dataclass

from forwardpass.backends.cpu.kernels.attention import products
from forwardpass.backends.cpu.kernels.attention.blocks import Chosen
from forwardpass.backends.cpu.kernels.attention.pages import WORD_WEIGHT, HeadPage, PageForm
from forwardpass.backends.cpu.kernels.attention.products import PerQuery
from forwardpass.backends.cpu.kernels.tile import Matrix, pieces, round_up
from forwardpass.backends.step import PAGE_SIZE
from forwardpass.jit import maths
from forwardpass.jit.control import Variable, loop, when
from forwardpass.jit.function import target
from forwardpass.jit.maths import LOG2_E, exp2, fma, maximum, minimum
from forwardpass.jit.pointers import Index, Pointer
from forwardpass.jit.types import F32, I8, I16, I32
from forwardpass.jit.values import Value, constant, select

UNSEEN = -1e30  # the highest score of nothing
NO_SINK = -1e29  # loses to any real score
_LINE = 16  # floats in a cache line, and in the widest vector
_LEAST_SCALE = 2.0**-40  # stands in for that of a value of zeros


@dataclass(frozen=True)
class Heads:
    form: PageForm
    group: int  # query heads per key-value head
    softcap: float | None
    block: int = 0  # if a query sees only chosen blocks of slots, their size
    reach: int | None = None  # if scores get a term by their distance, the furthest that differs

    @property
    def sums_at(self) -> int:
        """The weights' sum follows the values. It is spread over a vector until the very end."""
        return round_up(self.form.size, _LINE)

    @property
    def summary(self) -> int:
        """The room for one, in floats."""
        return self.sums_at + 2 * _LINE

    @property
    def full_weight(self) -> int:
        """That of a page's highest score."""
        return {F32: 1, I16: WORD_WEIGHT, I8: 255}[self.form.operand]


class Summaries:
    """Those of `count` queries: their highest scores side by side, and then the rest of each."""

    def __init__(self, start: Pointer, count: Value, heads: Heads) -> None:
        self.count, self.heads, self.highest = count, heads, start
        self.rows = PerQuery(start + count * _LINE, heads.summary - _LINE)

    def begin(self, query: Value, sink: Value | None) -> None:
        """The summary of no page at all. A sink is a score with no value."""
        heads, lanes = self.heads, target().lanes
        for i in loop(0, heads.sums_at + lanes, lanes):
            self.rows[query][i] = constant(0, F32, lanes)
        self.highest[query] = UNSEEN if sink is None else sink * LOG2_E
        if sink is not None:
            self.rows[query][heads.sums_at] = heads.full_weight

    def align(self, highest: Pointer, old: Pointer, new: Pointer) -> None:
        """Finds the factors for these summaries and for others that are about to be added:
        whichever has the lower highest score shrinks to the other's scale.
        """
        lanes = target().lanes
        for query in loop(0, self.count, lanes):
            ours, theirs = self.highest.load(query, lanes), highest.load(query, lanes)
            shrink, rising = exp2(-abs(theirs - ours)), theirs > ours
            old[query], new[query] = select(rising, shrink, 1.0), select(rising, 1.0, shrink)
            self.highest[query] = maximum(theirs, ours)

    def merge(self, others: "Summaries", old: Pointer, new: Pointer) -> None:
        lanes = target().lanes
        self.align(others.highest, old, new)
        for query in loop(self.count):
            for i in loop(0, self.heads.sums_at + lanes, lanes):
                more = others.rows[query].load(i, lanes)
                _add(self.rows[query] + i, more, old[query], new[query])

    def finish(self, query: Value, out: Pointer) -> None:
        row, lanes = self.rows[query], target().lanes
        inverse = 1.0 / maths.sum_lanes(row.load(self.heads.sums_at, lanes))
        for i, count in pieces(self.heads.form.size, lanes):
            out[i] = row.load(i, count) * inverse


def _add(total: Pointer, more: Value, old: Value, new: Value) -> None:
    total[0] = fma(more, new, total.load(0, more.lanes) * old)


def scratch_layout(heads: Heads) -> dict[str, tuple[int, int]]:
    """The floats that each of a thread's arrays needs: for each query, and besides."""
    form, vector = heads.form, (1, _LINE)
    return {
        "totals": (heads.summary, 0),
        "queries": (products.query_floats(form), 0),
        "scores": (PAGE_SIZE, 0),
        "weights": (form.groups * PAGE_SIZE, 0),
        "scales": (0, (2 + form.groups) * PAGE_SIZE),
        **dict.fromkeys(("highest", "old", "new"), vector),
    }


class Scratch:
    """A thread's arrays, for `count` queries."""

    def __init__(self, start: Pointer, count: Value, heads: Heads) -> None:
        places, layout = {}, scratch_layout(heads)
        for name, (each, besides) in layout.items():
            places[name], start = start.pinned(), start + (count * each + besides)
        self.totals = Summaries(places["totals"], count, heads)
        self.queries = PerQuery(places["queries"], layout["queries"][0])
        self.scores = PerQuery(places["scores"], PAGE_SIZE)
        self.weights = PerQuery(places["weights"], layout["weights"][0] // heads.form.per_lane)
        self.highest, self.old, self.new = places["highest"], places["old"], places["new"]
        # Of each value's largest scale: the logarithm, the inverse, and each group's share.
        self.logs, self.inverses, self.shares = (places["scales"] + i * PAGE_SIZE for i in range(3))


@dataclass(frozen=True)
class Queries:
    """Those of consecutive positions that share a key-value head, numbered row by row."""

    heads: Heads
    count: Value
    scratch: Scratch
    position: Value  # of the first
    window: Value
    last_seen: Callable[[Index], Value]  # by a row, counted from the first
    chosen: Chosen
    by_distance: Matrix  # a row per head, whose ends are repeated for a page more

    def add_page(
        self, out: Summaries, kv_head: Value, page: HeadPage, start: Value, upcoming: HeadPage
    ) -> None:
        """`start` is the page's first position. `upcoming` is fetched from memory meanwhile."""
        scratch, last_row = self.scratch, self.count // self.heads.group - 1
        position = self.position - start
        masked = (self.last_seen(0) - start < PAGE_SIZE - 1) | (position + last_row >= self.window)
        crossing = products.how_many_crossed(page.form, self.count, ~masked)
        products.score(scratch.scores, scratch.queries, self.count, page, upcoming, crossing)
        if page.form.kv != "f32":
            self._read_value_scales(page)
        for needs_mask, condition in ((True, masked), (False, ~masked)):
            with when(condition):
                for query in loop(self.count):
                    self._find_highest(query, kv_head, start, needs_mask)
        out.align(scratch.highest, scratch.old, scratch.new)
        for query in loop(self.count):
            sums = self._exponentiate(query)
            _add(out.rows[query] + self.heads.sums_at, sums, scratch.old[query], scratch.new[query])
        end = minimum(self.last_seen(last_row) + 1 - start, PAGE_SIZE)
        seen = maximum(position - self.window + 1, 0), end  # other positions may hold NaN
        tiles = products.weigh_values(scratch.weights, self.count, page, seen, upcoming, crossing)
        for first, column, cells in tiles:
            rows, old, new = out.rows.part(first, column), scratch.old + first, scratch.new + first
            factors = {q: (old[q], new[q]) for q in {q for q, _ in cells}}
            for (q, c), sums in sorted(cells.items(), key=lambda item: item[0]):
                _add(rows[q] + c, sums, *factors[q])

    def _read_value_scales(self, page: HeadPage) -> None:
        """An unwritten position may hold anything, so only its logarithm can be NaN."""
        scratch, groups, lanes = self.scratch, page.form.groups, target().lanes
        for i in loop(0, PAGE_SIZE, lanes):
            largest = Variable(constant(0, I32, lanes))
            for group in loop(groups):
                scale = abs(page.scales(page.value_scales(group) + i, lanes))
                largest.value = maximum(scale.view(I32), largest.value)
            scale = maximum(largest.value.view(F32), _LEAST_SCALE)
            scratch.logs[i] = fma(maths.log(scale), LOG2_E, largest.value.view(F32) * 0.0)
            scratch.inverses[i] = inverse = 1.0 / scale
            for group in loop(groups) if groups > 1 else ():
                share = abs(page.scales(page.value_scales(group) + i, lanes)) * inverse
                scratch.shares[group * PAGE_SIZE + i] = minimum(share, 1.0)

    def _find_highest(self, query: Value, kv_head: Value, start: Value, needs_mask: bool) -> None:
        """Gives a query's scores their last form."""
        heads, scratch = self.heads, self.scratch
        scores = scratch.scores[query].load(0, PAGE_SIZE)
        if heads.softcap:
            cap = heads.softcap * LOG2_E
            scores = maths.tanh(scores * (1 / cap)) * cap
        if heads.reach is not None:
            terms = self.by_distance.row(kv_head * heads.group + query % heads.group)
            middle, distance = heads.reach + PAGE_SIZE, start - self.position - query // heads.group
            first = middle + minimum(maximum(distance, -middle), heads.reach)
            scores = fma(terms.load(first, PAGE_SIZE), LOG2_E, scores)
        if heads.form.kv != "f32":
            scores += scratch.logs.load(0, PAGE_SIZE)
        if needs_mask:
            row, places = query // heads.group, constant(range(PAGE_SIZE), I32)
            own, last = (self.position + row - start).to(I32), (self.last_seen(row) - start).to(I32)
            # Select, never multiply: the rest of the page may hold anything, NaN too.
            seen = (places <= last) & (places > own - self.window.to(I32))
            scores = select(seen, scores, 2 * UNSEEN)
        if heads.block:
            scores = self.chosen.keep(scores, query // heads.group, start, 2 * UNSEEN)
        scratch.scores[query][0] = scores
        scratch.highest[query] = maximum(maths.max_lanes(scores), UNSEEN)

    def _exponentiate(self, query: Value) -> Value:
        """Turns a query's scores into weights, and returns their sum, spread over a vector."""
        scratch, form, lanes = self.scratch, self.heads.form, target().lanes
        total, highest = constant(0, F32, lanes), scratch.highest[query]
        out, width = scratch.weights[query].view(form.operand), 4 * lanes
        for i in range(0, PAGE_SIZE, width):
            scores = scratch.scores[query].load(i, width) - highest
            weights = exp2(scores, self.heads.full_weight, rough=form.operand != F32)
            for j in range(0, width, lanes):
                inverses = 1.0 if form.kv == "f32" else scratch.inverses.load(i + j, lanes)
                total = fma(weights[j : j + lanes], inverses, total)
            for group in loop(form.groups):
                place = group * PAGE_SIZE + i
                own = weights if form.groups == 1 else weights * scratch.shares.load(place, width)
                codes = own if form.operand == F32 else maths.round_to_int(own)
                out[place] = codes.to(form.operand)
        return total
