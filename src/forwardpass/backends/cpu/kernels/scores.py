"""Query · key products, written out in full. Only traces need them."""

from forwardpass.backends.cpu.kernels.pages import HeadPage
from forwardpass.backends.cpu.kernels.summaries import PerQuery, multiply
from forwardpass.backends.cpu.kernels.tile import Matrix
from forwardpass.backends.graph import head_page_bytes
from forwardpass.backends.step import PAGE_SIZE, KVType
from forwardpass.jit.control import loop
from forwardpass.jit.kernel import BytePointer, Int, kernel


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
        asked = PerQuery(queries.row(0) + head * head_size, queries.stride // 4)
        results = PerQuery(out.row(head), heads * out.stride // 4)
        multiply(results, asked, rows, page.keys, PAGE_SIZE, (0, head_size))
