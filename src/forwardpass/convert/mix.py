"""Which type each tensor gets. The rules are llama.cpp's, so a name like Q4_K_M means the same."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from forwardpass.checkpoint.tensor import Tensor
from forwardpass.errors import RequestError
from forwardpass.quant.types import FLOAT_TYPES, TYPES


class Mix(NamedTuple):
    name: str
    file_type: int  # GGUF's general.file_type
    main: str  # the type of most matrices
    head: str  # of the LM head
    sensitive: str  # of some layers' value and down projections
    rounds_twice: bool = False  # whether it takes a source that is quantized already


MIXES = {
    mix.name: mix
    for mix in (
        Mix("bf16", 32, "BF16", "BF16", "BF16"),
        Mix("f16", 1, "F16", "F16", "F16"),
        Mix("q8_0", 7, "Q8_0", "Q8_0", "Q8_0"),
        Mix("q6_k", 18, "Q6_K", "Q6_K", "Q6_K"),
        Mix("q5_k_m", 17, "Q5_K", "Q6_K", "Q6_K"),
        Mix("q4_k_m", 15, "Q4_K", "Q6_K", "Q6_K"),
        Mix("q4_0", 2, "Q4_0", "Q6_K", "Q4_0"),
    )
}
# For rows that don't divide into a type's blocks: a type with shorter blocks that is no worse.
_FALLBACKS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
# Matrices that are small, and either decide the routing or are not multiplied by.
_KEPT_EXACT = re.compile(
    r"norm|ffn_gate_inp|conv1d|shortconv\.conv|position_embd|token_types|attn_rel_b|^cls\."
)


def find_mix(quant: str) -> Mix:
    if not isinstance(quant, str) or quant.lower() not in MIXES:
        raise RequestError(f"quant is {quant!r}; choose from {', '.join(MIXES)}", "quant")
    return MIXES[quant.lower()]


def choose_types(
    mix: Mix, metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> dict[str, str]:
    """By the tensors' GGUF names."""
    tied = "output.weight" not in tensors
    heads = ["token_embd.weight", "per_layer_token_embd.weight"] if tied else ["output.weight"]
    wanted = dict.fromkeys(heads, mix.head)
    if mix.main not in FLOAT_TYPES:
        wanted |= _upgrades(mix, metadata, tensors)
    return {name: _type_of(name, t, wanted.get(name, mix.main)) for name, t in tensors.items()}


def _upgrades(
    mix: Mix, metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> dict[str, str]:
    def layers_with(pattern: str) -> list[tuple[int, str]]:
        matches = (re.fullmatch(rf"blk\.(\d+)\.({pattern})\.weight", name) for name in tensors)
        return sorted((int(match[1]), match[0]) for match in matches if match)

    def setting(key: str) -> Any:
        return metadata.get(f"{metadata['general.architecture']}.{key}")

    upgrades = {}
    values = layers_with("attn_v|attn_qkv")
    for index, (_, name) in enumerate(values):
        if _is_sensitive(index, len(values)):
            upgrades[name] = mix.sensitive
        elif mix.main == "Q4_K" and setting("block_count") == 80:  # 70B: these are small there
            upgrades[name] = "Q5_K"
    for layer, name in layers_with(r"ffn_down\w*"):
        if _is_sensitive(layer, setting("block_count")):
            upgrades[name] = mix.sensitive
    if setting("expert_count") == 8:  # Mixtral: attention is a small part of it
        upgrades |= {name: "Q8_0" for _, name in layers_with("attn_k|attn_v|attn_qkv")}
        if mix.main == "Q4_K":
            upgrades |= {name: "Q5_K" for _, name in layers_with("attn_output")}
    return upgrades


def _is_sensitive(index: int, count: int) -> bool:
    """The first and the last eighth, and every third in between."""
    return not count // 8 <= index < 7 * count // 8 or (index - count // 8) % 3 == 2


def _type_of(name: str, tensor: Tensor, wanted: str) -> str:
    chosen = _fitting_type(name, tensor, wanted)
    # Blocks gain nothing from more bits. gpt-oss's experts were trained as MXFP4.
    stays = tensor.type not in FLOAT_TYPES and _bits(tensor.type) <= _bits(chosen)
    return tensor.type if stays else chosen


def _bits(type_name: str) -> float:
    return 8 * TYPES[type_name].block_bytes / TYPES[type_name].block_size


def _fitting_type(name: str, tensor: Tensor, wanted: str) -> str:
    if name == "per_layer_model_proj.weight":  # Gemma 4's, which feeds every layer
        return tensor.type
    is_matrix = name.endswith(".weight") and tensor.size > tensor.shape[-1]
    if not is_matrix or _KEPT_EXACT.search(name):
        return "F32"
    for type_name in (wanted, _FALLBACKS.get(wanted, wanted)):
        if tensor.shape[-1] % TYPES[type_name].block_size == 0:
            return type_name
    return "F16"
