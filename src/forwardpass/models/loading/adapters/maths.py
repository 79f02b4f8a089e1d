"""Tensors that an adapter implies but doesn't store. Each is worked out when first read."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from forwardpass.arrays import Bytes, Floats
from forwardpass.checkpoint.adapter import LowRank, TokenRows
from forwardpass.checkpoint.tensor import Extent, Tensor
from forwardpass.models.loading.shelf import Shape
from forwardpass.quant.types import to_float32


def dora_stretch(update: LowRank, weight: Tensor, factor: Tensor | None, table: bool) -> Tensor:
    """What brings each output's weights in `weight + up @ down` to the length that DoRA learned."""
    lengths = update.lengths
    assert lengths

    @cache
    def stretch() -> Floats:
        left, right = update.up.floats(), update.down.floats()
        if table:  # its outputs are its columns
            left, right = right, left.T
        left, right = (m.reshape(-1, *m.shape[-2:]) for m in (left, right))
        factors = factor.floats().ravel() if factor else np.ones(len(left), np.float32)
        squares = np.zeros((len(left), lengths.shape[-1]))
        for expert, first, stored in weight.pieces():
            rows = slice(first, first + len(stored))
            merged = to_float32(stored, weight.type) * factors[expert]
            merged += left[expert, rows] @ right[expert]
            squares[expert, slice(None) if table else rows] += (merged**2).sum(0 if table else 1)
        with np.errstate(all="ignore"):  # NaN marks an expert that is not adapted
            ratio = lengths.floats() / np.sqrt(squares).reshape(lengths.shape)
        return np.nan_to_num(ratio, nan=1, posinf=1, neginf=1).astype(np.float32)

    return _lazy(lengths.name, lengths.shape, stretch)


def stacked_factors(experts: Sequence[LowRank | None]) -> LowRank:
    """Experts may differ in rank, or not be adapted at all. Zeros fill those gaps."""

    def stack(part: Callable[[LowRank], Tensor | None], fill: float = 0) -> Tensor | None:
        found = {i: tensor for i, each in enumerate(experts) if each and (tensor := part(each))}
        if not found:
            return None
        shape = (len(experts), *map(max, zip(*(t.shape for t in found.values()), strict=True)))

        def values() -> Floats:
            result = np.full(shape, fill, np.float32)
            for expert, tensor in found.items():
                result[expert][tuple(slice(size) for size in tensor.shape)] = tensor.floats()
            return result

        return _lazy(found[min(found)].name, shape, values)

    down, up = stack(lambda each: each.down), stack(lambda each: each.up)
    assert down and up
    return LowRank(down, up, stack(lambda each: each.bias), stack(lambda e: e.lengths, np.nan))


def as_factors(tokens: TokenRows, table: Tensor, factor: Tensor | None) -> tuple[Tensor, Tensor]:
    """`picks` [vocabulary, ids] and `changes` [ids, width]: adding their product puts the trained
    rows in the table's place, with no second copy of it.
    """
    shape = (table.shape[0], len(tokens.ids))

    def picks() -> Bytes:
        ones = np.zeros(shape, np.float16)
        ones[tokens.ids, range(len(tokens.ids))] = 1
        return ones.view(np.uint8)

    changes = tokens.rows.map(lambda rows: rows - _values(table.rows(tokens.ids), factor))
    return Tensor(changes.name, shape, "F16", picks), changes


def with_rows(tokens: TokenRows, table: Tensor, factor: Tensor | None) -> Tensor:
    def values() -> Floats:
        copy = _values(table, factor)
        copy[tokens.ids] = tokens.rows.floats()
        return copy

    return _lazy(tokens.rows.name, table.shape, values)


def padded(tensor: Tensor, rows: int) -> Tensor:
    """With zeros after its last row, or a vector's last number. Zero bytes are 0 in every type."""
    if tensor.shape[0] == rows:
        return tensor
    if len(tensor.shape) == 1:
        return tensor.map(lambda values: np.pad(values, (0, rows - len(values))), (rows,))
    size = tensor.nbytes

    def read(start: int, stop: int) -> Bytes:
        own = tensor.part(min(start, size), min(stop, size))
        return np.pad(own, (0, stop - start - len(own)))

    whole = Extent(read, size // tensor.shape[0] * rows)
    in_pieces = isinstance(tensor.load, Extent)
    shape = (rows, tensor.shape[1])
    load_all = whole if in_pieces else lambda: whole()
    return Tensor(tensor.name, shape, tensor.type, load_all, origin=tensor.origin)


def is_copy(head: Tensor, embedding: Tensor) -> bool:
    """Some files store a tied head all the same, perhaps quantized in another way."""
    sample = range(0, head.shape[0], max(1, head.shape[0] // 16))
    ours, theirs = (table.rows(sample).floats() for table in (head, embedding))
    rounding = 0 if head.type == embedding.type else 0.15
    return bool(np.linalg.norm(ours - theirs) <= rounding * np.linalg.norm(ours))


def _values(matrix: Tensor, factor: Tensor | None) -> Floats:
    return matrix.floats() * (factor.floats() if factor else 1)


def _lazy(name: str, shape: Shape, values: Callable[[], Floats]) -> Tensor:
    return Tensor(name, shape, "F32", lambda: values().view(np.uint8))
