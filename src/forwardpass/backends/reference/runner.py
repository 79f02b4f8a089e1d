"""Runs a model's steps through the NumPy operations."""

from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np

from forwardpass.arrays import Floats
from forwardpass.backends.ops import Forward, Ops
from forwardpass.backends.reference.ops import Array, NumpyOps, Storage
from forwardpass.backends.step import EMPTY_STATE, Capacity, Hook, KVType, Span


class ReferenceRunner:
    def __init__(self, forward: Forward, capacity: Capacity, kv: KVType) -> None:
        self._forward = forward
        self._capacity = capacity
        self._storage = Storage(kv)

    def run(self, spans: Sequence[Span], hooks: Mapping[str, Hook] | None = None) -> Floats:
        self._check(spans)
        ops = NumpyOps(spans, hooks or {}, self._storage)
        with np.errstate(all="ignore"):  # like the kernels: the engine looks for NaN in the logits
            return cast(Array, self._forward(cast(Ops, ops))).data

    def sibling(self, forward: Forward, capacity: Capacity) -> "ReferenceRunner":
        return ReferenceRunner(forward, capacity, self._storage.kv)

    def copy_page(self, pool: int, source: int, target: int) -> None:
        for cache in self._storage.caches:
            if cache.pool == pool:
                cache.copy_page(source, target)

    def close(self) -> None:
        self._storage = Storage(self._storage.kv)

    def _check(self, spans: Sequence[Span]) -> None:
        """Nothing here is reserved ahead, but a step that overruns would harm another back end."""
        capacity = self._capacity
        assert sum(len(span.tokens) for span in spans) <= capacity.rows
        assert sum(span.outputs for span in spans) <= capacity.outputs
        for span in spans:
            assert 0 <= span.outputs <= len(span.tokens) <= capacity.context - span.start
            assert all(0 <= slot < capacity.states for slot in span.states)
            assert EMPTY_STATE not in span.states[1:]
            for table, count in zip(span.pages, capacity.pages, strict=True):
                assert all(0 <= page < count for page in table)
