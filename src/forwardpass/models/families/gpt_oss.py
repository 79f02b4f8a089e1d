"""gpt-oss: attention sinks, local and global layers in turn, and experts stored as MXFP4."""

import math
from dataclasses import dataclass, replace

import numpy as np

from forwardpass.arrays import Bytes
from forwardpass.backends.ops import Ops, Value
from forwardpass.checkpoint.tensor import Tensor
from forwardpass.models.loading.family import Family
from forwardpass.models.loading.loader import SLIDING_PATTERN, Loader
from forwardpass.models.loading.names import STANDARD, Stored, transposed
from forwardpass.models.loading.rope import TRAINED, add_rope, load_rope, rope_settings
from forwardpass.models.loading.settings import Settings
from forwardpass.models.loading.shelf import Shape, Shelf, joined
from forwardpass.models.loading.translation import Translation, all_but_every, translate_decoder
from forwardpass.models.model import Model

_GATING = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}


@dataclass(frozen=True)
class ClampedSwiglu:
    alpha: float
    limit: float

    def __call__(self, ops: Ops, gate: Value, up: Value) -> Value:
        gate = ops.clamp(gate, -math.inf, self.limit)
        gate = ops.mul(gate, ops.activate(ops.mul(gate, self.alpha), "sigmoid"))
        return ops.mul(gate, ops.add(ops.clamp(up, -self.limit, self.limit), 1.0))


def build(load: Loader) -> Model:
    load = load.assuming({SLIDING_PATTERN: 2, "rope.scaling.yarn_truncate": False, **_GATING})
    rope = load_rope(load)
    gating = ClampedSwiglu(*(load.settings.number(key) for key in _GATING))
    layers = []
    for layer in load.layers():
        sinks = layer.tensor("attn_sinks.weight", (layer.heads,))
        attention = replace(layer.attention(rope), sinks=sinks)
        experts = layer.experts(gating, biased=True)
        layers.append(layer.layer(attention, experts, "post_attention_norm"))
    return load.model(layers)


def from_gpt_oss(config: Settings) -> Translation:
    defaults = {"head_dim": 64, "sliding_window": 128, "rms_norm_eps": 1e-5, "attention_bias": True}
    yarn = {"rope_type": "yarn", "factor": 32.0, "truncate": False, TRAINED: 4096}
    config = config.over(defaults | {"rope_parameters": yarn})
    to = translate_decoder(config)
    add_rope(to, rope_settings(config, base=150_000.0))
    alternating = all_but_every(2, to.layers)
    to.add_windows(alternating, usual=alternating)
    to.add_experts("intermediate_size")
    to.metadata |= {key: config.number(key, usual) for key, usual in _GATING.items()}
    return to


def _stack(shelf: Shelf, name: str, shape: Shape) -> Tensor:
    """Experts' matrices, from MXFP4 blocks and scales or from transposed floats."""
    if f"{name}_blocks" not in shelf.tensors:
        return transposed(shelf, name, shape)
    blocks_shape = (*shape[:2], shape[2] // 32 if shape[2] % 32 == 0 else 0)
    blocks = shelf.take(f"{name}_blocks", (*blocks_shape, 16), raw=True)
    scales = shelf.take(f"{name}_scales", blocks_shape, raw=True)

    def load() -> Bytes:
        # Byte i holds weights 2i and 2i + 1 here. In GGUF it holds i and i + 16, after the scale.
        first, second = np.split(blocks.read(), 2, axis=-1)
        packed = np.empty((*blocks_shape, 17), dtype=np.uint8)
        packed[..., 0] = scales.read()
        packed[..., 1::2] = (first & 0x0F) | (second << 4)
        packed[..., 2::2] = (first >> 4) | (second & 0xF0)
        return packed

    return joined([blocks, scales], shape, "MXFP4", load)


def _every_other(name: str, first: int) -> Stored:
    """The gate's outputs are the even ones of gate_up_proj, and up's are the odd ones."""

    def read(shelf: Shelf, name: str, shape: Shape) -> Tensor:
        both = (shape[0], 2 * shape[1], *shape[2:])
        if len(shape) == 2:
            return shelf.take(name, both).map(lambda bias: bias[:, first::2], shape)
        return _stack(shelf, name, both).rows(slice(first, None, 2))

    return Stored(f"mlp.experts.{name}", read)


_NAMES = {
    **STANDARD,
    "attn_sinks.weight": "self_attn.sinks",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.router",
    "ffn_gate_exps.weight": _every_other("gate_up_proj", 0),
    "ffn_gate_exps.bias": _every_other("gate_up_proj_bias", 0),
    "ffn_up_exps.weight": _every_other("gate_up_proj", 1),
    "ffn_up_exps.bias": _every_other("gate_up_proj_bias", 1),
    "ffn_down_exps.weight": Stored("mlp.experts.down_proj", _stack),
    "ffn_down_exps.bias": "mlp.experts.down_proj_bias",
}
FAMILIES = [Family("gpt-oss", build, {"gpt_oss": from_gpt_oss}, _NAMES)]
