"""ModernBERT: a norm before each block, GeGLU, RoPE, and mostly local attention."""

from forwardpass.models.encoders.bert import embedding
from forwardpass.models.encoders.blocks import (
    ACTIVATIONS,
    NO_NORM,
    activation,
    both_ways,
    layer_norm,
)
from forwardpass.models.families import phi3
from forwardpass.models.families.gemma import add_both_ropes, local_rope
from forwardpass.models.loading.family import Family
from forwardpass.models.loading.loader import SLIDING_PATTERN, Loader
from forwardpass.models.loading.rope import load_rope
from forwardpass.models.loading.settings import MAX_CONTEXT, MAX_LAYERS, Settings
from forwardpass.models.loading.translation import FULL, SLIDING, Translation
from forwardpass.models.model import Layer, Model, Sublayer


def build(load: Loader) -> Model:
    if not isinstance(load.settings.values.get(SLIDING_PATTERN), list):
        pattern = _all_but_first(load.settings.count(SLIDING_PATTERN, 3), load.layer_count)
        load = load.overriding({SLIDING_PATTERN: pattern})
    far, near = load_rope(load), local_rope(load)
    gating, layers = activation(load.settings, "hidden_activation").gating, []
    for layer in load.layers():
        attention = both_ways(layer.attention(near if layer.slides else far), layer)
        feed_forward = phi3.feed_forward(layer, gating)
        # The first layer reads the embeddings, which have just been normed.
        first = layer_norm(layer, "attn_norm", biased=False) if layer.index else NO_NORM
        second = layer_norm(layer, "ffn_norm", biased=False)
        layers.append(Layer(Sublayer(first, attention), Sublayer(second, feed_forward)))
    final_norm = layer_norm(load, "output_norm", biased=False)
    return load.model(layers, embedding(load, biased=False), final_norm)


def _all_but_first(period: int, layers: int) -> list[bool]:
    return [i % period != 0 for i in range(layers)]


def from_modernbert(config: Settings) -> Translation:
    config.require({"rope_scaling": None})
    config.allow(*_IDLE.split())
    width, heads = config.count("hidden_size"), config.count("num_attention_heads")
    head_act = config.choice("classifier_activation", list(ACTIVATIONS), "gelu")
    pools_by_mean = config.choice("classifier_pooling", ["cls", "mean"], "cls") == "mean"
    metadata = {
        "vocab_size": config.count("vocab_size"),
        "block_count": config.count("num_hidden_layers", high=MAX_LAYERS),
        "context_length": config.count("max_position_embeddings", 8192, high=MAX_CONTEXT),
        "embedding_length": width,
        "feed_forward_length": config.count("intermediate_size"),
        "attention.head_count": heads,
        "attention.key_length": width // heads,
        "attention.layer_norm_epsilon": config.number("norm_eps", 1e-5),
        "attention.sliding_window": config.count("local_attention", 128, high=MAX_CONTEXT),
        "hidden_activation": config.choice("hidden_activation", list(ACTIVATIONS), "gelu"),
        "mlm.activation": head_act,
        "classifier.activation": head_act,
        "classifier.pooling_type": 1 if pools_by_mean else 2,
    }
    bases = {
        "rope_theta": config.number("global_rope_theta", 160_000.0),
        "rope_local_base_freq": config.number("local_rope_theta", 10_000.0),
    }
    promised = {"attn_qkv.weight", "cls.norm.weight", "cls.output.bias"}
    to = Translation(config.overriding(bases), metadata, promised)
    add_both_ropes(to)
    usual = _all_but_first(config.count("global_attn_every_n_layers", 3), to.layers)
    types = to.layer_types([FULL, SLIDING], [SLIDING if slides else FULL for slides in usual])
    to.metadata[SLIDING_PATTERN] = [kind == SLIDING for kind in types]
    for key, modules in _BIASED.items():
        if config.flag(key, key == "decoder_bias"):
            to.promised |= {f"{module}.bias" for module in modules.split()}
    return to


_BIASED = {
    "attention_bias": "attn_qkv attn_output",
    "mlp_bias": "ffn_up ffn_down",
    "norm_bias": "token_embd_norm attn_norm ffn_norm output_norm cls.norm mlm.norm",
    "classifier_bias": "cls mlm.dense",
    "decoder_bias": "mlm.output",
}
_IDLE = """layer_norm_eps deterministic_flash_attn reference_compile repad_logits_with_grad
sparse_prediction sparse_pred_ignore_index position_embedding_type"""
_NAMES = {
    "token_embd": "embeddings.tok_embeddings",
    "token_embd_norm": "embeddings.norm",
    "attn_norm": "attn_norm",
    "attn_qkv": "attn.Wqkv",
    "attn_output": "attn.Wo",
    "ffn_norm": "mlp_norm",
    "ffn_up": "mlp.Wi",
    "ffn_down": "mlp.Wo",
    "output_norm": "final_norm",
    "cls": "/head.dense",
    "cls.norm": "/head.norm",
    "cls.output": "/classifier",
    "mlm": "/head",
    "mlm.dense": "/head.dense",
    "mlm.norm": "/head.norm",
    "mlm.output": "/decoder",
}
FAMILIES = [Family("modern-bert", build, {"modernbert": from_modernbert}, _NAMES, two_way=True)]
