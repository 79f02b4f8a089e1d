"""The reference back end keeps the contract of a runner, so that it can judge the others."""

from dataclasses import replace

import numpy as np
import passes
import pytest
import tiny
from model_cases import IDS

from forwardpass.backends.reference.cache import as_stored
from forwardpass.backends.step import EMPTY_STATE


@pytest.mark.parametrize("family", ["llama", "gemma4-moe", "gpt-oss", "qwen35-moe", "lfm2"])
def test_bits_depend_on_neither_chunks_nor_neighbours(family):
    whole = passes.logits(tiny.path(family), IDS, kv="f16")
    with passes.sequences(tiny.path(family), len(IDS), 2, kv="f16") as run:
        for start, stop in [(0, 1), (1, 30), (30, 31), (31, 70)]:
            spans = [run.span(IDS[::-1][start:stop], start, 0), run.span(IDS[start:stop], start, 1)]
            np.testing.assert_array_equal(run.run(spans)[stop - start :], whole[start:stop])


def test_only_the_wanted_rows_get_logits():
    whole = passes.logits(tiny.path("llama"), IDS[:6])
    with passes.sequences(tiny.path("llama"), 6) as run:
        assert run.run([replace(run.span(IDS[:3]), outputs=0)]).shape == (0, tiny.VOCAB_SIZE)
        np.testing.assert_array_equal(
            run.run([replace(run.span(IDS[3:6], 3), outputs=2)]), whole[4:]
        )


def test_a_copied_page_and_a_state_snapshot_continue_a_sequence():
    whole = passes.logits(tiny.path("qwen35"), IDS[:5])
    with passes.sequences(tiny.path("qwen35"), 5, 2) as run:
        run.run([replace(run.span([*IDS[:3], 0, 0]), states=[EMPTY_STATE, 2, 2, 2, 1, 1])])
        run.runner.copy_page(0, 0, 1)
        np.testing.assert_array_equal(run.run([run.span(IDS[3:5], 3, 1)]), whole[3:])


def test_pages_behind_the_window_are_not_read():
    ids = IDS + IDS[:20]
    whole = passes.logits(tiny.path("mistral"), ids)
    with passes.sequences(tiny.path("mistral"), len(ids), 2) as run:
        run.run([run.span(ids[:-1])])
        last = replace(run.span(ids[-1:], len(ids) - 1), pages=[[3, 1]])
        np.testing.assert_array_equal(run.run([last]), whole[-1:])


def test_attention_weights_are_zero_outside_the_window():
    seen = []
    passes.logits(tiny.path("mistral"), IDS[:30], hooks={"layers.1.attention.weights": seen.append})
    distance = np.arange(30)[:, None] - np.arange(30)
    np.testing.assert_array_equal(seen[0][:, 2] > 0, (distance >= 0) & (distance < 20))
    np.testing.assert_allclose(seen[0].sum(axis=-1), 1, rtol=1e-5)


def test_a_hook_that_silences_heads_equals_a_zero_projection(tmp_path):
    config = tiny.config("llama")
    weights = tiny.weights(config)
    weights["model.layers.0.self_attn.o_proj.weight"][:] = 0
    hooks = {"layers.0.attention.heads": lambda heads: heads.fill(0)}
    np.testing.assert_array_equal(
        passes.logits(tiny.path("llama"), IDS[:5], hooks=hooks),
        passes.logits(tiny.save(tmp_path, config, weights), IDS[:5]),
    )


def test_the_q8_0_cache_has_a_scale_for_each_32_columns():
    head = np.zeros(80, dtype=np.float32)
    head[[0, 1, 32, 33]] = 127, 0.7, 127 / 64, 0.7
    assert as_stored(head, "q8_0")[[0, 1, 32, 33, 70]].tolist() == [127, 1, 127 / 64, 45 / 64, 0]
