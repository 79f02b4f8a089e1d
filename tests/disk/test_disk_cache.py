"""`disk_cache=`: a later process gets the same bits, whatever the files do."""

import errno
import os
import random
import shutil
import subprocess
import threading
import tracemalloc
from dataclasses import replace
from pathlib import Path
from unittest import mock

import disks
import gpus
import numpy as np
import pytest
import tiny
from commands import command_line, invoke
from engine_fakes import LAYOUTS, answer, assert_idle, fake_engine, fake_model, some_tokens
from model_cases import IDS, write_adapter
from tiny_families import TRAINED

from forwardpass import LLM
from forwardpass.engine.engine import Engine
from forwardpass.engine.kv import disk_cache, identity, page_files
from forwardpass.engine.kv.disk_cache import DiskCache, DiskSettings
from forwardpass.errors import RequestError
from forwardpass.jit.isa import supported_isas

PROMPT = some_tokens(200)


def on_disk(folder, kind="everything", limit=1 << 30, **sizes):
    model, settings = fake_model(kind, **sizes), DiskSettings(folder, limit, {"a": "1", "b": "2"})
    return Engine(replace(model, disk=DiskCache(settings, "0" * 32, model.runner, model.layout)))


def ask(folder, prompt=PROMPT, kind="everything", **sizes):
    """As a new process. Checks the bits, and gives the number of tokens that it found."""
    engine = on_disk(folder, kind, **sizes)
    assert answer(engine, prompt, 3).calls == answer(fake_engine(kind), prompt, 3).calls
    assert_idle(engine)
    cached = engine.stats().cached_tokens
    engine.close()
    return cached


def files(folder):
    return sorted(Path(file.path) for file in page_files.stored_in(folder))


@pytest.mark.parametrize("kind", LAYOUTS)
def test_the_same_prompt_and_its_next_turn(kind, tmp_path):
    assert [ask(tmp_path, kind=kind), ask(tmp_path, kind=kind)] == [0, 199]
    before = {file: file.stat().st_ino for file in files(tmp_path)}
    turn = PROMPT + answer(fake_engine(kind), PROMPT, 3).tokens + some_tokens(30, seed=1)
    assert ask(tmp_path, turn, kind) == 202
    assert before == {file: file.stat().st_ino for file in before}  # none was written again
    assert len(files(tmp_path)) <= len(before) + 2 * (len(LAYOUTS[kind].pools) + 1)


def test_a_prompt_that_parts_from_a_stored_one_shares_whole_pages(tmp_path):
    ask(tmp_path, kind="dense")
    assert ask(tmp_path, [*PROMPT[:150], 15 - PROMPT[150], *PROMPT[151:]], "dense") == 128


@pytest.mark.parametrize("seed", range(18))
def test_any_history_gives_the_same_bits(seed, tmp_path):
    rng, kind = random.Random(seed), list(LAYOUTS)[seed % len(LAYOUTS)]
    sizes = {"pages": rng.choice([9, 64]), "states": rng.choice([3, 64])}
    sizes["limit"] = rng.choice([4000, 1 << 30])
    engines, lines = [on_disk(tmp_path, kind, **sizes) for _ in range(2)], [PROMPT]
    plain = fake_engine(kind, prefix_cache=False)
    for turn in range(25):
        start = rng.choice(lines)[: rng.choice([400, rng.randint(1, 300)])]
        prompt, adapter = start + some_tokens(rng.randint(0, 90), turn), rng.choice([None, "a"])
        if rng.random() < 0.4:
            engines.pop(0).close()
            engines.append(on_disk(tmp_path, kind, **sizes))
        if rng.random() < 0.3 and (stored := files(tmp_path)):
            disks.settle()
            if (file := rng.choice(stored)).exists() and file.stat().st_size:
                rng.choice(list(disks.DAMAGE.values()))(file)
        got = answer(engine := rng.choice(engines), prompt, 4, adapter=adapter)
        assert got.calls == answer(plain, prompt, 4, adapter=adapter).calls
        assert_idle(engine)
        lines.append(prompt + got.tokens)
    for engine in engines:
        engine.close()
    assert sum(file.stat().st_size for file in files(tmp_path)) <= sizes["limit"]


