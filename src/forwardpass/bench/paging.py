"""Decode of a mixture that is held to `--memory`, by default half its size, against llama.cpp's.

The cap covers the process's private memory, and the system's cache of its weights. It is not the
kernel that enforces it, as that takes root. This engine keeps to it by itself, and gives up pages
as it does on a machine that small. llama-cpp-python is brought back to it after each token, off the
clock, by dropping experts alone. That is kinder to it than a kernel would be.
"""

import ctypes
import importlib.util
import mmap
import os
import random
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import psutil

from forwardpass.backends.cpu.mapped import cache, pager
from forwardpass.bench import llama_cpp_python
from forwardpass.bench.calls import load, prepare
from forwardpass.bench.figures import Figure
from forwardpass.bench.processes import OwnProcess
from forwardpass.checkpoint.open import open_checkpoint
from forwardpass.checkpoint.tensor import Extent
from forwardpass.errors import RequestError

CONTEXT, WARMING, TOKENS = 512, 24, 32

Run = tuple[float, float, float]  # tokens per second, MB read per token, the most MiB held


def measure(settings: dict[str, Any], runs: int) -> Iterator[Figure]:
    checkpoint = open_checkpoint(settings["model"])
    is_mixture = any("_exps." in name for name in checkpoint.tensors)
    if sys.platform != "linux" or not is_mixture or settings["quant"] or checkpoint.files[1:]:
        raise RequestError("this suite takes Linux, and a mixture of experts in one GGUF file")
    cap = settings["memory"] or checkpoint.path.stat().st_size // 2
    settings = settings | {"memory": cap, "context": settings["context"] or CONTEXT}
    engines = {"forwardpass": _ours}
    if importlib.util.find_spec("llama_cpp"):
        engines[llama_cpp_python.NAME] = _peer
    rounds = []
    for _ in range(runs):
        results = {}
        for name, run in engines.items():
            with closing(OwnProcess(name)) as process:
                results[name] = process.call(run, settings, checkpoint.path)
        rounds.append(results)
    yield Figure("cap", "MiB", [cap / 2**20])
    for name in engines:
        rates, read, held = zip(*(results[name] for results in rounds), strict=True)
        yield Figure(f"decode of {name}", "tokens/s", rates)
        yield Figure("  read from the disk", "MB a token", read)
        yield Figure("  most held between tokens", "MiB", held)


# The rest runs in a process for each engine. Both decode the same random tokens, since a model with
# random weights that chose its own would soon repeat one, and need no other experts.


def _ours(settings: dict[str, Any], path: Path) -> Run:
    load(settings, draft=None).close()  # packs
    file = cache.entries()[-1].file("bin")
    _drop(file)
    with mock.patch.object(pager, "available_memory", lambda: 0):
        service = load(settings, draft=None)
    tokens, meter = _tokens(service.known_tokens), _Meter(file)
    for count in range(1, len(tokens) + 1):
        request = prepare(service, tokens[:count], max_tokens=1, temperature=0)
        meter.time(service.complete_all, [request])  # the prefix cache has all but the last
        meter.note_memory()
    return meter.result()


def _peer(settings: dict[str, Any], path: Path) -> Run:
    # Repacking would copy the experts into private memory, beyond any such cap.
    model = llama_cpp_python.load(str(path), settings["threads"], settings["context"], 1, 0)
    experts, meter, chance = _experts(path), _Meter(path), random.Random(0)
    address = _address_of(path)
    _drop(path, address)
    model.reset()
    for token in _tokens(model.n_vocab()):
        meter.time(model.eval, [token])
        while (excess := meter.held() - settings["memory"]) > 0:
            cached = np.cumsum([0, *_cached_pages(path)])
            shares = {e: (cached[e.stop] - cached[e.start]) / len(e) for e in experts}
            # First what was only read ahead. The experts are all equally busy.
            idlest = sorted(filter(shares.get, experts), key=lambda e: (shares[e], chance.random()))
            for expert in idlest:
                _drop(path, address, expert)
                if (excess := excess - shares[expert] * len(expert) * mmap.PAGESIZE) <= 0:
                    break
            if _cached_pages(path).sum() >= cached[-1]:
                break  # the figure of what it held will show it
        meter.note_memory()
    return meter.result()


def _tokens(vocabulary: int) -> list[int]:
    return random.Random(0).choices(range(vocabulary - 1), k=WARMING + TOKENS)


class _Meter:
    def __init__(self, file: Path) -> None:
        self._file, self._process = file, psutil.Process()
        self._steps: list[tuple[float, int]] = []  # seconds, and bytes read
        self._held: list[int] = []

    def time(self, step: Any, *arguments: object) -> None:
        read, started = self._process.io_counters().read_bytes, time.perf_counter()
        step(*arguments)
        seconds = time.perf_counter() - started
        self._steps.append((seconds, self._process.io_counters().read_bytes - read))

    def held(self) -> int:
        memory = self._process.memory_info()
        return int(memory.rss - memory.shared + mmap.PAGESIZE * _cached_pages(self._file).sum())

    def note_memory(self) -> None:
        self._held.append(self.held())

    def result(self) -> Run:
        seconds, read = np.mean(self._steps[WARMING:], axis=0)
        return 1 / seconds, read / 1e6, max(self._held) / 2**20


def _experts(path: Path) -> list[range]:
    """The pages of each expert's matrices."""
    found = []
    for name, tensor in open_checkpoint(path).tensors.items():
        if "_exps." in name and len(tensor.shape) == 3 and isinstance(tensor.load, Extent):
            start, size = tensor.load.start, tensor.nbytes // tensor.shape[0]
            for first in range(start, start + tensor.nbytes, size):
                found.append(range(first // mmap.PAGESIZE, (first + size) // mmap.PAGESIZE))
    return [pages for pages in found if pages]


def _address_of(path: Path) -> int:
    """Where this process has the file's first byte, mapped or not."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    span, _, offset, *_ = next(line for line in lines if line.endswith(str(path.resolve()))).split()
    return int(span.partition("-")[0], 16) - int(offset, 16)


def _cached_pages(path: Path) -> np.ndarray:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapping:
        pages = np.zeros(-(-len(mapping) // mmap.PAGESIZE), np.uint8)
        start = ctypes.c_void_p(np.frombuffer(mapping, np.uint8).ctypes.data)
        ctypes.CDLL(None).mincore(start, ctypes.c_size_t(len(mapping)), pages.ctypes)
    return pages & 1


def _drop(path: Path, address: int = 0, pages: range | None = None) -> None:
    """From this process's mapping at `address`, and from the system's cache."""
    pages = pages or range(path.stat().st_size // mmap.PAGESIZE)
    start, size = pages.start * mmap.PAGESIZE, len(pages) * mmap.PAGESIZE
    if address:
        first = ctypes.c_void_p(address + start)
        ctypes.CDLL(None).madvise(first, ctypes.c_size_t(size), mmap.MADV_DONTNEED)
    with path.open("rb") as file:
        if not pages.start:
            os.fsync(file.fileno())  # or pages that are not yet written would stay
        os.posix_fadvise(file.fileno(), start, size, os.POSIX_FADV_DONTNEED)
