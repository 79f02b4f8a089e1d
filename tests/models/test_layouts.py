"""The many ways in which published checkpoints spell and store the same model."""

import re
from dataclasses import replace

import numpy as np
import passes
import pytest
import tiny
from edited import edited, in_gguf
from model_cases import IDS
from tiny_families import FULL, SLIDING, TRAINED

from forwardpass.backends.graph import survey
from forwardpass.checkpoint.tensor import Tensor
from forwardpass.errors import ModelError

SOME = IDS[:24]


def assert_same(one, other):
    np.testing.assert_array_equal(passes.logits(one, SOME), passes.logits(other, SOME))


def rope_of(source, **options):
    return passes.load(source, **options).layers[0].mixer.block.rope


def test_flat_and_nested_rope_settings():
    scaling = {"factor": 4.0, TRAINED: 512}
    flat = edited("qwen3", rope_theta=5e5, rope_scaling={"type": "yarn", **scaling})
    nested = edited("qwen3", rope_parameters={"rope_type": "yarn", "rope_theta": 5e5, **scaling})
    assert_same(flat, nested)
    assert rope_of(flat).base == 5e5
    # As when a user follows an older guide to switch YaRN on.
    both = edited(
        "qwen3", rope_parameters={"rope_theta": 5e5}, rope_scaling={"type": "yarn", **scaling}
    )
    assert_same(both, nested)


def test_a_gguf_window_pattern_of_zeros_and_ones():
    numbers = in_gguf("gemma4", settings={"attention.sliding_window_pattern": [1, 0, 1, 0]})
    assert_same(numbers, tiny.path("gemma4"))


def test_gemma3_with_a_rope_for_each_layer_type():
    ropes = {FULL: {"rope_type": "linear", "factor": 8.0}, SLIDING: {"rope_theta": 500.0}}
    newer = edited(
        "gemma3",
        rope_scaling=None,
        rope_local_base_freq=None,
        sliding_window_pattern=None,
        rope_parameters=ropes,
        layer_types=[SLIDING, FULL],
    )
    assert_same(newer, tiny.path("gemma3"))


def test_gemma4_with_per_layer_config():
    changes = {"head_dim": 64, "num_key_value_heads": 1}
    newer = edited(
        "gemma4-moe",
        global_head_dim=None,
        num_global_key_value_heads=None,
        per_layer_config={"01": changes, "03": changes},
    )
    assert_same(newer, tiny.path("gemma4-moe"))


def test_yarn_attention_factor():
    yarn = {"rope_type": "yarn", "factor": 16.0, TRAINED: 128}
    assert rope_of(edited("llama", rope_scaling=yarn)).magnitude == pytest.approx(1.2773, abs=1e-4)
    assert (
        rope_of(edited("llama", rope_scaling=yarn | {"mscale": 1, "mscale_all_dim": 1})).magnitude
        == 1
    )


def test_yarn_added_to_a_config_lengthens_its_context():
    yarn = {"rope_type": "yarn", "factor": 4.0, TRAINED: 2048}
    assert passes.load(edited("qwen3", rope_scaling=yarn)).config.context == 8192


@pytest.mark.parametrize("source", [edited, in_gguf])
def test_only_an_explicit_long_context_selects_the_long_factors(source):
    checkpoint = source("phi4-mini")
    config = passes.load(checkpoint).config
    assert (config.context, config.max_context) == (512, 2048)
    for context, last_factor in [(None, 1.5), (512, 1.5), (513, 16.0)]:
        assert rope_of(checkpoint, context=context).divisors.floats()[-1] == last_factor


def test_a_window_that_is_switched_off():
    off = edited("qwen2", sliding_window=4, use_sliding_window=False, max_window_layers=0)
    assert_same(off, tiny.path("qwen2"))


def test_a_window_longer_than_the_context_needs_no_pool_of_its_own():
    model = passes.load(edited("phi3", sliding_window=262144))
    assert [pool.window for pool in survey(model.forward, "f16").layout.pools] == [None]


def test_tied_embeddings_with_and_without_a_copy():
    table = edited("qwen3").tensors["model.embed_tokens.weight"]
    assert_same(edited("qwen3", {"lm_head.weight": table}), tiny.path("qwen3"))
    with pytest.raises(ModelError, match=r"lacks the tensor 'lm_head\.weight'"):
        passes.load(edited("qwen3", tie_word_embeddings=False))


@pytest.mark.parametrize(
    ("family", "wrapper", "prefix", "head", "tower"),
    [
        ("gemma3", "Gemma3", "language_model.model.", None, "vision_tower.x"),
        ("gemma4", "Gemma4", "model.language_model.", None, "model.audio_tower.layers.0.x"),
        ("qwen35", "Qwen3_5", "model.language_model.", "lm_head", "model.visual.x"),
        (
            "ministral3",
            "Mistral3",
            "language_model.model.",
            "language_model.lm_head",
            "vision_tower.x",
        ),
        ("qwen2", "Qwen2_5_VL", "model.", "lm_head", "visual.blocks.0.x"),
        ("llama", "Idefics3", "model.text_model.", "lm_head", "model.connector.x"),
    ],
)
def test_the_text_model_of_a_multimodal_checkpoint(family, wrapper, prefix, head, tower):
    plain = edited(family)
    tensors = {
        re.sub("^lm_head", head or "", re.sub(r"^model\.", prefix, name)): tensor
        for name, tensor in plain.tensors.items()
    }
    config = {
        "architectures": [f"{wrapper}ForConditionalGeneration"],
        "model_type": wrapper.lower(),
        "text_config": {**plain.metadata, "architectures": None},
        "vision_config": {"hidden_size": 7},
    }
    tensors[tower] = Tensor.of(tower, [1])
    assert_same(replace(plain, metadata=config, tensors=tensors), plain)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("llama", "model.layers.0.self_attn.rotary_emb.inv_freq"),
        ("gpt2", "transformer.h.0.attn.masked_bias"),
        ("qwen35", "mtp.layers.0.mlp.up_proj.weight"),
        ("gemma4", "model.layers.3.self_attn.k_proj.weight"),
    ],
)
def test_tensors_that_generation_has_no_use_for(family, name):
    assert_same(edited(family, {name: Tensor.of(name, [1])}), tiny.path(family))


