"""Phi-3 and Phi-4-mini: Llama with fused projections, and a window or LongRoPE."""

from forwardpass.models.blocks.feed_forward import FeedForward, Gating, swiglu
from forwardpass.models.loading.family import Family
from forwardpass.models.loading.loader import Loader
from forwardpass.models.loading.names import STANDARD
from forwardpass.models.loading.rope import TRAINED, add_rope, load_rope, rope_settings
from forwardpass.models.loading.settings import Settings
from forwardpass.models.loading.translation import Translation, translate_decoder
from forwardpass.models.model import Model


def build(load: Loader) -> Model:
    rope = load_rope(load)
    return load.model(
        [each.layer(each.attention(rope), feed_forward(each)) for each in load.layers()]
    )


def feed_forward(layer: Loader, gating: Gating = swiglu) -> FeedForward:
    size, width = layer.settings.count("feed_forward_length"), layer.width
    gate, up = layer.linear("ffn_up", (2 * size, width)).split(size, size)
    return FeedForward(gate, up, layer.linear("ffn_down", (width, size)), gating)


def from_phi3(config: Settings) -> Translation:
    to = translate_decoder(config.over({"rms_norm_eps": 1e-5}))
    rope = rope_settings(config).over({TRAINED: 4096})
    if rope.values.get(rope.first_of(["rope_type", "type"])) in ("su", "yarn"):  # its early names
        rope = rope.overriding({"rope_type": "longrope"})
    add_rope(to, rope, partial=True)
    to.metadata["attention.sliding_window"] = 0  # llama.cpp wants the key
    to.add_windows(["sliding_window" in config] * to.layers)
    to.promised.add("attn_qkv.weight")
    return to


_NAMES = {**STANDARD, "attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
FAMILIES = [Family("phi3", build, {"phi3": from_phi3}, _NAMES)]
