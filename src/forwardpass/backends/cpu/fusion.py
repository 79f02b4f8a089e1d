"""Groups calls into stages. Threads meet only between stages.

Within a stage, a thread runs all the calls on one tile while it is in cache: a norm and its
quantization; Q, K and V; gate, up, activation and product; a projection and its residual sum.
The very same kernels run either way, so fusion cannot change a bit.
"""

import math
from dataclasses import dataclass

from forwardpass.backends.cpu.batch import BAND_COUNTS, Segments
from forwardpass.backends.cpu.calls import Call, Watch
from forwardpass.backends.cpu.kernels.tile import COLUMN_GRAIN

_ITEM_BYTES = 1 << 20  # of weights: a long enough stream to reach memory's full speed
_STRIPS_PER_THREAD = 8
# A product with fewer columns than this for each thread is cut into bands of rows too. Each band
# unpacks the weights again, which costs less there than to pass the rows from core to core.
_BAND_COLUMNS = 1024
_MEAN_COLUMNS = 128  # with many rows, wider results would leave the L2 cache between calls


@dataclass
class Stage:
    calls: list[Call]

    @property
    def is_matrix(self) -> bool:
        return self.calls[0].cut == "matrix"

    def takes(self, call: Call) -> bool:
        first = self.calls[0]
        if call.rows is not first.rows or "alone" in (first.cut, call.cut):
            return False
        if not self.is_matrix:
            return call.cut != "matrix"
        written = {earlier.out.buffer for earlier in self.calls if earlier.out}
        fresh = [view for view in call.reads if view.buffer in written]
        if call.cut == "matrix":
            return not fresh
        return call.cut == "columns" and all((v.start, v.width) == (0, call.width) for v in fresh)

    @property
    def width(self) -> int:
        return max(call.width for call in self.calls)

    def segments(self, threads: int) -> Segments:
        rows = self.calls[0].rows
        if isinstance(rows, Segments):
            return rows
        if not self.is_matrix:
            return rows.groups
        wanted = threads * _BAND_COLUMNS / self.width
        return rows.bands[min((n for n in BAND_COUNTS if n >= wanted), default=BAND_COUNTS[-1])]

    def strips(self, threads: int) -> tuple[int, int]:
        """How many strips to cut the columns into, for few rows and for many."""
        first = self.calls[0]
        if not self.is_matrix:
            count = math.ceil(self.width / first.grain) if first.cut == "alone" else 1
            count = min(count, 4 * threads)
            return count, count
        most = math.ceil(self.width / COLUMN_GRAIN)
        weights = sum(call.weight_bytes for call in self.calls)
        few = threads * max(2, min(_STRIPS_PER_THREAD, weights // (threads * _ITEM_BYTES)))
        many = max(_STRIPS_PER_THREAD * threads, self.width // _MEAN_COLUMNS)
        return min(most, few), min(most, many)


def group_into_stages(calls: list[Call | Watch], fuse: bool) -> list[Stage | Watch]:
    stages: list[Stage | Watch] = []
    for call in calls:
        if isinstance(call, Watch):
            stages.append(call)
        elif fuse and stages and isinstance(stages[-1], Stage) and stages[-1].takes(call):
            stages[-1].calls.append(call)
        else:
            stages.append(Stage([call]))
    return stages
