"""A model's tensors by GGUF name, whichever format holds them."""

import logging
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from forwardpass.checkpoint.tensor import Tensor
from forwardpass.models.loading.gguf_tensors import OTHER_PARTS
from forwardpass.models.loading.names import Locator, Stored, split_layer
from forwardpass.models.loading.shelf import Shape, Shelf, moved
from forwardpass.models.loading.translation import Translation

log = logging.getLogger("forwardpass")

Permutation = Callable[[int], list[int]]  # of that many indexes; made once the shape is checked
Locate = Callable[[Collection[str]], Locator]  # a family's names, among these of safetensors


@dataclass(frozen=True)
class Order:
    """The two formats order this tensor differently: `format`'s has to be permuted for use."""

    format: Literal["gguf", "safetensors"]
    rows: Permutation | None = None
    columns: Permutation | None = None

    def apply(self, tensor: Tensor) -> Tensor:
        rows, columns = (self.rows, self.columns) if len(tensor.shape) > 1 else (None, self.rows)
        if rows:
            tensor = tensor.rows(rows(tensor.shape[-2]))
        if columns:
            chosen = columns(tensor.shape[-1])
            tensor = moved(tensor, lambda numbers: numbers.take(chosen, axis=-1), tensor.shape)
        return tensor

    def inverse(self) -> "Order":
        def back(forth: Permutation | None) -> Permutation | None:
            return None if forth is None else lambda count: np.argsort(forth(count)).tolist()

        return replace(self, rows=back(self.rows), columns=back(self.columns))


def finder(
    locate: Locate, format: str, stored: Collection[str]
) -> tuple[Callable[[str], Stored | None], str]:
    """How to find a GGUF name among `stored`, and a pattern for those that are of no use."""
    if format == "gguf":
        return Stored, OTHER_PARTS
    locator = locate(stored)
    return locator.find, locator.other_parts


class Weights:
    def __init__(self, shelf: Shelf, locate: Locate, translation: Translation | None) -> None:
        self.in_gguf_form: dict[str, Tensor] = {}  # all that has been taken
        self.discarded: list[str] = []
        self._format = "safetensors" if translation else "gguf"
        self.translation = translation
        self._computed = translation.computed if translation else {}
        self._shelf = shelf
        self._first_layers: dict[str, dict[bool, str]] = {}  # with and without an optional tensor
        self._find, self._other_parts = finder(locate, self._format, shelf.tensors)
        if translation and translation.head_layers:
            locator = locate(shelf.tensors)
            for extra in range(translation.head_layers):
                shelf.discard(locator.layer(translation.layers + extra))

    def has(self, name: str) -> bool:
        """Whether the model has an optional tensor. Of safetensors, the config decides."""
        if self.translation is None or name == "output.weight":
            stored = self._find(name)
            if stored and stored.name in self._shelf.tensors:
                return True
        if self.translation is None:
            return False
        names = {name, split_layer(name)[1]}
        return name in self._computed or bool(names & self.translation.promised)

    def has_in_all(self, name: str) -> bool:
        """`has`, for a tensor that the layers which ask should all have, or all lack."""
        present = self.has(name)
        self._first_layers.setdefault(split_layer(name)[1], {}).setdefault(present, name)
        return present

    def stored_rows(self, name: str) -> int:
        """1 if it is absent, which taking it will report."""
        tensor = self._shelf.tensors.get(self._stored(name).name)
        return math.prod(tensor.shape[:1]) if tensor else 1

    def stored_size(self, name: str) -> int:
        tensor = self._shelf.tensors.get(self._stored(name).name)
        return tensor.size if tensor else 0

    def take(self, name: str, shape: Shape, order: Order | None = None) -> Tensor:
        if name in self._computed:
            tensor = self._computed[name]
        else:
            stored = self._stored(name)
            tensor = stored.read(self._shelf, stored.name, shape)
        ready = order.apply(tensor) if order and order.format == self._format else tensor
        if order and self._format != "gguf":
            tensor = order.inverse().apply(tensor) if order.format == "gguf" else ready
        self.in_gguf_form[name] = tensor
        return ready

    def discard(self, start: str) -> None:
        """Lets the tensors of a module or a layer go unused."""
        if stored := self._find(f"{start}.weight"):
            self._shelf.discard(stored.name.removesuffix("weight"))
        self.discarded.append(start)

    def check_all_used(self) -> None:
        self._shelf.check(self._other_parts)
        for first in self._first_layers.values():
            if len(first) > 1:
                message = "%s has %r but not %s; if that was lost, its answers will be wrong"
                log.warning(
                    message, self._shelf.label, first[True], self._shelf.show([first[False]])
                )

    def _stored(self, name: str) -> Stored:
        stored = self._find(name)
        assert stored, f"the family's names lack {name}"
        return stored
