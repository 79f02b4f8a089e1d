"""GPT-2: learned positions, LayerNorm, biases everywhere and a feed-forward with no gate."""

from dataclasses import replace

from forwardpass.models.blocks.basic import Norm
from forwardpass.models.blocks.positions import LearnedPositions
from forwardpass.models.loading.family import Family
from forwardpass.models.loading.loader import Loader
from forwardpass.models.loading.names import transposed, with_reader
from forwardpass.models.loading.settings import MAX_LAYERS, Settings
from forwardpass.models.loading.translation import GELU_TANH, Translation
from forwardpass.models.model import Layer, Model, Sublayer


def build(load: Loader) -> Model:
    width = load.width
    layers = []
    for layer in load.layers():
        attention = layer.attention(None, layer.projections(biased=True), biased=True)
        feed_forward = layer.ungated("gelu_tanh", biased=True)
        layers.append(
            Layer(
                Sublayer(_layer_norm(layer, "attn_norm"), attention),
                Sublayer(_layer_norm(layer, "ffn_norm"), feed_forward),
            )
        )
    positions = LearnedPositions(load.tensor("position_embd.weight", (load.max_context, width)))
    embedding = replace(load.embedding(), positions=positions)
    return load.model(layers, embedding, _layer_norm(load, "output_norm"))


def _layer_norm(load: Loader, name: str) -> Norm:
    return replace(load.norm(name), bias=load.tensor(f"{name}.bias", (load.width,)))


def from_gpt2(config: Settings) -> Translation:
    config.choice("activation_function", GELU_TANH, "gelu_new")
    config.require(
        {
            "scale_attn_weights": True,
            "scale_attn_by_inverse_layer_idx": False,
            "add_cross_attention": False,
        }
    )
    width = config.count("n_embd")
    metadata = {
        "vocab_size": config.count("vocab_size", 50257),
        "block_count": config.count("n_layer", high=MAX_LAYERS),
        "context_length": config.count("n_positions", 1024),
        "embedding_length": width,
        "feed_forward_length": config.count("n_inner", 4 * width),
        "attention.head_count": config.count("n_head"),
        "attention.layer_norm_epsilon": config.number("layer_norm_epsilon", 1e-5),
    }
    to = Translation(config, metadata, {"attn_qkv.weight"})
    if not config.flag("tie_word_embeddings", True):
        to.promised.add("output.weight")
    return to


_MATRICES = {
    "attn_qkv": "attn.c_attn",
    "attn_output": "attn.c_proj",
    "ffn_up": "mlp.c_fc",
    "ffn_down": "mlp.c_proj",
}
_NAMES = {
    "token_embd": "wte",
    "position_embd": "wpe",
    "attn_norm": "ln_1",
    "ffn_norm": "ln_2",
    "output_norm": "ln_f",
    **with_reader(_MATRICES, transposed),
}
FAMILIES = [Family("gpt2", build, {"gpt2": from_gpt2}, _NAMES, layers="h")]
