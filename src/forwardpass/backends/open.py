"""Picks a back end by name."""

from collections.abc import Iterable

from forwardpass.backends.ops import Forward
from forwardpass.backends.step import Capacity, KVType, Runner
from forwardpass.checkpoint.tensor import Tensor
from forwardpass.errors import RequestError
from forwardpass.host import default_threads


def open_runner(
    backend: str, forward: Forward, capacity: Capacity, *, kv: KVType, threads: int | None = None
) -> Runner:
    if backend == "reference":
        from forwardpass.backends.reference import ReferenceRunner

        return ReferenceRunner(forward, capacity, kv)
    if backend == "cpu":
        from forwardpass.backends.cpu.runner import CpuRunner

        return CpuRunner(forward, capacity, kv, threads or default_threads())
    raise RequestError(f"Unknown backend {backend!r}; use 'cpu' or 'reference'.", "backend")


def weight_bytes(backend: str, weights: Iterable[Tensor]) -> int:
    """The memory that the weights take once the back end has loaded them."""
    if backend == "reference":
        return sum(4 * tensor.size for tensor in weights)  # it keeps them as float32
    from forwardpass.backends.cpu.weights import loaded_bytes
    from forwardpass.jit.isa import host_isa

    isa = host_isa()
    return sum(loaded_bytes(tensor, isa) for tensor in weights)
