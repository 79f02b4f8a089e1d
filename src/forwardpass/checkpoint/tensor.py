"""A stored tensor that is read only when asked, and the lazy views that loaders make of it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from forwardpass.arrays import Bytes, Floats
from forwardpass.errors import ModelError
from forwardpass.quant.types import row_bytes, to_float32

# The other types of safetensors, with their sizes: masks, counters and packed blocks. Only `read`
# works on such a tensor, and back ends take none.
PLAIN_TYPES = {"BOOL": 1, "U8": 1, "I8": 1, "I16": 2, "I32": 4, "I64": 8}


def stored_row_bytes(type_name: str, columns: int) -> int:
    if type_name in PLAIN_TYPES:
        return columns * PLAIN_TYPES[type_name]
    return row_bytes(type_name, columns)


def _nothing() -> None:
    pass


@dataclass(frozen=True, eq=False)
class Tensor:
    """Back ends key their packed copies by identity, so a model makes each Tensor once."""

    name: str
    shape: tuple[int, ...]  # outermost first: a matrix is (outputs, inputs)
    type: str  # as GGUF spells it: "F32", "BF16", "Q4_K", ...
    load: Callable[[], Bytes]  # the stored bytes, if possible as a view of the mapped file
    release: Callable[[], None] = _nothing  # gives the mapped pages back; `load` works again after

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

    def rows(self, chosen: slice | Sequence[int]) -> Tensor:
        """Some rows of a matrix (of each expert's, in a stack), still in their stored type."""
        count = len(range(self.shape[-2])[chosen] if isinstance(chosen, slice) else chosen)
        shape = (*self.shape[:-2], count, self.shape[-1])
        return replace(self, shape=shape, load=lambda: self.read()[..., chosen, :])
