"""Query · key products, written out in full. Only traces need them."""

from forwardpass.backends.cpu.kernels.pages import HeadPage
from forwardpass.backends.cpu.kernels.tile import Matrix, in_groups
from forwardpass.backends.graph import head_page_bytes
from forwardpass.backends.step import PAGE_SIZE, KVType
from forwardpass.jit.control import Variable, loop
from forwardpass.jit.kernel import BytePointer, Int, kernel
from forwardpass.jit.maths import fma
from forwardpass.jit.memory import Pointer
from forwardpass.jit.tracing import target
from forwardpass.jit.types import F32
from forwardpass.jit.values import constant


@kernel
def score_page(
    out: Matrix,
    queries: Matrix,
    start: BytePointer,
    rows: Int,
    heads: Int,
    kv_heads: Int,
    *,
    head_size: int,
    kv: KVType,
) -> None:
    """`queries` is [rows, heads × head size], and `out` [rows × heads, the page's positions]."""
    for head in loop(heads):
        kv_head = head * kv_heads // heads
        page = HeadPage(start + kv_head * (2 * head_page_bytes(head_size, kv)), head_size, kv)
        for first, count in in_groups(0, rows, (4, 1)):  # these share the decoding of the keys
            asked = [queries.row(first + i) + head * head_size for i in range(count)]
            results = [out.row((first + i) * heads + head) for i in range(count)]
            _score(results, asked, page)


def _score(results: list[Pointer], queries: list[Pointer], page: HeadPage) -> None:
    lanes = 2 * target().lanes
    for position in loop(0, PAGE_SIZE, lanes):
        totals = [Variable(constant(0, F32, lanes)) for _ in queries]
        for column in loop(page.head_size):
            keys = page.keys(column, position, lanes)
            for total, query in zip(totals, queries, strict=True):
                total.value = fma(keys, query[column], total.value)
        for result, total in zip(results, totals, strict=True):
            result[position] = total.value
