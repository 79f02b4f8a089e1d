"""llama-cpp-python as a peer. It lives in a process of its own, loaded and idle between runs."""

import atexit
import functools
import importlib.util
import random
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from forwardpass.bench.contender import Setting, Work, combinations, in_passes
from forwardpass.bench.processes import OwnProcess
from forwardpass.errors import ForwardPassError

NAME = "llama-cpp-python"
SWITCHES = {"fa": (1, 0), "repack": (1,)}  # flash attention; the repacking of weights at load

_FIRST_TOKEN = """
import sys, llama_cpp
path, threads, prompt = sys.argv[1], int(sys.argv[2]), sys.argv[3]
model = llama_cpp.Llama(path, n_threads=threads, n_threads_batch=threads, verbose=False)
print(model(prompt, max_tokens=1, temperature=0)["choices"][0]["text"], flush=True)
"""


class LlamaCppPython:
    def __init__(self, name: str, model: Path, threads: int, context: int, fixed: Setting) -> None:
        if importlib.util.find_spec("llama_cpp") is None:
            raise ForwardPassError(f"the peer {NAME} is not installed: pip install {NAME}")
        self.name = name
        self.settings = combinations(SWITCHES, fixed, NAME)
        self._model, self._threads, self._context = model, threads, context
        self._process = OwnProcess(NAME)

    def rates(self, setting: Setting, works: Sequence[Work]) -> list[float]:
        loading = (str(self._model), self._threads, self._context, setting["fa"], setting["repack"])
        return self._process.call(_rates, loading, works)

    def first_token_command(self, prompt: str) -> list[str]:
        return [sys.executable, "-c", _FIRST_TOKEN, str(self._model), str(self._threads), prompt]

    def close(self) -> None:
        self._process.close()


# The rest runs in the peer's process.


def open_llama(path: str, threads: int, **options: Any) -> Any:
    import llama_cpp

    model = llama_cpp.Llama(
        path, n_threads=threads, n_threads_batch=threads, verbose=False, **options
    )
    # Its destructor would run too late: freeing a tower takes files that Python has closed by then.
    atexit.register(model.close)
    return model


@functools.cache
def load(path: str, threads: int, context: int, flash_attention: int, repack: int) -> Any:
    import llama_cpp

    # `Llama` has no argument for repacking, so it gets other defaults.
    defaults = llama_cpp.llama_model_default_params()
    defaults.use_extra_bufts = bool(repack)
    with mock.patch.object(llama_cpp.llama_cpp, "llama_model_default_params", lambda: defaults):
        model = open_llama(path, threads, n_ctx=context, flash_attn=bool(flash_attention))
    _pass(model, min(8, context - 1), 1)  # pages the weights in
    return model


def _rates(loading: tuple[Any, ...], works: Sequence[Work]) -> list[float]:
    return in_passes(works, functools.partial(_pass, load(*loading)))


def _pass(model: Any, prompt: int, decoded: int) -> tuple[float, float]:
    """The rates of prefill and decode. As in llama-bench, no sampling is on the clock."""
    tokens = random.Random(0).choices(range(model.n_vocab()), k=prompt + decoded)
    model.reset()
    start = time.perf_counter()
    model.eval(tokens[:prompt])
    middle = time.perf_counter()
    for token in tokens[prompt:]:
        model.eval([token])
    end = time.perf_counter()
    return prompt / (middle - start), decoded / max(end - middle, 1e-9)
