"""The operations that read packed weights."""

from forwardpass.backends.cpu.calls import Call, Cut, View, Watch
from forwardpass.backends.cpu.kernels.embed import embed_floats, embed_quantized
from forwardpass.backends.cpu.kernels.floats import matmul_floats
from forwardpass.backends.cpu.kernels.inputs import (
    quantize_inputs,
    quantize_inputs_twice,
    round_inputs_to_bfloat,
)
from forwardpass.backends.cpu.kernels.layout import InputLayout, Layout
from forwardpass.backends.cpu.kernels.matmul import SCRATCH_BYTES, matmul_quantized
from forwardpass.backends.cpu.kernels.tile import COLUMN_GRAIN
from forwardpass.backends.cpu.lowering.plan import Plan
from forwardpass.backends.graph import Graph, Node
from forwardpass.backends.ops import LOGITS
from forwardpass.checkpoint.tensor import Tensor
from forwardpass.jit.kernel import Argument
from forwardpass.jit.tiles import ask_for_tiles
from forwardpass.quant.formats import FORMATS


def embed(plan: Plan, node: Node) -> View:
    table = plan.shared.weights[node.settings["weight"]]
    if table.type in FORMATS:
        kernel = embed_quantized.compile(plan.isa, format=FORMATS[table.type])
        shape = node.settings["weight"].shape
    else:
        kernel = embed_floats.compile(plan.isa, type=table.type)
        shape = (node.width,)
    return plan.compute(node, kernel, "rows", plan.rows.token_ids, table.panels, *shape)


def find_head(graph: Graph) -> Tensor | None:
    """The weights whose product is the logits, but for scales, biases and a cap.

    No later layer averages out the rounding of its inputs, in which a few outliers set the scale.
    """
    node = graph.results.get(LOGITS)
    while node and node.op in ("add", "mul", "activate"):
        node = node.inputs[0]
    return node.settings["weight"] if node and node.op == "linear" else None


def linear(plan: Plan, node: Node, x: View) -> View:
    weight, width, scratch = plan.shared.weights[node.settings["weight"]], x.width, 0
    if weight.type in FORMATS:
        layout = Layout(FORMATS[weight.type], plan.isa)
        if plan.isa.has_tiles and not plan.isa.emulated:
            ask_for_tiles()
        terms = 2 if layout.coarse and node.settings["weight"] is plan.shared.head else 1
        kernel = matmul_quantized.compile(plan.isa, format=layout.format, terms=terms)
        x, scratch = _rounded(plan, node.inputs[0], layout.inputs, terms), SCRATCH_BYTES
        rest: tuple[Argument, ...] = (node.width, width, plan.shared.tuner.words)
    else:
        kernel = matmul_floats.compile(plan.isa, type=weight.type)
        rest = (width,)
        if weight.type == "BF16" and plan.isa.has_bf16_dot:
            x = _rounded(plan, node.inputs[0], None)
    arguments = (x, weight.panels, weight.expert_bytes, *rest)
    return plan.compute(
        node, kernel, "matrix", *arguments, weight_bytes=weight.expert_bytes, scratch_bytes=scratch
    )


def _rounded(plan: Plan, x: Node, layout: InputLayout | None, terms: int = 1) -> View:
    """`x` as int8 blocks, or as bfloat16, made once for all the products that take it."""
    if (x, layout, terms) in plan.derived:
        return plan.derived[x, layout, terms]
    if layout:
        kernel = (quantize_inputs_twice if terms == 2 else quantize_inputs).compile(
            plan.isa, layout=layout
        )
        out = plan.new_view(x.rows, terms * x.width // layout.block * layout.block_bytes // 4)
    else:
        kernel, out = round_inputs_to_bfloat.compile(plan.isa), plan.new_view(x.rows, x.width)
    cut: Cut = "rows" if layout and layout.block > COLUMN_GRAIN else "columns"
    source, place = plan.views[x], len(plan.calls)
    while _is_other_product(plan.calls[place - 1], source):  # or it would split their stage
        place -= 1
    plan.calls.insert(place, Call(kernel, cut, plan.cuts(x.rows), x.width, out, [source]))
    plan.derived[x, layout, terms] = out
    return out


def _is_other_product(call: Call | Watch, source: View) -> bool:
    if isinstance(call, Watch) or call.out is None:
        return False
    return call.cut == "matrix" and call.out.buffer is not source.buffer
