"""The calls of a program so far, and what the lowering rules share."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from forwardpass.arrays import Bytes, Floats, Ints
from forwardpass.backends.cpu.batch import Batch, RowCuts, Segments
from forwardpass.backends.cpu.calls import Buffer, Call, Cut, View, Watch
from forwardpass.backends.cpu.kernels.rows import gather_rows
from forwardpass.backends.cpu.kernels.tile import COLUMN_GRAIN, round_up
from forwardpass.backends.cpu.state import SequenceState
from forwardpass.backends.cpu.tuning import Tuner
from forwardpass.backends.cpu.weights import Packed
from forwardpass.backends.graph import Node, RowSet
from forwardpass.backends.rows import StepRows
from forwardpass.backends.step import KVType
from forwardpass.checkpoint.tensor import Tensor
from forwardpass.jit.isa import Isa
from forwardpass.jit.kernel import Argument, Compiled


@dataclass
class Resources:
    """What all the programs of one model share."""

    isa: Isa
    kv: KVType
    rows: StepRows
    batch: Batch
    state: SequenceState
    tuner: Tuner
    head: Tensor | None
    weights: dict[Tensor, Packed] = field(default_factory=dict)
    constants: dict[Tensor, Floats] = field(default_factory=dict)
    summaries: dict[int, Bytes] = field(default_factory=dict)  # attention's, by bytes per page


@dataclass(frozen=True)
class Route:
    """Where the rows went: `sort_by_expert` fills these in at each step."""

    segments: Segments
    sources: Ints
    places: Ints


def padded(values: ArrayLike) -> Floats:
    """[..., width] as rows that a kernel may read in whole vectors."""
    array = np.atleast_2d(values)
    result = np.zeros((len(array), round_up(array.shape[1], COLUMN_GRAIN)), np.float32)
    result[:, : array.shape[1]] = array
    return result


class Plan:
    def __init__(self, shared: Resources, adapters: Sequence[str]) -> None:
        self.shared, self.adapters = shared, adapters
        self.isa, self.rows, self.batch = shared.isa, shared.rows, shared.batch
        self.calls: list[Call | Watch] = []
        self.views: dict[Node, View] = {}
        self.derived: dict[Hashable, View] = {}  # made once for all the nodes that need them
        self.routes: dict[Node, Route] = {}
        self.memories: dict[Node, Bytes] = {}
        self.unused_slots = iter(shared.state.slots)

    def plain_cuts(self, rows: RowSet) -> RowCuts:
        return self.batch.cuts[str(rows)]

    def cuts(self, rows: RowSet) -> RowCuts | Segments:
        return self.routes[rows].segments if isinstance(rows, Node) else self.plain_cuts(rows)

    def new_view(self, rows: RowSet, width: int) -> View:
        if isinstance(rows, Node):
            return View(Buffer(len(self.routes[rows].sources), width), width)
        return View(Buffer(self.plain_cuts(rows).capacity, width), width)

    def compute(
        self,
        node: Node,
        kernel: Compiled,
        cut: Cut,
        *arguments: View | Argument,
        rows: Segments | None = None,
        **traits: Any,
    ) -> View:
        """Adds the call that fills a new buffer with the node's value."""
        out, cuts = self.new_view(node.rows, node.width), rows or self.cuts(node.rows)
        self.calls.append(Call(kernel, cut, cuts, node.width, out, arguments, **traits))
        return out

    def gather(self, node: Node, *matrix_and_indexes: View | Argument) -> View:
        return self.compute(node, gather_rows.compile(self.isa), "rows", *matrix_and_indexes)

    def constant(self, tensor: Tensor) -> Floats:
        if tensor not in self.shared.constants:
            self.shared.constants[tensor] = padded(tensor.floats())
        return self.shared.constants[tensor]
