"""A checkpoint's stored tensors, each handed out only in the shape that the model expects."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from forwardpass.arrays import Bytes
from forwardpass.checkpoint.tensor import Tensor
from forwardpass.errors import ModelError
from forwardpass.quant.types import FLOAT_TYPES, TYPES

Shape = tuple[int, ...]


class Shelf:
    def __init__(self, tensors: Mapping[str, Tensor], label: str) -> None:
        self.tensors = tensors
        self.label = label
        self._unused = set(tensors)
        self._discarded: list[str] = []

    def peek(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise ModelError(
                f"{self.label} lacks the tensor {name!r}; check its config, or download it again"
            )
        return self.tensors[name]

    def take(self, name: str, shape: Shape, raw: bool = False) -> Tensor:
        """Weights, or if `raw`, plain bytes. Formats differ in their dimensions of size 1."""
        tensor = self.peek(name)
        same_rows = tensor.type in FLOAT_TYPES or tensor.shape[-1:] == shape[-1:]
        if not same_rows or _squeezed(tensor.shape) != _squeezed(shape):
            raise ModelError(
                f"{self.label}: the tensor {name!r} has the shape {list(tensor.shape)}, but the "
                f"model's settings call for {list(shape)}; check its config, or download it again"
            )
        if tensor.type not in (["U8"] if raw else TYPES):
            raise ModelError(
                f"{self.label}: the tensor {name!r} holds {tensor.type}, which is not supported "
                "there; use the model's GGUF or BF16 version"
            )
        self._unused.discard(name)
        return replace(tensor, shape=shape)

    def discard(self, prefix: str) -> None:
        """Lets the tensors whose names start with `prefix` go unused."""
        self._discarded.append(prefix)

    def check_all_used(self, other_parts: str) -> None:
        """`other_parts` is a pattern for more names that may go unused."""
        discarded, is_other = tuple(self._discarded), re.compile(other_parts).search
        if left := [n for n in self._unused if not (n.startswith(discarded) or is_other(n))]:
            more = f" and {len(left) - 1} more" if len(left) > 1 else ""
            raise ModelError(
                f"{self.label} has the tensor {min(left)!r}{more}, which its architecture "
                "has no place for; check its config, or use a supported variant"
            )


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def moved(tensor: Tensor, move: Callable[[Bytes], Bytes], shape: Shape) -> Tensor:
    """Rearranges the numbers of a float tensor without converting them."""
    assert tensor.type in FLOAT_TYPES
    number = np.dtype(f"u{TYPES[tensor.type].block_bytes}")

    def load() -> Bytes:
        return np.ascontiguousarray(move(tensor.read().view(number))).view(np.uint8)

    return replace(tensor, shape=shape, load=load)


def joined(parts: list[Tensor], shape: Shape, type_name: str, load: Callable[[], Bytes]) -> Tensor:
    """One tensor that `load` makes from several."""

    def release() -> None:
        for part in parts:
            part.release()

    return Tensor(parts[0].name, shape, type_name, load, release)