def test_gguf_with_a_block_that_predicts_further_tokens():
    extra = {f"blk.3.{name}.weight": Tensor.of(name, [1]) for name in ("attn_q", "nextn.eh_proj")}
    settings = {
        "block_count": 4,
        "nextn_predict_layers": 1,
        "attention.recurrent_layers": [True, False, True, False],
    }
    longer = in_gguf("qwen35", extra, settings)
    assert passes.load(longer).config.layers == 3
    assert_same(longer, tiny.path("qwen35"))


def test_gguf_with_the_shared_expert_gate_as_a_vector():
    name = "blk.0.ffn_gate_inp_shexp.weight"
    vector = replace(in_gguf("qwen35-moe").tensors[name], shape=(64,))
    assert_same(in_gguf("qwen35-moe", {name: vector}), tiny.path("qwen35-moe"))


@pytest.mark.parametrize(("family", "layers"), [("gemma2", 46), ("gemma3", 62)])
def test_gguf_of_gemma_27b_scales_scores_by_width_over_heads(family, layers, tmp_path):
    folder = tiny.write(tmp_path, family, num_hidden_layers=layers)
    model = passes.load(in_gguf(folder, settings={"attention.scale": None}))
    assert model.layers[0].mixer.block.scale == (64 / 4) ** -0.5


@pytest.mark.parametrize(
    ("family", "block", "parts"),
    [
        ("qwen35-moe", "mlp", ("gate_proj", "up_proj", "down_proj")),
        ("mixtral", "block_sparse_moe", ("w1", "w3", "w2")),
    ],
)
def test_fused_experts(family, block, parts, tmp_path):
    config = tiny.config(family)
    weights = tiny.weights(config)
    for layer in range(config["num_hidden_layers"]):
        stacks = []
        for part in parts:
            names = [
                n for n in weights if re.search(rf"\.{layer}\.{block}\.experts\.\d\.{part}", n)
            ]
            stacks.append(np.stack([weights.pop(name) for name in names]))
        weights[f"model.layers.{layer}.mlp.experts.gate_up_proj"] = np.concatenate(stacks[:2], 1)
        weights[f"model.layers.{layer}.mlp.experts.down_proj"] = stacks[2]
    weights = {name.replace(block, "mlp"): array for name, array in weights.items()}
    assert_same(tiny.save(tmp_path, config, weights), tiny.path(family))


def test_mxfp4_experts_in_safetensors(tmp_path):
    """Against the same numbers as floats, decoded here by the OCP Microscaling rules."""
    e2m1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=np.float32)
    config, rng = tiny.config("gpt-oss"), np.random.default_rng(0)
    floats = tiny.weights(config)
    packed = dict(floats)
    for name in [name for name in floats if name.endswith("_proj")]:
        experts, inputs, outputs = packed.pop(name).shape
        codes = rng.integers(16, size=(experts, outputs, inputs // 32, 32), dtype=np.uint8)
        scales = rng.integers(121, 124, size=codes.shape[:-1], dtype=np.uint8)
        packed[f"{name}_blocks"] = codes[..., 0::2] | codes[..., 1::2] << 4
        packed[f"{name}_scales"] = scales
        values = np.r_[e2m1, -e2m1][codes] * 2.0 ** (scales[..., None] - 127.0)
        floats[name] = values.reshape(experts, outputs, inputs).swapaxes(1, 2)
    marked = config | {"quantization_config": {"quant_method": "mxfp4"}}
    model = passes.load(tiny.save(tmp_path / "packed", marked, packed))
    assert model.gguf.tensors["blk.0.ffn_up_exps.weight"].type == "MXFP4"
    assert_same(model, tiny.save(tmp_path / "floats", config, floats))
    on_cpu = passes.logits(model, SOME, backend="cpu")
    assert np.median(passes.errors(on_cpu, passes.logits(model, SOME))) < 0.035


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_f16_weights_that_drive_the_residual_past_the_range_of_f16(backend, tmp_path):
    config = tiny.config("gemma3")
    weights = {name: array.astype(np.float16) for name, array in tiny.weights(config).items()}
    weights["model.layers.0.post_feedforward_layernorm.weight"][:] = 60_000
    peaks = []
    hooks = {"layers.0.residual": lambda x: peaks.append(np.abs(x).max())}
    wanted = passes.logits(tiny.save(tmp_path / "f32", config, weights, "F32"), SOME, hooks=hooks)
    ours = passes.logits(tiny.save(tmp_path / "f16", config, weights, "F16"), SOME, backend=backend)
    assert peaks[0] > 1e5
    assert passes.errors(ours, wanted).max() < 1e-4


def test_a_context_past_the_trained_one(caplog):
    passes.load(tiny.path("llama"), context=4096)
    assert "trained on 2048 tokens" in caplog.text
    with pytest.raises(ModelError, match=r"512 positions.*513"):
        passes.load(tiny.path("gpt2"), context=513)
