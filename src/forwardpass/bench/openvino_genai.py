"""OpenVINO GenAI as a peer. It lives in a process of its own, loaded and idle between runs."""

import functools
import importlib.util
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from forwardpass.bench.contender import Setting, Work, combinations, in_passes
from forwardpass.bench.processes import OwnProcess
from forwardpass.errors import ForwardPassError

NAME = "openvino-genai"
SWITCHES = {"pa": (1, 0)}  # paged attention


class OpenVinoGenAi:
    def __init__(self, name: str, model: Path, threads: int, fixed: Setting) -> None:
        if importlib.util.find_spec("openvino_genai") is None:
            raise ForwardPassError(f"the peer {NAME} is not installed: pip install {NAME}")
        self.name, self.settings = name, combinations(SWITCHES, fixed, NAME)
        self._model, self._threads = model, threads
        self._process = OwnProcess(NAME)

    def rates(self, setting: Setting, works: Sequence[Work]) -> list[float]:
        loading = (str(self._model), self._threads, setting["pa"])
        return self._process.call(_rates, loading, works)

    def close(self) -> None:
        self._process.close()


# The rest runs in the peer's process.


@functools.cache
def _load(path: str, threads: int, paged: int) -> tuple[Any, int]:
    """The pipeline, and the size of its vocabulary."""
    import openvino_genai

    attention = "PA" if paged else "SDPA"
    pipeline = openvino_genai.LLMPipeline(
        path, "CPU", INFERENCE_NUM_THREADS=threads, ATTENTION_BACKEND=attention
    )
    tokens = len(pipeline.get_tokenizer().get_vocab())
    _pass(pipeline, tokens, 64, 1)  # compiles, and pages the weights in
    return pipeline, tokens


def _rates(loading: tuple[Any, ...], works: Sequence[Work]) -> list[float]:
    return in_passes(works, functools.partial(_pass, *_load(*loading)))


def _pass(pipeline: Any, tokens: int, prompt: int, decoded: int) -> tuple[float, float]:
    """The rates of prefill and decode, by its own clock. Fresh ids defeat its prefix cache."""
    import openvino

    ids = openvino.Tensor(np.array([random.choices(range(tokens), k=max(prompt, 1))], np.int64))
    result = pipeline.generate(ids, max_new_tokens=decoded + 1, ignore_eos=True, do_sample=False)
    metrics = result.perf_metrics  # in milliseconds
    return 1000 * prompt / metrics.get_ttft().mean, decoded and 1000 / metrics.get_tpot().mean
