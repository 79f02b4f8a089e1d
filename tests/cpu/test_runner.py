"""Whole models on the CPU back end: the same bits however a step is put together."""

import threading
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np
import passes
import pytest
import tiny
from kernel_rig import multiply, random_matrix

from forwardpass.backends.cpu.runner import CpuRunner
from forwardpass.backends.graph import survey
from forwardpass.backends.step import SLOTS, Capacity
from forwardpass.checkpoint.open import open_checkpoint
from forwardpass.convert.cache import quantized
from forwardpass.errors import EngineError

IDS = np.random.default_rng(0).integers(0, 256, 140).tolist()
PAGES = 3


@contextmanager
def opened(model, kv="f16", threads=1, **options):
    pools = len(survey(model.forward, kv).layout.pools)
    capacity = Capacity(len(IDS), (3 * PAGES,) * pools, 4, 300, 300)
    with closing(CpuRunner(model.forward, capacity, kv, threads, **options)) as runner:
        yield passes.Sequences(runner, pools, PAGES)


@pytest.mark.parametrize(
    ("family", "quant", "kv"),
    [
        ("llama", None, "f16"),
        ("qwen3", "q8_0", "q8_0"),
        ("qwen3-moe", "q4_0", "f16"),
        ("qwen35", "q8_0", "f32"),
        ("gemma4", None, "f16"),
        ("gpt-oss", None, "f16"),
    ],
)
def test_logits_have_the_same_bits_in_prefill_and_decode_for_any_threads_and_fusion(
    family, quant, kv
):
    checkpoint = open_checkpoint(tiny.path(family))
    model = passes.load(quantized(checkpoint, quant) if quant else checkpoint)
    results = set()
    for threads, fuse, chunk in [(1, True, 140), (1, False, 140), (2, True, 1), (3, False, 33)]:
        with opened(model, kv, threads, fuse=fuse) as run:
            steps = [run.run([run.span(IDS[i : i + chunk], i)]) for i in range(0, 140, chunk)]
        results.add(np.concatenate(steps).tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("family", ["mistral", "qwen3-moe", "lfm2"])
def test_other_rows_and_stale_memory_change_nothing(family):
    model = passes.load(tiny.path(family))
    with opened(model) as run:
        alone = run.run([run.span(IDS)])
    with opened(model, threads=2) as run:
        pools = run.runner._open().state.pools
        for number, pool in pools.items():
            pool[1 if number == SLOTS else 0 :] = 0xFF  # NaN everywhere but in the empty state
        quiet = replace(run.span(IDS[::-1][:70], sequence=1), outputs=0)
        first = run.run([quiet, replace(run.span(IDS[:100]), outputs=2)])
        second = run.run([run.span(IDS[100:], 100), run.span([7], 70, sequence=1)])
    assert np.concatenate([first, second[:-1]]).tobytes() == alone[98:].tobytes()


@pytest.mark.parametrize("family", ["gemma4", "gpt-oss", "qwen35"])
def test_taps_show_what_the_reference_computes_and_change_no_logit(family):
    model = passes.load(tiny.path(family))
    names = survey(model.forward, "f32").taps
    seen = {}
    for backend in ("reference", "cpu"):
        values = seen[backend] = {}
        hooks = {n: lambda x, n=n, values=values: values.update({n: x.copy()}) for n in names}
        logits = passes.logits(model, IDS[:70], hooks=hooks, backend=backend)
    assert logits.tobytes() == passes.logits(model, IDS[:70], backend="cpu").tobytes()
    assert seen["cpu"].keys() == names.keys()
    for name, expected in seen["reference"].items():
        error = np.linalg.norm(seen["cpu"][name] - expected) / np.linalg.norm(expected)
        assert error < 0.05, name  # a CPU with bfloat16 products rounds their inputs


@pytest.mark.parametrize(
    "change",
    [
        {"tokens": [tiny.VOCAB_SIZE]},
        {"tokens": [-1]},
        {"tokens": []},
        {"start": len(IDS)},
        {"outputs": 2},
        {"pages": [[3 * PAGES]]},
        {"pages": [[]]},
        {"states": [0, 4]},
        {"states": [0, 0]},
    ],
    ids=str,
)
def test_a_bad_span_never_reaches_a_kernel(change):
    with opened(passes.load(tiny.path("lfm2"))) as run:
        good = run.run([run.span([5])])
        with pytest.raises(ValueError):
            run.run([replace(run.span([5]), **change)])
        assert np.array_equal(run.run([run.span([5])]), good)


def test_closing_ends_the_threads():
    before = set(threading.enumerate())
    with opened(passes.load(tiny.path("llama")), threads=3) as run:
        run.run([run.span([5])])
        workers = set(threading.enumerate()) - before
    assert len(workers) == 2
    for worker in workers:
        worker.join(30)
        assert not worker.is_alive()
    with pytest.raises(EngineError, match="closed"):
        run.run([run.span([5])])


@pytest.mark.parametrize("threads", [2, 3, 5, 9])
def test_queues_of_rows_lose_no_item_and_change_no_bit(threads):
    weight = random_matrix("Q8_0", 160, 64)
    x = np.random.default_rng(threads).normal(size=(700, 64))
    alone = multiply(x, weight)
    for chunk in (17, 33, 125, 250):
        assert np.array_equal(multiply(x, weight, threads=threads, chunk=chunk), alone)
