"""From floats to a stored type: a kernel finds the scales and codes; NumPy lays out the bits."""

from collections.abc import Callable
from functools import partial

import numpy as np

from forwardpass.arrays import Bytes, Floats
from forwardpass.jit.kernel import Compiled
from forwardpass.quant.search import SPAN, search_blocks, search_k, search_q5_1, search_q6_k
from forwardpass.quant.types import TYPES, row_bytes


def from_float32(values: Floats, type_name: str) -> Bytes:
    """[..., columns] to [..., bytes per row]. Columns are a multiple of the type's block size."""
    if values.shape[-1] % TYPES[type_name].block_size:
        raise ValueError(f"rows of {values.shape[-1]} don't divide into {type_name} blocks")
    stored = _ENCODERS[type_name](np.ascontiguousarray(values, dtype=np.float32).reshape(-1))
    return stored.reshape(*values.shape[:-1], row_bytes(type_name, values.shape[-1]))


def _bfloat16(values: Floats) -> Bytes:
    bits = values.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16).view(np.uint8)


def _symmetric(values: Floats, bits: int) -> Bytes:
    """Codes of fewer than eight bits are stored with an offset, so that none is negative."""
    codes, scales = _search(search_blocks.compile(bits=bits), values, 16)
    offset = 1 << (bits - 1) if bits < 8 else 0
    return _blocks_of_32(scales, codes + offset, bits)[: len(values) // 32]


def _q5_1(values: Floats) -> Bytes:
    codes, halves = _search(search_q5_1.compile(), values, 32)
    return _blocks_of_32(halves, codes, 5)[: len(values) // 32]


def _blocks_of_32(halves: Bytes, codes: Bytes, bits: int) -> Bytes:
    """The half-precision numbers; any fifth bits of the codes; then the codes."""
    codes = codes.reshape(-1, 32)
    fifth = [np.packbits(codes >> 4, axis=1, bitorder="little")] if bits == 5 else []
    rest = codes if bits == 8 else _pack(codes, 4, 16)
    return np.hstack([halves.reshape(len(codes), -1), *fifth, rest])


def _k_with_minimum(values: Floats, bits: int) -> Bytes:
    """Two steps; 8 scales and 8 minimums in 12 bytes; for Q5_K the fifth bits; then the codes."""
    codes, halves, counts = _search(search_k.compile(bits=bits), values, 4, 16)
    counts = counts.reshape(-1, 2, 2, 4)  # scale or minimum; early or late group; group
    early, late = counts[:, :, 0].reshape(-1, 8), counts[:, :, 1].reshape(-1, 8)
    fifth = [_pack(codes, 1, 32, skip=4)] if bits == 5 else []
    six_bits = [early | (late >> 4 << 6), _pack(late, 4, 4)]
    return np.hstack([halves, *six_bits, *fifth, _pack(codes, 4, 32)])


def _q6_k(values: Floats) -> Bytes:
    """The offset codes' low four bits, and their high two; 16 scales; their step."""
    codes, half, counts = _search(search_q6_k.compile(), values, 2, 16)
    codes += 32
    return np.hstack([_pack(codes, 4, 64), _pack(codes, 2, 32, skip=4), counts, half])


def _search(kernel: Compiled, values: Floats, *widths: int) -> list[Bytes]:
    """The codes of each span of weights, then the kernel's other results of `widths` bytes."""
    if len(values) % SPAN:
        values = np.pad(values, (0, -len(values) % SPAN))
    spans = len(values) // SPAN
    results = [np.empty((spans, width), np.uint8) for width in (SPAN, *widths)]
    kernel(values, spans, *results)
    return results


def _pack(codes: Bytes, bits: int, stride: int, skip: int = 0) -> Bytes:
    """`bits` of each code, above its lowest `skip`. Codes `stride` apart share a byte."""
    fields = (codes >> skip & (1 << bits) - 1).reshape(len(codes), -1, 8 // bits, stride)
    packed = fields[:, :, 0]
    for field in range(1, 8 // bits):
        packed = packed | fields[:, :, field] << field * bits
    return packed.reshape(len(codes), -1).view(np.uint8)


_ENCODERS: dict[str, Callable[[Floats], Bytes]] = {
    "F32": lambda values: values.view(np.uint8),
    "F16": lambda values: values.astype(np.float16).view(np.uint8),
    "BF16": _bfloat16,
    "Q4_0": partial(_symmetric, bits=4),
    "Q5_0": partial(_symmetric, bits=5),
    "Q5_1": _q5_1,
    "Q8_0": partial(_symmetric, bits=8),
    "Q4_K": partial(_k_with_minimum, bits=4),
    "Q5_K": partial(_k_with_minimum, bits=5),
    "Q6_K": _q6_k,
}
