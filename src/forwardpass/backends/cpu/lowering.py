"""Turns each recorded operation into kernel calls."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from forwardpass.arrays import Floats, Ints
from forwardpass.backends.cpu.attention_weights import attention_weights
from forwardpass.backends.cpu.batch import SHARED_ROWS, Batch, RowCuts, Segments
from forwardpass.backends.cpu.calls import Buffer, Call, Cut, View, Watch
from forwardpass.backends.cpu.kernels import (
    attention,
    elementwise,
    embed,
    experts,
    floats,
    inputs,
    matmul,
    pages,
    recurrent,
    rows,
)
from forwardpass.backends.cpu.kernels.layout import InputLayout, Layout
from forwardpass.backends.cpu.kernels.streaming import STRIP_BYTES
from forwardpass.backends.cpu.kernels.tile import COLUMN_GRAIN, round_up
from forwardpass.backends.cpu.memory import allocate
from forwardpass.backends.cpu.state import LayerPages, PositionTable, SequenceState
from forwardpass.backends.cpu.weights import Packed
from forwardpass.backends.graph import Node, RowSet
from forwardpass.backends.step import PAGE_SIZE, Capacity, KVType
from forwardpass.checkpoint.tensor import Tensor
from forwardpass.jit.isa import Isa
from forwardpass.jit.kernel import Argument, Compiled
from forwardpass.quant.formats import FORMATS

_NO_WINDOW = 2**31 - 1


@dataclass
class Resources:
    """What all the programs of one model share."""

    isa: Isa
    kv: KVType
    capacity: Capacity
    batch: Batch
    state: SequenceState
    weights: dict[Tensor, Packed]
    constants: dict[Tensor, Floats] = field(default_factory=dict)


@dataclass(frozen=True)
class _Route:
    segments: Segments
    sources: Ints
    places: Ints


def _padded(values: Any) -> Floats:
    """[..., width] as rows that a kernel may read in whole vectors."""
    array = np.atleast_2d(values)
    padded = np.zeros((len(array), round_up(array.shape[1], COLUMN_GRAIN)), np.float32)
    padded[:, : array.shape[1]] = array
    return padded


class Lowering:
    def __init__(self, resources: Resources, adapters: list[str]) -> None:
        self._shared, self._adapters = resources, adapters
        self._isa, self._batch = resources.isa, resources.batch
        self._layers, self._slots = iter(resources.state.layers), iter(resources.state.slots)
        self._memories: dict[Node, LayerPages] = {}
        self._routes: dict[Node, _Route] = {}
        self._made: dict[object, Any] = {}  # what several nodes use
        self.views: dict[Node, View] = {}
        self.calls: list[Call | Watch] = []

    def lower(self, node: Node) -> None:
        inputs = [self.views[x] for x in node.inputs if x in self.views]
        if view := getattr(self, f"_{node.op}")(node, *inputs):
            self.views[node] = view

    # Helpers

    def _cuts(self, row_set: RowSet) -> RowCuts | Segments:
        if isinstance(row_set, Node):
            return self._routes[row_set].segments
        return self._batch.tokens if row_set == "tokens" else self._batch.outputs

    def _plain_cuts(self, node: Node) -> RowCuts:
        cuts = self._cuts(node.rows)
        assert isinstance(cuts, RowCuts), f"{node.op} cannot take routed rows"
        return cuts

    def _new(self, row_set: RowSet, width: int) -> View:
        cuts = self._cuts(row_set)
        count = cuts.capacity if isinstance(cuts, RowCuts) else len(self._routes[row_set].sources)  # type: ignore[index]
        return View(Buffer(count, width), width)

    def _call(
        self, node: Node, kernel: Compiled, cut: Cut, *arguments: View | Argument, **more: Any
    ) -> View:
        """A call that computes the node's value, over its rows and columns."""
        out = self._new(node.rows, node.width)
        cuts = more.pop("rows", None) or self._cuts(node.rows)
        self.calls.append(Call(kernel, cut, cuts, node.width, out, arguments, **more))
        return out

    def _constant(self, tensor: Tensor) -> Floats:
        if tensor not in self._shared.constants:
            self._shared.constants[tensor] = _padded(tensor.floats())
            tensor.release()
        return self._shared.constants[tensor]

    def _gather(self, node: Node, *arguments: View | Argument) -> View:
        return self._call(node, rows.gather_rows.compile(self._isa), "rows", *arguments)

    # Look-ups

    def _embed(self, node: Node) -> View:
        table = self._shared.weights[node.settings["weight"]]
        if table.type in FORMATS:
            kernel = embed.embed_quantized.compile(self._isa, format=FORMATS[table.type])
        else:
            kernel = embed.embed_floats.compile(self._isa, type=table.type)
        return self._call(node, kernel, "rows", self._batch.token_ids, table.panels, node.width)

    def _by_position(self, node: Node) -> View:
        compute, tables = node.settings["compute"], self._shared.state.position_tables
        if compute not in tables:
            tables[compute] = PositionTable(compute, node.width, self._shared.capacity.context)
        if compute not in self._made:
            table = tables[compute].rows
            self._made[compute] = self._gather(node, table, table.strides[0], self._batch.positions)
        return self._made[compute]  # type: ignore[no-any-return]

    def _output_rows(self, node: Node, x: View) -> View:
        return self._gather(node, x, self._batch.output_rows)

    def _columns(self, node: Node, x: View) -> View:
        return View(x.buffer, node.width, x.start + node.settings["start"])

    # Matrix products

    def _linear(self, node: Node, x: View) -> View:
        weight, width, scratch = self._shared.weights[node.settings["weight"]], x.width, 0
        if weight.type in FORMATS:
            layout = Layout(FORMATS[weight.type], self._isa)
            kernel = matmul.matmul_quantized.compile(self._isa, format=layout.format)
            wide_panel = width // layout.format.block * layout.wide_block_bytes * layout.rows
            x, scratch = self._rounded(node.inputs[0], layout.inputs), max(STRIP_BYTES, wide_panel)
        else:
            kernel = floats.matmul_floats.compile(self._isa, type=weight.type)
            if weight.type == "BF16" and self._isa.has_bf16_dot:
                x = self._rounded(node.inputs[0], None)
        arguments = (x, weight.panels, weight.expert_bytes * (len(weight.panels) > 1), width)
        column_bytes = weight.expert_bytes // node.width
        return self._call(
            node, kernel, "matrix", *arguments, column_bytes=column_bytes, scratch_bytes=scratch
        )

    def _rounded(self, x: Node, layout: InputLayout | None) -> View:
        """`x` as int8 blocks, or as bfloat16, made once for all the products that take it."""
        if (x, layout) in self._made:
            return self._made[x, layout]  # type: ignore[no-any-return]
        if layout:
            kernel = inputs.quantize_inputs.compile(self._isa, layout=layout)
            out = self._new(x.rows, x.width // layout.block * layout.block_bytes // 4)
        else:
            kernel, out = (
                inputs.round_inputs_to_bfloat.compile(self._isa),
                self._new(x.rows, x.width),
            )
        cut: Cut = "rows" if layout and layout.block > COLUMN_GRAIN else "columns"
        call = Call(kernel, cut, self._cuts(x.rows), x.width, out, [self.views[x]])
        # Put it before other products of `x`, so that it doesn't split their stage.
        place = len(self.calls)
        while isinstance(last := self.calls[place - 1], Call) and last.cut == "matrix":
            if last.out and last.out.buffer is self.views[x].buffer:
                break
            place -= 1
        self.calls.insert(place, call)
        self._made[x, layout] = out
        return out

    # Row by row

    def _norm(self, node: Node, x: View) -> View:
        weight, centred = node.settings["weight"], node.settings["centred"]
        kernel = rows.norm.compile(self._isa, size=weight.size, centred=centred)
        eps = float(node.settings["eps"])
        return self._call(node, kernel, "rows", x, self._constant(weight), eps, in_place=True)

    def _rope(self, node: Node, x: View, rotation: View) -> View:
        kernel = rows.rope.compile(self._isa, head_size=node.head_size, pairs=rotation.width // 2)
        return self._call(node, kernel, "rows", x, rotation, in_place=True)

    def _add(self, node: Node, x: View, other: View | None = None) -> View:
        operand: tuple[View | Argument, ...]
        if other:
            operand, width = (other, 0), other.width
        elif weight := node.settings.get("weight"):
            table, width = self._constant(weight), weight.shape[-1]
            operand = (table, 0, table.shape[1] * (len(table) > 1))
        else:
            operand, width = (_padded(node.settings["number"]), 0, 0), 1
        kernel = elementwise.arithmetic.compile(self._isa, op=node.op, one_column=width == 1)
        if other and width == x.width and self._just_made(other):
            x, operand = other, (x, 0)  # the same result, and it can be written over `other`
        return self._call(node, kernel, "columns", x, *operand, in_place=True)

    _mul = _add

    def _just_made(self, view: View) -> bool:
        return isinstance(self.calls[-1], Call) and self.calls[-1].out == view

    def _clamp(self, node: Node, x: View) -> View:
        kernel, bounds = elementwise.clamp.compile(self._isa), node.settings.values()
        return self._call(node, kernel, "columns", x, *bounds, in_place=True)

    def _activate(self, node: Node, x: View) -> View:
        kernel = elementwise.activate.compile(self._isa, kind=node.settings["kind"])
        return self._call(node, kernel, "columns", x, in_place=True)

    def _where_adapter(self, node: Node, adapted: View, plain: View) -> View:
        labels, label = self._labels(node.rows), self._adapters.index(node.settings["adapter"])
        kernel = elementwise.where_equal.compile(self._isa)
        return self._call(node, kernel, "columns", adapted, plain, *labels, label, in_place=True)

    def _labels(self, row_set: RowSet) -> tuple[View | Argument, ...]:
        """Each row's adapter, as a matrix."""
        if row_set == "tokens":
            return self._batch.adapter_labels, self._batch.adapter_labels.strides[0]
        if row_set not in self._made:
            if isinstance(row_set, Node):
                source = (*self._labels(row_set.rows), self._routes[row_set].sources)
            else:
                source = (*self._labels("tokens"), self._batch.output_rows)
            self._made[row_set] = self._gather(Node("labels", (), 1, row_set), *source)
        return (self._made[row_set],)

    # Attention

    def _cache(self, memory: Node) -> tuple[Argument, ...]:
        layer, batch = self._memories[memory], self._batch
        tables = (batch.page_tables[layer.pool], batch.table_starts, batch.positions)
        return (layer.pages, layer.pages.strides[0], *tables)

    def _remember(self, node: Node, keys: View, values: View) -> None:
        self._memories[node] = next(self._layers)
        kernel = pages.remember.compile(self._isa, head_size=node.head_size, kv=self._shared.kv)
        arguments = (keys, values, *self._cache(node))
        self.calls.append(Call(kernel, "rows", self._batch.tokens, node.width, None, arguments))

    def _attention(self, node: Node, queries: View) -> View:
        memory, settings, batch = node.inputs[1], node.settings, self._batch
        size, kv_heads = memory.head_size, memory.width // memory.head_size
        heads = attention.Heads(
            size, node.width // memory.width, self._shared.kv, settings["softcap"]
        )
        no_sinks = np.full(node.width // size, attention.NO_SINK, np.float32)
        sinks = self._constant(settings["weight"]) if settings["weight"] else no_sinks
        page_bytes = 4 * SHARED_ROWS * node.width // size * heads.summary
        if page_bytes not in self._made:
            self._made[page_bytes] = allocate(
                math.ceil(self._shared.capacity.context / PAGE_SIZE) * page_bytes
            )
        window = min(memory.settings["window"] or _NO_WINDOW, _NO_WINDOW)
        common = (*self._cache(memory), self._made[page_bytes], page_bytes, sinks, kv_heads, window)
        out, scratch = self._new(node.rows, node.width), heads.scratch_bytes(batch.tile_rows)
        for kernel, tiles, arguments in (
            (attention.attend, batch.tiles, (queries, *common, settings["scale"])),
            (attention.merge_parts, batch.split_tiles, common),
        ):
            compiled = kernel.compile(self._isa, heads=heads)
            self.calls.append(
                Call(
                    compiled,
                    "alone",
                    tiles,
                    kv_heads,
                    out,
                    arguments,
                    grain=1,
                    scratch_bytes=scratch,
                )
            )
        return out

    # Recurrent layers

    def _state(self) -> tuple[Argument, ...]:
        slots = next(self._slots)
        return slots, slots.strides[0], self._batch.states_before, self._batch.states_after

    def _short_conv(self, node: Node, x: View) -> View:
        filters = _padded(node.settings["weight"].floats().T)
        kernel = recurrent.short_conv.compile(self._isa, taps=len(filters))
        arguments = (x, filters, filters.strides[0], *self._state())
        return self._call(node, kernel, "alone", *arguments, rows=self._batch.sequences, grain=512)

    def _gated_delta(self, node: Node, *views: View) -> View:
        key_heads, size = node.settings["key_heads"], node.width // views[3].width
        kernel = recurrent.gated_delta.compile(
            self._isa, key_size=views[0].width // key_heads, value_size=size
        )
        arguments = (*views, *self._state(), key_heads)
        return self._call(node, kernel, "alone", *arguments, rows=self._batch.sequences, grain=size)

    # Experts

    def _choose_experts(self, node: Node, scores: View) -> View:
        kernel = experts.choose_experts.compile(self._isa, renormalize=node.settings["renormalize"])
        return self._call(
            node,
            kernel,
            "rows",
            scores,
            scores.width,
            node.width // 2,
            scratch_bytes=4 * scores.width,
        )

    def _route(self, node: Node, choices: View) -> None:
        cuts, count = self._plain_cuts(node), node.settings["experts"]
        sources, places = np.zeros((2, cuts.capacity * node.width), np.int32)
        self._routes[node] = route = _Route(Segments(count), sources, places)
        arguments = (choices, route.segments.words, sources, places, count, node.width)
        kernel = experts.sort_by_expert.compile(self._isa)
        self.calls.append(
            Call(kernel, "alone", cuts.whole, 1, None, arguments, grain=1, scratch_bytes=8 * count)
        )

    def _dispatch(self, node: Node, x: View) -> View:
        return self._gather(node, x, self._routes[node.inputs[1]].sources)

    def _combine(self, node: Node, routed: View, weights: View) -> View:
        places = self._routes[node.inputs[2]].places
        return self._call(
            node, experts.combine.compile(self._isa), "rows", routed, weights, places, weights.width
        )

    # Hooks

    def _watch(self, node: Node, x: View) -> View:
        """The hook gets a copy, so that a change reaches only what comes after the tap."""
        cuts = self._plain_cuts(node)
        copy = self._gather(node, x, np.arange(cuts.capacity, dtype=np.int32))
        self.calls.append(Watch(node.settings["name"], copy, cuts))
        return copy

    def _watch_attention(self, node: Node, queries: View) -> None:
        layer = self._memories[node.inputs[1]]
        show = partial(attention_weights, node, layer, self._batch, self._shared.kv, self._isa)
        self.calls.append(Watch(node.settings["name"], queries, self._batch.tokens, show))
