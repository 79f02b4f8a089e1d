import logging
import os
from dataclasses import replace

import numpy as np
import pytest
import tiny

import forwardpass as fp
from forwardpass.checkpoint.open import open_checkpoint
from forwardpass.cli.main import execute
from forwardpass.convert.cache import hint_at_quant, quantized
from forwardpass.errors import RequestError


@pytest.fixture
def models(tmp_path, monkeypatch, caplog):
    """The cache's folder. Compiled kernels stay where they are."""
    monkeypatch.setattr("forwardpass.convert.cache.cache_dir", lambda: tmp_path / "cache")
    caplog.set_level(logging.INFO, "forwardpass")
    return tmp_path / "cache" / "models"


def head(source, quant="q8_0"):
    return quantized(open_checkpoint(source), quant, 1).tensors["output.weight"].read().tobytes()


def test_the_second_load_reuses_the_first(models, caplog):
    assert head(tiny.path()) == head(tiny.path(), "Q8_0")
    assert len(caplog.messages) == len(list(models.iterdir())) == 1


def test_quant_at_load_equals_the_commands_file(models, tmp_path):
    file = str(tmp_path / "m.gguf")
    assert execute(["quantize", "-m", str(tiny.path()), "--quant", "q4_0", "-o", file]) == 0
    with fp.LLM(tiny.path(), quant="q4_0", threads=1) as a, fp.LLM(file, threads=1) as b:
        np.testing.assert_array_equal(a.logits([1, 2, 3]), b.logits([1, 2, 3]))
        assert a.render("Hi") == b.render("Hi")


def test_a_changed_source_replaces_its_file(models, tmp_path):
    source = tiny.write(tmp_path / "model")
    before = head(source)
    tiny.write(source, seed=1)
    os.utime(source / "model.safetensors", (1, 1))  # for file systems with a coarse clock
    assert head(source) != before
    assert len(list(models.iterdir())) == 1


def test_models_of_one_name_are_kept_apart(models, tmp_path):
    assert head(tiny.write(tmp_path / "a/model")) != head(tiny.write(tmp_path / "b/model", seed=1))
    assert len(list(models.iterdir())) == 2


def test_a_damaged_file_is_made_again(models):
    before = head(tiny.path())
    (path,) = models.iterdir()
    os.truncate(path, path.stat().st_size // 2)
    assert head(tiny.path()) == before


def test_a_cache_that_cannot_be_written_only_costs_time(models, caplog):
    models.parent.write_text("a file, not a folder")
    uncached = head(tiny.path())
    assert "FORWARDPASS_CACHE" in caplog.text
    models.parent.unlink()
    assert head(tiny.path()) == uncached


def test_a_file_of_the_wanted_type_is_used_as_it_is(models):
    checkpoint = quantized(open_checkpoint(tiny.path()), "q4_0")
    assert quantized(checkpoint, "q4_0") is checkpoint
    with pytest.raises(RequestError, match="already quantized"):
        quantized(checkpoint, "q8_0")
    with pytest.raises(RequestError, match=r"choose from .*q4_k_m"):
        quantized(checkpoint, "int4")


def test_a_draft_of_a_quantized_file_has_four_bits(models, caplog):
    source = quantized(open_checkpoint(tiny.path()), "q8_0", 1)
    draft = quantized(source, "q4_0", 1, to_draft=True)
    before, after = (each.tensors["blk.0.ffn_up.weight"] for each in (source, draft))
    assert (before.type, after.type) == ("Q8_0", "Q4_0")
    assert np.linalg.norm(after.floats() - before.floats()) < 0.12 * np.linalg.norm(before.floats())
    caplog.clear()
    with pytest.raises(RequestError, match="already quantized"):
        quantized(source, "q4_0")
    assert not caplog.messages


@pytest.mark.parametrize(
    ("rows", "kind", "hints"), [(1 << 21, "BF16", 1), (1 << 18, "BF16", 0), (1 << 22, "Q8_0", 0)]
)
def test_only_a_large_float_model_gets_the_hint(models, caplog, rows, kind, hints):
    checkpoint = open_checkpoint(tiny.path())
    tensor = replace(checkpoint.tensors["lm_head.weight"], shape=(rows, 1024), type=kind)
    hint_at_quant(replace(checkpoint, tensors={"lm_head.weight": tensor}))
    assert len(caplog.messages) == hints