@pytest.mark.parametrize("damage", [*disks.DAMAGE, "swapped"])
def test_each_damaged_file_is_a_miss_and_is_written_again(damage, tmp_path):
    ask(tmp_path, kind="hybrid")
    needed = [file for file in files(tmp_path) if not file.name.startswith("202-")]
    assert len(needed) == 5
    for file, other in zip(needed, needed[1:] + needed[:1], strict=True):
        shutil.copyfile(other, file) if damage == "swapped" else disks.DAMAGE[damage](file)
        assert [ask(tmp_path, kind="hybrid"), ask(tmp_path, kind="hybrid")] == [0, 199]


def test_every_flipped_byte_is_noticed(tmp_path):
    store, name = page_files.PageFiles(tmp_path, "0" * 32, 1 << 20), f"9-{'0' * 32}.0"
    data = np.arange(40, dtype=np.uint8)
    for place in range(44):
        assert store.write(name, data, ()) and np.array_equal(store.read(name), data)
        disks.flip(files(tmp_path)[0], place)
        assert store.read(name) is None


@disks.needs_fork
def test_a_writer_is_killed_at_many_points(tmp_path):
    point, found = 0, set()
    while disks.killed_at(point, [disk_cache, page_files], lambda: ask(tmp_path, kind="dense")):
        found.add(ask(tmp_path, kind="dense"))
        assert ask(tmp_path, kind="dense") == 199
        for file in files(tmp_path):
            file.unlink()
        point += 13
    assert point > 200 and {0, 64, 128, 199} <= found


@disks.needs_fork
def test_processes_share_a_folder_that_is_too_small_for_them(tmp_path):
    def work():
        for turn in range(10):
            ask(tmp_path, PROMPT[:100] + some_tokens(100, seed=turn % 3), limit=9000)

    assert [wait() for wait in [disks.forked(work) for _ in range(3)]] == [0] * 3


@pytest.mark.parametrize("fault", ["cut", "nearly full", "read-only"])
def test_a_disk_that_takes_nothing_is_named_once(fault, tmp_path, monkeypatch, caplog):
    ask(tmp_path)
    before, engine = files(tmp_path), on_disk(tmp_path)
    if fault == "nearly full":
        monkeypatch.setattr(page_files, "room_on_disk", lambda _: 0)
    elif fault == "read-only":
        monkeypatch.setattr(page_files, "_private", disks.failing(errno.EROFS))
    with (
        disks.files_cut_at(5 if fault == "cut" else 1 << 30),
        mock.patch.object(disk_cache.log, "warning") as warning,
    ):
        for prompt in (PROMPT, some_tokens(99, seed=1), some_tokens(99, seed=2)):
            assert (
                answer(engine, prompt, 3).calls
                == answer(fake_engine("everything"), prompt, 3).calls
            )
            disks.settle()
    assert engine.stats().cached_tokens == 199 and set(files(tmp_path)) <= set(before)
    assert warning.call_count == 1 and str(tmp_path) in warning.call_args.args[0]


def test_what_was_used_least_lately_goes_first_and_from_its_end(tmp_path):
    a, b, c = (some_tokens(193, seed) for seed in range(3))
    limit = 10 * (8 * 64 + 4)  # each leaves four pages
    for prompt in (a, b, a, c):
        ask(tmp_path, prompt, "dense", limit=limit)
    assert [ask(tmp_path, prompt, "dense") for prompt in (a, b, c)] == [192, 128, 192]


@pytest.mark.parametrize("kind", LAYOUTS)
def test_finding_a_prompt_lists_no_folder(kind, tmp_path):
    ask(tmp_path, kind=kind)
    engine = on_disk(tmp_path, kind)
    with mock.patch.object(page_files, "_listing") as listing:
        past, _ = engine._scheduler.cache.resume(None, PROMPT[:199] + [15 - PROMPT[199]] * 150)
    assert (past.length, listing.call_count) == (199, 0)


def test_making_room_takes_no_memory_for_each_file(tmp_path, monkeypatch):
    monkeypatch.setattr(page_files, "_HELD_AT_ONCE", 50)
    store = page_files.PageFiles(tmp_path, "0" * 32, 1900)
    names = [f"{end}-{'0' * 32}.0" for end in range(2000)]
    store._own.mkdir()
    for name in names:
        (store._own / name).write_bytes(b"x")
    store.touch(names)
    tracemalloc.start()
    try:
        assert store.make_room(0, keep=names[-1:])
        assert tracemalloc.get_traced_memory()[1] < 200_000  # a list of them all takes over 1 MB
    finally:
        tracemalloc.stop()
    assert {file.name for file in files(tmp_path)} == {*names[:1799], names[-1]}


