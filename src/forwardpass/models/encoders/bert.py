"""BERT, DistilBERT, RoBERTa and XLM-RoBERTa: learned positions, and a norm after each block."""

from dataclasses import replace
from functools import partial

from forwardpass.checkpoint.tensor import Tensor
from forwardpass.models.blocks.attention import Attention
from forwardpass.models.blocks.basic import Block
from forwardpass.models.blocks.positions import LearnedPositions
from forwardpass.models.encoders.blocks import (
    ACTIVATIONS,
    NO_NORM,
    NormedEmbedding,
    PostNormLayer,
    activation,
    layer_norm,
)
from forwardpass.models.loading.family import Family
from forwardpass.models.loading.loader import Loader
from forwardpass.models.loading.names import Names, Stored, with_reader
from forwardpass.models.loading.settings import MAX_CONTEXT, MAX_LAYERS, Settings
from forwardpass.models.loading.shelf import Shape, Shelf
from forwardpass.models.loading.translation import Translation
from forwardpass.models.model import Layer, Model, Sublayer


def build(load: Loader, by_distance: Tensor | None = None) -> Model:
    width, layers = load.width, []
    for layer in load.layers():
        attention = layer.attention(None, layer.projections(biased=True), biased=True)
        attention = replace(attention, by_distance=by_distance)
        kind = activation(load.settings, "hidden_activation").kind
        layers.append(post_norm(layer, attention, layer.ungated(kind, biased=True)))
    positions = LearnedPositions(load.tensor("position_embd.weight", (load.max_context, width)))
    return load.model(layers, replace(embedding(load), positions=positions), NO_NORM)


def post_norm(layer: Loader, attention: Attention, feed_forward: Block) -> Layer:
    return PostNormLayer(
        Sublayer(NO_NORM, attention),
        feed_forward=Sublayer(NO_NORM, feed_forward),
        mid_norm=layer_norm(layer, "attn_output_norm"),
        end_norm=layer_norm(layer, "layer_output_norm"),
    )


def embedding(load: Loader, biased: bool = True) -> NormedEmbedding:
    name, types = "token_types.weight", None
    if load.has(name):
        count = load.weights.stored_size(name) // load.width or 1
        types = LearnedPositions(load.tensor(name, (count, load.width)))
    norm = layer_norm(load, "token_embd_norm", biased=biased)
    return NormedEmbedding(**vars(load.embedding()), norm=norm, types=types)


def from_bert(config: Settings, has_types: bool = True) -> Translation:
    config.require({"position_embedding_type": "absolute", "add_cross_attention": False})
    config.require({"is_decoder": False, "directionality": "bidi"})
    config.allow("type_vocab_size", "output_past", *_OF_THE_FIRST_POOLER)
    act = config.choice("hidden_act", list(ACTIVATIONS), "gelu")
    metadata = {
        "vocab_size": config.count("vocab_size"),
        "block_count": config.count("num_hidden_layers", high=MAX_LAYERS),
        "context_length": config.count("max_position_embeddings", 512, high=MAX_CONTEXT),
        "embedding_length": config.count("hidden_size"),
        "feed_forward_length": config.count("intermediate_size"),
        "attention.head_count": config.count("num_attention_heads"),
        "attention.layer_norm_epsilon": config.number("layer_norm_eps", 1e-12),
        "hidden_activation": act,
        "mlm.activation": act,
    }
    return Translation(config, metadata, {*HEAD_BIASES, *["token_types.weight"] * has_types})


def from_roberta(config: Settings, has_types: bool = True) -> Translation:
    """Its positions start after the id of its padding token."""
    to = from_bert(config, has_types)
    unused = config.count("pad_token_id", 1, low=0, high=to.metadata["context_length"] - 2) + 1
    to.metadata |= {"context_length": to.metadata["context_length"] - unused}
    to.metadata |= {"mlm.activation": "gelu"}
    read = partial(_without_first_rows, unused)
    to.names["position_embd"] = Stored("embeddings.position_embeddings", read)
    return to


