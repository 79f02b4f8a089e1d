"""Cuts a step's rows into the work items that threads claim."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from forwardpass.backends.cpu.kernels.tile import SEGMENT_WORDS, SEGMENTS_HEADER
from forwardpass.backends.rows import StepRows
from forwardpass.backends.step import PAGE_SIZE, Span

SHARED_ROWS = 8  # in a step of up to this many rows, threads may share one query's pages
_ROWS_PER_GROUP = 16  # their keys fill whole cache lines, which threads then need not share
_ROWS_PER_BAND = 60
BAND_COUNTS = (1, 2, 4)


class Segments:
    """A table of row ranges. A stage's items are its segments times its strips of columns."""

    def __init__(self, most: int) -> None:
        self.words = np.zeros(SEGMENTS_HEADER + SEGMENT_WORDS * most, np.int64)

    def write(self, segments: Sequence[tuple[int, int, int, int]]) -> None:
        words = [len(segments), sum(end - first for first, end, _, _ in segments)]
        words += [word for segment in segments for word in segment]
        self.words[: len(words)] = words

    def cut(self, rows: int, size: int) -> None:
        """The last rows come first, as in attention, so that they go to the same threads."""
        firsts = reversed(range(0, rows, size))
        self.write([(first, min(first + size, rows), 0, 1) for first in firsts])


class RowCuts:
    """The ways to share out one set of rows."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.count = capacity, 0
        self.whole, self.groups = Segments(1), Segments(capacity)
        # For narrow matrix products.
        self.bands = {most: Segments(most) for most in BAND_COUNTS}

    def write(self, rows: int, threads: int) -> None:
        self.count = rows
        self.whole.write([(0, rows, 0, 1)])  # one item, even with no rows
        self.groups.cut(rows, max(1, min(_ROWS_PER_GROUP, rows // threads)))
        for most, bands in self.bands.items():
            count = max(1, min(most, rows // _ROWS_PER_BAND))
            bands.cut(rows, 12 * max(1, math.ceil(rows / count / 12)))


class Batch:
    def __init__(self, rows: StepRows, threads: int, kv_heads: int, tile_rows: int) -> None:
        """`tile_rows`, a divisor of the page size, is how many rows attend together."""
        self._rows, self._threads = rows, threads
        self._kv_heads, self.tile_rows = kv_heads, tile_rows
        self.cuts = {name: RowCuts(rows.capacity.most_rows(name)) for name in rows.counts}
        most = rows.capacity.rows
        self.sequences, self.split_tiles = Segments(most), Segments(most)
        self.tiles = Segments(most + SHARED_ROWS * threads)
        self._shape: object = None

    def write(self, spans: Sequence[Span]) -> None:
        """For spans that the rows have taken."""
        lengths, counts = [len(span.tokens) for span in spans], self._rows.counts
        if (lengths, counts) != self._shape:  # decode steps keep their shape
            self._shape = None
            edges = pairwise(accumulate(lengths, initial=0))
            self.sequences.write([(first, end, 0, 1) for first, end in edges])
            for name, count in counts.items():
                self.cuts[name].write(count, self._threads)
            self._shape = lengths, counts
        self._write_tiles(spans)

    def _write_tiles(self, spans: Sequence[Span]) -> None:
        """Attention's items. With too few to keep the threads even, each is cut into parts."""
        tiles, row = [], 0
        for span in spans:
            position, length = span.start, span.start + len(span.tokens)
            while position < length:
                count = min(self.tile_rows - position % self.tile_rows, length - position)
                tiles.append((position // PAGE_SIZE + 1, row, row + count))
                position, row = position + count, row + count
        items, most = len(tiles) * self._kv_heads, 1
        if row <= SHARED_ROWS and items < 8 * self._threads:
            most = self._threads // math.gcd(items, self._threads)
        cut = [(first, end, min(pages, most)) for pages, first, end in sorted(tiles, reverse=True)]
        self.tiles.write([(a, b, part, parts) for a, b, parts in cut for part in range(parts)])
        self.split_tiles.write([(a, b, 0, parts) for a, b, parts in cut if parts > 1])
