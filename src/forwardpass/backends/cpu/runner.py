"""A model on the CPU: record it once, then one native call per step."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from forwardpass.arrays import Bytes, Floats
from forwardpass.backends.cpu.allocation import allocate
from forwardpass.backends.cpu.batch import Batch
from forwardpass.backends.cpu.fusion import group_into_stages
from forwardpass.backends.cpu.lowering import lower
from forwardpass.backends.cpu.lowering.matrices import find_head
from forwardpass.backends.cpu.lowering.plan import Resources
from forwardpass.backends.cpu.mapped.weights import Weights
from forwardpass.backends.cpu.program import Program
from forwardpass.backends.cpu.state import SequenceState
from forwardpass.backends.cpu.team import SharedTeam
from forwardpass.backends.cpu.tuning import Tuner
from forwardpass.backends.graph import TOKENS, Graph, record
from forwardpass.backends.ops import Forward
from forwardpass.backends.passes import drop_rows_early
from forwardpass.backends.rows import StepRows
from forwardpass.backends.step import Capacity, Hook, KVType, Span
from forwardpass.backends.variants import Variants
from forwardpass.errors import EngineError
from forwardpass.jit.isa import Isa, host_isa

_QUERIES_PER_TILE = 128


def _new_batch(graph: Graph, rows: StepRows, threads: int) -> Batch:
    layers = [(node, node.inputs[1]) for node in graph.of("attention")]
    kv_heads = min((memory.width // memory.head_size for _, memory in layers), default=1)
    group = max((node.width // memory.width for node, memory in layers), default=1)
    tile_rows = max(n for n in (1, 2, 4, 8, 16, 32) if n == 1 or n * group <= _QUERIES_PER_TILE)
    return Batch(rows, threads, kv_heads, tile_rows)


class CpuRunner:
    def __init__(
        self,
        forward: Forward,
        capacity: Capacity,
        kv: KVType,
        threads: int,
        *,
        isa: Isa | None = None,
        fuse: bool = True,
        weights: Weights | None = None,
        share: Callable[[Graph], Graph] = drop_rows_early,
        team: SharedTeam | None = None,  # by default, one of its own
    ) -> None:
        """`share` gives the part of the model that runs here."""
        self._threads, self._fuse = threads, fuse
        self.native_seconds = 0.0  # spent in programs, for the benchmark
        graph = record(forward)
        rows, graph = StepRows(graph, capacity), share(graph)
        self._result_rows = {name: str(node.rows) for name, node in graph.results.items()}
        state = SequenceState(graph.nodes, capacity, kv)
        batch = _new_batch(graph, rows, threads)
        isa = isa or host_isa()
        self._weights = weights or Weights(graph, isa, threads, capacity.excess)
        self._resources: Resources | None = Resources(
            isa, kv, rows, batch, state, Tuner(isa, threads), find_head(graph), self._weights.packed
        )
        self._forward, self._share, self._generation = forward, share, self._weights.generation
        self._arena = allocate(0)
        self._plain, self._variants = self._build(graph, ()), Variants[Program](forward, share)
        self._passes = {forward: self._plain}
        self._lent, self._team = team, team or SharedTeam()

    def run(
        self, spans: Sequence[Span], hooks: Mapping[str, Hook] | None = None
    ) -> dict[str, Floats]:
        shared = self._open()
        with self._weights.steady():
            if self._generation != (generation := self._weights.generation):
                self._passes.clear()
                self.switch(self._forward)
                self._generation = generation
            return self._step(shared, spans, hooks)

    def _step(
        self, shared: Resources, spans: Sequence[Span], hooks: Mapping[str, Hook] | None
    ) -> dict[str, Floats]:
        adapters = frozenset(span.adapter for span in spans if span.adapter is not None)
        program = (
            self._variants.get(adapters, hooks or (), self._build)
            if adapters or hooks
            else self._plain
        )
        shared.rows.write(spans, sorted(adapters))
        shared.batch.write(spans)
        with self._team.turn(self._threads, program.scratch_bytes, shared.isa) as team:
            started = time.perf_counter()
            program.run(team, hooks or {})
        seconds, counts = time.perf_counter() - started, shared.rows.counts
        self.native_seconds += seconds
        shared.tuner.learn(counts[TOKENS], seconds)
        return {n: program.results[n][: counts[rows]] for n, rows in self._result_rows.items()}

    def sibling(self, forward: Forward, capacity: Capacity) -> "CpuRunner":
        own = self._open()
        return CpuRunner(
            forward,
            capacity,
            own.kv,
            self._threads,
            isa=own.isa,
            weights=self._weights,
            team=self._lent,
        )

    def switch(self, forward: Forward) -> None:
        if forward not in self._passes:
            self._passes[forward] = self._build(self._share(record(forward)), ())
        self._forward, self._plain = forward, self._passes[forward]
        self._variants = Variants[Program](forward, self._share)

    def copy_page(self, pool: int, source: int, target: int) -> None:
        pages = self._open().state.pools[pool]
        pages[target] = pages[source]

    def read_page(self, pool: int, page: int) -> Bytes:
        return np.array(self._open().state.pools[pool][page])

    def write_page(self, pool: int, page: int, data: Bytes) -> None:
        self._open().state.pools[pool][page] = data

    def close(self) -> None:
        if self._resources:
            self._resources = None
            del self._plain, self._variants, self._passes, self._arena, self._weights, self._team

    def _open(self) -> Resources:
        if self._resources is None:
            raise EngineError("The model is closed; load it again.")
        return self._resources

    def _build(self, graph: Graph, adapters: Collection[str]) -> Program:
        shared, graph = self._open(), self._weights.load(graph)
        plan = lower(graph.nodes, shared, sorted(adapters))
        stages = group_into_stages(plan.calls, self._fuse)
        results = {name: plan.views[node] for name, node in graph.results.items()}
        return Program(stages, results, self._threads, self._working_memory)

    def _working_memory(self, size: int) -> Bytes:
        """Programs run one at a time, so each uses the last one's if that is enough."""
        if size > len(self._arena):
            self._arena = allocate(size, huge=True)
        return self._arena
