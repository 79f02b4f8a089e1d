"""This engine as a contender: whole requests, with no drafts and no prefix cache."""

import random
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from forwardpass.bench.calls import complete
from forwardpass.bench.contender import Setting, Work, in_passes
from forwardpass.bench.cost import Cost
from forwardpass.bench.figures import OURS
from forwardpass.errors import ContextError
from forwardpass.llm.service import Service


class Ours:
    name = OURS
    settings: Sequence[Setting] = ({},)

    def __init__(self, settings: dict[str, Any]) -> None:
        self._service = service = Service(**settings, draft=None, prefix_cache=False)
        self._runner = service.engine.model.runner
        self.backend = service.engine.model.backend
        self._ids = range(service.known_tokens)
        self._random = random.Random(0)
        self.cost = Cost.of(service.model.forward, settings["kv"])
        self.overheads: dict[tuple[str, str], list[float]] = defaultdict(list)  # by name and unit

    def rates(self, setting: Setting, works: Sequence[Work]) -> list[float]:
        return in_passes(works, self._pass)

    def _pass(self, prompt: int, decoded: int) -> tuple[float, float]:
        """The rates of prefill and decode. Sampling and detokenizing are on the clock."""
        tokens = self._random.choices(self._ids, k=max(prompt, 1))
        if (needed := len(tokens) + decoded + 1) > (context := self._service.context):
            raise ContextError(
                f"the benchmark needs a context of {needed} tokens and has {context}: "
                "lower --prefill or --decode"
            )
        (native, dispatches), start = self._counters(), time.perf_counter()
        completion = complete(
            self._service, tokens, max_tokens=decoded + 1, temperature=0, ignore_eos=True
        )
        seconds = time.perf_counter() - start
        native_now, dispatches_now = self._counters()
        if not prompt and dispatches_now:
            host, steps = seconds - (native_now - native), decoded + 1
            self.overheads["dispatches", "per step"].append((dispatches_now - dispatches) / steps)
            self.overheads["the host's time", "ms per step"].append(1000 * host / steps)
        elif not prompt and native_now:
            share = 1 - (native_now - native) / seconds
            self.overheads["Python's share of decode", "%"].append(100 * share)
        return prompt / completion.timings.time_to_first_token, completion.timings.tokens_per_second

    def _counters(self) -> tuple[float, int]:
        """Seconds in the CPU's kernels or waiting for the GPU's, and the GPU's dispatches."""
        return getattr(self._runner, "native_seconds", 0.0), getattr(self._runner, "dispatches", 0)

    def close(self) -> None:
        self._service.close()