def from_distilbert(config: Settings) -> Translation:
    """BERT without token types, under other keys."""
    config.allow("sinusoidal_pos_embds", "tie_weights_")  # the positions are stored either way
    renamed = {
        "num_hidden_layers": config.count("n_layers", high=MAX_LAYERS),
        "hidden_size": config.count("dim"),
        "intermediate_size": config.count("hidden_dim"),
        "num_attention_heads": config.count("n_heads"),
        "hidden_act": config.choice("activation", list(ACTIVATIONS), "gelu"),
    }
    to = from_bert(config.overriding(renamed), has_types=False)
    to.metadata["classifier.activation"] = "relu"
    return to


def _without_first_rows(count: int, shelf: Shelf, name: str, shape: Shape) -> Tensor:
    return shelf.take(name, (count + shape[0], shape[1])).rows(slice(count, None))


def _gamma_or_weight(shelf: Shelf, name: str, shape: Shape) -> Tensor:
    """The first checkpoints have TensorFlow's names for a norm's tensors."""
    old = name.replace(".weight", ".gamma").replace(".bias", ".beta")
    return shelf.take(old if old in shelf.tensors else name, shape)


def _decoders_or_own(shelf: Shelf, name: str, shape: Shape) -> Tensor:
    """A head has its last bias under two names, and files keep either or both."""
    return shelf.take(name if name in shelf.tensors else name.replace(".decoder.", "."), shape)


_OF_THE_FIRST_POOLER = [
    f"pooler_{key}"
    for key in ("fc_size", "num_attention_heads", "num_fc_layers", "size_per_head", "type")
]
HEAD_BIASES = ("cls.bias", "cls.output.bias", "mlm.dense.bias", "mlm.norm.bias", "mlm.output.bias")
_NORMS = {
    "token_embd_norm": "embeddings.LayerNorm",
    "attn_output_norm": "attention.output.LayerNorm",
    "layer_output_norm": "output.LayerNorm",
    "mlm.norm": "/cls.predictions.transform.LayerNorm",
}
NAMES: Names = {
    **with_reader(_NORMS, _gamma_or_weight),
    "token_embd": "embeddings.word_embeddings",
    "position_embd": "embeddings.position_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "attn_q": "attention.self.query",
    "attn_k": "attention.self.key",
    "attn_v": "attention.self.value",
    "attn_output": "attention.output.dense",
    "ffn_up": "intermediate.dense",
    "ffn_down": "output.dense",
    "pooler": "pooler.dense",
    "cls": "pooler.dense",
    "cls.output": "/classifier",
    "mlm": "/cls",
    "mlm.dense": "/cls.predictions.transform.dense",
    "mlm.output": Stored("/cls.predictions.decoder", _decoders_or_own),
}
ROBERTA_NAMES: Names = {
    **NAMES,
    "cls": "/classifier.dense",
    "cls.output": "/classifier.out_proj",
    "mlm": "/lm_head",
    "mlm.dense": "/lm_head.dense",
    "mlm.norm": "/lm_head.layer_norm",
    "mlm.output": Stored("/lm_head.decoder", _decoders_or_own),
}
_DISTILBERT_NAMES: Names = {
    **NAMES,
    **{f"attn_{part}": f"attention.{part}_lin" for part in "qkv"},
    "attn_output": "attention.out_lin",
    "attn_output_norm": "sa_layer_norm",
    "ffn_up": "ffn.lin1",
    "ffn_down": "ffn.lin2",
    "layer_output_norm": "output_layer_norm",
    "cls": "/pre_classifier",
    "mlm.dense": "/vocab_transform",
    "mlm.norm": "/vocab_layer_norm",
    "mlm.output": "/vocab_projector",
}
_ROBERTAS = dict.fromkeys(("roberta", "xlm-roberta", "camembert"), from_roberta)
FAMILIES = [
    Family("bert", build, {"bert": from_bert}, NAMES, "encoder.layer", two_way=True),
    Family("bert", build, _ROBERTAS, ROBERTA_NAMES, "encoder.layer", two_way=True),
    Family(
        "bert",
        build,
        {"distilbert": from_distilbert},
        _DISTILBERT_NAMES,
        "transformer.layer",
        two_way=True,
    ),
]