def test_decoding_waits_for_no_write(tmp_path, monkeypatch):
    stuck, write = threading.Event(), page_files.PageFiles.write
    monkeypatch.setattr(
        page_files.PageFiles, "write", lambda *a, **k: stuck.wait() and write(*a, **k)
    )
    engine = on_disk(tmp_path, pages=9)
    try:
        for seed in range(5):  # each takes the pages of one that is not yet written
            answer(engine, some_tokens(200, seed), 30)
        assert not files(tmp_path)
    finally:
        stuck.set()
    engine.close()
    assert [ask(tmp_path, some_tokens(200, seed)) for seed in (0, 4)] == [0, 199]


def reply(model, folder, **settings):
    with LLM(model, **{"context": 128, "disk_cache": folder} | settings) as llm:
        done = llm.generate(IDS, max_tokens=3, seed=1, logprobs=2, ignore_eos=True)
    return done.usage.cached_tokens, done.logprobs


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("gemma4", {"kv": "q8_0"}),
        ("qwen35", {}),
        ("qwen35", {"backend": "reference"}),
        ("lfm2", {"backend": "gpu"}),
    ],
)
def test_real_pages_and_states(family, settings, tmp_path):
    if settings.get("backend") == "gpu":
        gpus.device()
    cached, expected = reply(tiny.path(family), tmp_path / "new" / "kv", **settings)
    again = reply(tiny.path(family), tmp_path / "new" / "kv", context=200, threads=1, **settings)
    assert cached == 0 and again == (69, expected)
    assert not [path for path in (tmp_path / "new").rglob("*") if path.stat().st_mode & 0o077]


def test_the_keys_cover_all_that_decides_the_bits(tmp_path, monkeypatch):
    model, folder = tiny.write(tmp_path / "model"), tmp_path / "kv"
    adapter = write_adapter(tmp_path / "adapter")

    def is_new(model=model, **settings):
        return [reply(model, folder, **settings)[0] for _ in range(2)] == [0, 69]

    assert is_new() and is_new(kv="f32") and is_new(backend="reference") and is_new(quant="q8_0")
    assert is_new(lora=adapter) and is_new(lora=(adapter, 0.5))
    assert is_new(lora=write_adapter(adapter, seed=1))
    assert is_new(tiny.write(model, seed=1))
    (config := model / "config.json").write_text(config.read_text().replace('"llama"', '"mistral"'))
    assert is_new()
    long_rope = tiny.write(tmp_path / "phi", "phi4-mini", **{TRAINED: 100})
    assert is_new(long_rope, context=100) and is_new(long_rope, context=101)
    if len(supported_isas()) > 1:
        monkeypatch.setenv("FORWARDPASS_ISA", supported_isas()[-1].name)
        assert is_new()
    monkeypatch.setattr(identity, "code_stamp", lambda _: "other kernels")
    assert is_new()


def test_bad_settings(tmp_path, monkeypatch):
    (file := tmp_path / "file").touch()
    for folder, settings, cause in [
        (file, {}, "file is not a folder"),
        (file / "below", {}, "file is not a folder"),
        (True, {}, "must be a folder's path"),
        ("", {}, "must be a folder's path"),
        (tmp_path, {"prefix_cache": False}, "leave that on"),
    ]:
        with pytest.raises(RequestError, match=cause):
            reply(tiny.path(), folder, **settings)
    monkeypatch.setenv(page_files.VARIABLE, "0")
    reply(tiny.path(), tmp_path)
    assert os.listdir(tmp_path) == ["file"]


def test_a_process_that_exits_at_once_leaves_its_prompt(tmp_path):
    run = ("run", "-m", tiny.path(), "--disk-cache", tmp_path, "--seed", 1, "--max-tokens", 2)
    run += ("--json", "A long question. " * 6)
    first = subprocess.run(command_line(*run), stdin=subprocess.DEVNULL, capture_output=True)
    assert first.returncode == 0
    usage = invoke(*run).json["usage"]
    assert usage["cached_tokens"] == usage["prompt_tokens"] - 1
