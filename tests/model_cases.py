"""The tiny models and adapters whose logits are stored in models/expected.json.

To store them again, which takes torch, transformers and peft:  python tests/model_cases.py
"""

import json
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import tiny
from tiny_families import FULL, SLIDING, TRAINED, shapes

STORED = Path(__file__).parent / "models" / "expected.json"
IDS = np.random.RandomState(0).randint(tiny.VOCAB_SIZE, size=70).tolist()
KEPT = np.ix_([0, 20, 64, 69], range(5, tiny.VOCAB_SIZE, 24))  # past the windows and the first page

_YARN = {"rope_type": "yarn", "factor": 16.0, TRAINED: 128}
_WINDOW = {"use_sliding_window": True, "sliding_window": 9}
_ODD = {"hidden_size": 42, "intermediate_size": 53, "num_attention_heads": 3, "head_dim": 10}

# name: family, changes to its config
MODELS = {family: (family, {}) for family in tiny.FAMILIES} | {
    "odd-sizes": ("llama", _ODD | {"num_key_value_heads": 3}),
    "linear-rope": ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    "yarn": ("qwen3", {"rope_scaling": _YARN | {"beta_fast": 8.0, "beta_slow": 2.0}}),
    "yarn-mscale": ("llama", {"rope_scaling": _YARN | {"mscale": 0.7, "mscale_all_dim": 1.5}}),
    "yarn-attention-factor": ("llama", {"rope_scaling": _YARN | {"attention_factor": 1.7}}),
    "longrope-long": ("phi4-mini", {TRAINED: 32}),
    "mistral-alternating": ("mistral", {"model_type": "ministral", "layer_types": [SLIDING, FULL]}),
    "qwen2-window": ("qwen2", _WINDOW | {"max_window_layers": 1}),
    "qwen3-moe-mixed": ("qwen3-moe", _WINDOW | {"norm_topk_prob": False, "mlp_only_layers": [0]}),
    "smollm3-window": ("smollm3", _WINDOW | {"no_rope_layers": [0, 1, 0, 1]}),
    "gemma2-27b-scale": ("gemma2", {"query_pre_attn_scalar": 16}),
    "gemma4-unified": (
        "gemma4",
        {
            "architectures": ["Gemma4UnifiedForCausalLM"],
            "model_type": "gemma4_unified_text",
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
        },
    ),
    "lfm2-biased": ("lfm2", {"conv_bias": True, "conv_L_cache": 4}),
}

_ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
_DELTA_NET = ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"]
# name: family, PEFT's config
ADAPTERS = {
    "lora": ("llama", {"target_modules": [*_ATTENTION, "gate_proj", "up_proj", "down_proj"]}),
    "rslora": ("qwen2", {"target_modules": _ATTENTION, "use_rslora": True}),
    "lora-patterns": (
        "qwen3-moe",
        {
            "target_modules": _ATTENTION,
            "rank_pattern": {"q_proj": 3},
            "alpha_pattern": {"layers.1.self_attn.v_proj": 5},
        },
    ),
    "lora-embeddings": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "lora-new-head": ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}),
    "lora-fused": ("phi3", {"target_modules": ["qkv_proj", "gate_up_proj"]}),
    "lora-transposed": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "lora-delta-net": ("qwen35", {"target_modules": _ATTENTION + _DELTA_NET}),
}


def write_model(folder, case):
    family, changes = MODELS[case]
    return tiny.write(folder, family, **changes)


def adapter_weights(case, seed=0):
    family, config = ADAPTERS[case]
    tensors = {}
    for name, shape in shapes(tiny.config(family)).items():
        module, _, kind = f"base_model.model.{name}".rpartition(".")
        own_name = module.rpartition(".")[2]
        rank = config.get("rank_pattern", {}).get(own_name, 16)
        if own_name in config.get("modules_to_save", []):
            tensors[f"{module}.{kind}"] = shape
        elif own_name == "embed_tokens" and own_name in config["target_modules"]:
            tensors[f"{module}.lora_embedding_A"] = (rank, shape[0])
            tensors[f"{module}.lora_embedding_B"] = (shape[1], rank)
        elif kind == "weight" and own_name in config["target_modules"]:
            outputs, inputs = shape[::-1] if config.get("fan_in_fan_out") else shape
            tensors[f"{module}.lora_A.weight"] = (rank, inputs)
            tensors[f"{module}.lora_B.weight"] = (outputs, rank)
    return {name: tiny.random(name, shape, seed) / 2 for name, shape in tensors.items()}


def write_adapter(folder, case="lora", seed=0, tensors=None, **changes):
    """A PEFT folder for the tiny model of the case's family."""
    config = {"peft_type": "LORA", "r": 16, "lora_alpha": 32} | ADAPTERS[case][1] | changes
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    tiny.save_tensors(folder / "adapter_model.safetensors", tensors or adapter_weights(case, seed))
    return folder


@cache
def expected(case):
    """transformers' logits for IDS, at KEPT."""
    return np.array(json.loads(STORED.read_text())[case])


def _store():
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    def load(folder):
        model, problems = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
        )
        assert not any(problems.values()), problems
        return model

    def line(case, model):
        with torch.no_grad():
            logits = model.eval()(torch.tensor([IDS])).logits[0].double().numpy()
        return f'"{case}": {logits[KEPT].round(5).tolist()}'

    with tempfile.TemporaryDirectory() as scratch:
        lines = [line(case, load(write_model(Path(scratch, case), case))) for case in MODELS]
        for case, (family, _) in ADAPTERS.items():
            folder = write_adapter(Path(scratch, case), case)
            lines.append(
                line(case, peft.PeftModel.from_pretrained(load(tiny.path(family)), folder))
            )
    STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    _store()
