"""Picks a back end by name."""

from forwardpass.backends.ops import Forward
from forwardpass.backends.step import Capacity, KVType, Runner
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
