"""A stored tensor that is read only when asked, and the lazy views that loaders make of it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from forwardpass.arrays import Bytes, Floats
from forwardpass.errors import ModelError
from forwardpass.quant.types import row_bytes, to_float32

# The other types of safetensors, with their sizes: masks, counters and packed blocks. Only `read`
# works on such a tensor, and back ends take none.
PLAIN_TYPES = {"BOOL": 1, "U8": 1, "I8": 1, "I16": 2, "I32": 4, "I64": 8}
_PIECE_BYTES = 1 << 22  # fresh memory is slow to touch; pieces of this size use the same again
_FEW_ROWS = 1 / 16  # of a matrix: reading these one by one beats reading it all


def stored_row_bytes(type_name: str, columns: int) -> int:
    if type_name in PLAIN_TYPES:
        return columns * PLAIN_TYPES[type_name]
    return row_bytes(type_name, columns)


@dataclass(frozen=True)
class Extent:
    """A tensor's `load` that can also give just some of its bytes."""

    read: Callable[[int, int], Bytes]  # from one offset to another
    size: int
    start: int = 0

    def __call__(self) -> Bytes:
        return self.part(0, self.size)

    def part(self, start: int, stop: int) -> Bytes:
        return self.read(self.start + start, self.start + stop)

    def runs(self, starts: Sequence[int], length: int) -> Extent:
        """The `length` bytes at each of `starts`, end to end."""

        def read(start: int, stop: int) -> Bytes:
            parts = []
            for index in range(start // length, -(-stop // length)):
                first, last = max(start - index * length, 0), min(stop - index * length, length)
                parts.append(self.part(starts[index] + first, starts[index] + last))
            return parts[0] if len(parts) == 1 else np.concatenate(parts)

        return Extent(read, len(starts) * length)


@dataclass(frozen=True)
class Origin:
    """A model's files, in the state in which they were opened."""

    name: str
    path: Path  # the first, in full
    stamp: str  # it changes whenever they do


@dataclass(frozen=True, eq=False)
class Tensor:
    """Back ends key their packed copies by identity, so a model makes each Tensor once."""

    name: str
    shape: tuple[int, ...]  # outermost first: a matrix is (outputs, inputs)
    type: str  # as GGUF spells it: "F32", "BF16", "Q4_K", ...
    load: Callable[[], Bytes]  # the stored bytes; each call reads them afresh
    # If it is made from one model's files alone, so that its packed form can be kept.
    origin: Origin | None = field(default=None, kw_only=True)

    @staticmethod
    def of(name: str, values: ArrayLike) -> Tensor:
        array = np.ascontiguousarray(values, dtype=np.float32)
        return Tensor(name, array.shape, "F32", lambda: array.view(np.uint8))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * stored_row_bytes(self.type, self.shape[-1])

    def read(self) -> Bytes:
        """The stored bytes, [*shape[:-1], bytes per row]."""
        return self.load().reshape(*self.shape[:-1], stored_row_bytes(self.type, self.shape[-1]))

    def part(self, start: int, stop: int) -> Bytes:
        """Some of the stored bytes. Where it can, it reads no others."""
        load = self.load
        return load.part(start, stop) if isinstance(load, Extent) else load().ravel()[start:stop]

    def pieces(self, grain: int = 1) -> Iterator[tuple[int, int, Bytes]]:
        """A matrix or a stack, read a little at a time: (expert, first row, [rows, bytes per row]).

        Each piece starts at a multiple of `grain` rows.
        """
        rows, width = self.shape[-2], stored_row_bytes(self.type, self.shape[-1])
        if not isinstance(self.load, Extent):
            stored = self.read()
            for expert, matrix in enumerate(stored if stored.ndim == 3 else [stored]):
                yield expert, 0, matrix
            return
        step = grain * max(1, _PIECE_BYTES // (grain * width))
        for expert in range(math.prod(self.shape[:-2])):
            for first in range(0, rows, step):
                start, count = (expert * rows + first) * width, min(step, rows - first)
                yield expert, first, self.load.part(start, start + count * width).reshape(count, -1)

    def floats(self) -> Floats:
        if self.type in PLAIN_TYPES:
            raise ModelError(
                f"tensor {self.name!r} holds {self.type}, not floats; use a BF16 model"
            )
        return to_float32(self.read(), self.type).reshape(self.shape)

    def map(self, change: Callable[[Floats], ArrayLike], shape: Sequence[int] = ()) -> Tensor:
        """The F32 tensor `change(self.floats())`, of `shape` if that is not this one's."""

        def load() -> Bytes:
            return np.ascontiguousarray(change(self.floats()), dtype=np.float32).view(np.uint8)

        return replace(self, shape=tuple(shape) or self.shape, type="F32", load=load)

    def turned(self) -> Tensor:
        """The transpose of a matrix, or of each in a stack, as float32."""
        *stack, rows, columns = self.shape
        return self.map(lambda values: values.swapaxes(-1, -2), (*stack, columns, rows))

    def columns(self, chosen: slice | Sequence[int]) -> Tensor:
        """Some numbers of a vector (of each expert's, in a stack), as float32."""
        count = len(range(self.shape[-1])[chosen] if isinstance(chosen, slice) else chosen)
        return self.map(lambda values: values[..., chosen], (*self.shape[:-1], count))

    def rows(self, chosen: slice | Sequence[int]) -> Tensor:
        """Some rows of a matrix (of each expert's, in a stack), still in their stored type."""
        every = range(self.shape[-2])
        picked = every[chosen] if isinstance(chosen, slice) else chosen
        shape = (*self.shape[:-2], len(picked), self.shape[-1])
        if isinstance(self.load, Extent) and len(picked):
            width = stored_row_bytes(self.type, self.shape[-1])
            matrices = range(0, self.nbytes, len(every) * width)
            if isinstance(picked, range) and picked.step == 1:
                starts = [matrix + every[picked.start] * width for matrix in matrices]
                return replace(self, shape=shape, load=self.load.runs(starts, len(picked) * width))
            if len(picked) <= _FEW_ROWS * len(every):
                starts = [matrix + every[row] * width for matrix in matrices for row in picked]
                return replace(self, shape=shape, load=self.load.runs(starts, width))
        return replace(self, shape=shape, load=lambda: self.read()[..., chosen, :])
