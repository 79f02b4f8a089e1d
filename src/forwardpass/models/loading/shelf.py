"""A checkpoint's stored tensors, each handed out only in the shape that the model expects."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import filterfalse

import numpy as np

from forwardpass.arrays import Bytes
from forwardpass.checkpoint.tensor import Tensor
from forwardpass.errors import ModelError
from forwardpass.quant.types import FLOAT_TYPES, TYPES

Shape = tuple[int, ...]

_MOST_FAULTS = 1 << 12
_MOST_SHOWN = 5


class Shelf:
    """A tensor that is absent or misshapen gets a stand-in, and `check` refuses the model in the
    end. By then it is known what else the file holds, which is usually the cause.
    """

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        label: str,
        other_spellings: Callable[[str], Iterable[str]] = lambda name: (),  # for messages
    ) -> None:
        self.tensors = tensors
        self.label = label
        self._other_spellings = other_spellings
        self._unused = set(tensors)
        self._discarded: list[str] = []
        self._lacking: list[str] = []
        self._misshapen: list[str] = []  # as messages

    def take(self, name: str, shape: Shape, raw: bool = False) -> Tensor:
        """Weights, or if `raw`, plain bytes. Formats differ in their dimensions of size 1."""
        if name not in self.tensors:
            self._lacking.append(name)
            return self._stand_in(name, shape)
        tensor = self.tensors[name]
        self._unused.discard(name)
        same_rows = tensor.type in FLOAT_TYPES or tensor.shape[-1:] == shape[-1:]
        if not same_rows or squeezed(tensor.shape) != squeezed(shape):
            self._misshapen.append(
                f"{self.label}: the tensor {self.show([name])} has the shape "
                f"{list(tensor.shape)}, but the model's settings call for {list(shape)}; "
                "check its config, or download it again"
            )
            return self._stand_in(name, shape)
        if tensor.type not in (["U8"] if raw else TYPES):
            raise ModelError(
                f"{self.label}: the tensor {name!r} holds {tensor.type}, which is not supported "
                "there; use the model's GGUF or BF16 version"
            )
        return replace(tensor, shape=shape)

    def discard(self, prefix: str) -> None:
        """Lets the tensors whose names start with `prefix` go unused."""
        self._discarded.append(prefix)

    def check(self, other_parts: str = "") -> None:
        """`other_parts` is a pattern for more names that may go unused; by default, all may."""
        discarded = tuple(self._discarded)
        left = [name for name in self._unused if not name.startswith(discarded)]
        if left:  # compiling takes a millisecond of start-up
            left = sorted(filterfalse(re.compile(other_parts).search, left))
        lacks = f"lacks the tensor {self.show(self._lacking)}"
        if self._lacking and left:
            raise ModelError(
                f"{self.label} has the tensor {self.show(left)}, which is not understood, and "
                f"{lacks}; this layout is not supported, so use another conversion of the model"
            )
        if self._lacking:
            raise ModelError(f"{self.label} {lacks}; check its config, or download it again")
        if self._misshapen:
            raise ModelError(self._misshapen[0])
        if left:
            raise ModelError(
                f"{self.label} has the tensor {self.show(left)}, which its architecture "
                "has no place for; check its config, or use a supported variant"
            )

    def _stand_in(self, name: str, shape: Shape) -> Tensor:
        """Settings that are far from the file's would make the rest of the build slow."""
        faults = len(self._lacking) + len(self._misshapen)
        if faults > _MOST_FAULTS or not 0 < math.prod(shape) <= self._size:
            self.check()
        return zeros(name, shape)

    @cached_property
    def _size(self) -> int:
        return sum(tensor.size for tensor in self.tensors.values())

    def show(self, names: Sequence[str]) -> str:
        shown = [repr(name[:100]) for name in names[:_MOST_SHOWN]]
        if names and (others := " or ".join(map(repr, self._other_spellings(names[0][:100])))):
            shown[0] += f" (or {others})"
        more = len(names) - len(shown)
        return ", ".join(shown) + (f" and {more} more" if more else "")


def zeros(name: str, shape: Shape) -> Tensor:
    return Tensor(name, shape, "F32", lambda: np.zeros(shape, np.float32).view(np.uint8))


def squeezed(shape: Shape) -> Shape:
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
    return Tensor(parts[0].name, shape, type_name, load, origin=parts[0].origin)


def stacked(parts: list[Tensor]) -> Tensor:
    """The experts' matrices as one tensor."""
    if len({part.type for part in parts}) > 1:
        parts = [part.map(lambda values: values) for part in parts]
    shape = (len(parts), *parts[0].shape)
    return joined(parts, shape, parts[0].type, lambda: np.stack([part.read() for part in parts]))
