"""What looking inside costs: a trace of every tap at every position, against plain prefill."""

import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from forwardpass.bench.figures import Figure
from forwardpass.llm.facade import LLM, service_of

TOKENS = 128


def measure(settings: dict[str, Any], runs: int) -> Iterable[Figure]:
    plain: dict[str, Any] = {**settings, "draft": None, "prefix_cache": False}
    with LLM(**plain) as llm:
        ids = np.random.default_rng(0).integers(service_of(llm).known_tokens, size=TOKENS).tolist()
        trace = llm.trace(ids)
        cases: dict[str, Callable[[], object]] = {
            f"prefill of {TOKENS} tokens": lambda: llm.generate(ids, max_tokens=1),
            "their full trace": lambda: llm.trace(ids),
            "the logit lens at one position": lambda: llm.logit_lens(trace),
        }
        rounds = [[_milliseconds(case) for case in cases.values()] for _ in range(1 + runs)][1:]
    for name, samples in zip(cases, zip(*rounds, strict=True), strict=True):
        yield Figure(name, "ms", samples)
    yield Figure("trace over prefill", "×", [traced / prefill for prefill, traced, _ in rounds])
    yield Figure("size of the trace", "MB", [sum(array.nbytes for array in trace.values()) / 1e6])


def _milliseconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - start)
