"""Groups calls into stages. Threads meet only between stages.

Within a stage, a thread runs all the calls on one tile while it is in cache: a norm and its
quantization; Q, K and V; gate, up, activation and product; a projection and its residual sum.
The very same kernels run either way, so fusion cannot change a bit.
"""

import os
from dataclasses import dataclass

from forwardpass.backends.cpu.batch import Segments
from forwardpass.backends.cpu.calls import Call, Watch
from forwardpass.backends.cpu.kernels.tile import COLUMN_GRAIN, round_up

_ITEM_BYTES = int(os.environ.get("ITEM", 256)) * 1024  # of weights: a long enough stream to reach memory's full speed
_STRIP_COLUMNS = int(os.environ.get("COLS", 64))


@dataclass
class Stage:
    calls: list[Call]

    @property
    def _is_matrix(self) -> bool:
        return self.calls[0].cut == "matrix"

    def takes(self, call: Call) -> bool:
        first = self.calls[0]
        if call.rows is not first.rows or "alone" in (first.cut, call.cut):
            return False
        if not self._is_matrix:
            return call.cut != "matrix"
        written = {earlier.out.buffer for earlier in self.calls if earlier.out}
        fresh = [view for view in call.reads if view.buffer in written]
        if call.cut == "matrix":
            return not fresh
        return call.cut == "columns" and all((v.start, v.width) == (0, call.width) for v in fresh)

    @property
    def width(self) -> int:
        return max(call.width for call in self.calls)

    @property
    def segments(self) -> Segments:
        rows = self.calls[0].rows
        if isinstance(rows, Segments):
            return rows
        return rows.bands if self._is_matrix else rows.groups

    def grains(self, threads: int) -> tuple[int, int]:
        """Columns per item, for few rows and for many."""
        if not self._is_matrix:
            grain = self.calls[0].grain or self.width
            return grain, grain
        total_bytes = sum(call.column_bytes * call.width for call in self.calls)
        per_thread = max(1, min(8, round(total_bytes / _ITEM_BYTES / threads)))
        few = round_up(-(-self.width // (per_thread * threads)), COLUMN_GRAIN)
        return few, _STRIP_COLUMNS if self.width >= 8 * threads * _STRIP_COLUMNS else COLUMN_GRAIN


def group(calls: list[Call | Watch], fuse: bool) -> list[Stage | Watch]:
    stages: list[Stage | Watch] = []
    for call in calls:
        if isinstance(call, Watch):
            stages.append(call)
        elif fuse and stages and isinstance(stages[-1], Stage) and stages[-1].takes(call):
            stages[-1].calls.append(call)
        else:
            stages.append(Stage([call]))
    return stages
