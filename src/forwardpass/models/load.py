"""From a checkpoint to a model. Only headers are read: a back end reads the weights."""

import logging
from collections.abc import Mapping

from forwardpass.checkpoint.checkpoint import Checkpoint
from forwardpass.checkpoint.lora import Adapter
from forwardpass.errors import ModelError
from forwardpass.models.loading.loader import Loader
from forwardpass.models.loading.settings import Settings
from forwardpass.models.loading.weights import Weights
from forwardpass.models.model import GGUFForm, Model
from forwardpass.models.registry import gguf_family, text_model

log = logging.getLogger("forwardpass")

# GGUF's switches for maths that no supported family has, each with its value for "off".
_SWITCHED_OFF = {
    "attention.causal": True,
    "attention.max_alibi_bias": 0,
    "attention.clamp_kqv": 0,
    "embedding_scale": 1,
    "residual_scale": 1,
    "logit_scale": 1,
    "expert_weights_scale": 1,
    "pooling_type": 0,
}


def load_model(
    checkpoint: Checkpoint,
    *,
    context: int | None = None,
    adapters: Mapping[str, Adapter] | None = None,
) -> Model:
    """`context` is the user's own choice, if any: LongRoPE picks its factors by it.

    A step's spans name their adapter by its key in `adapters`.
    """
    stored = Settings(checkpoint.metadata, checkpoint.name)
    if checkpoint.format == "gguf":
        family, translation = gguf_family(stored), None
        prefix = f"{family.architecture}."
        values = {
            k.removeprefix(prefix): v for k, v in stored.values.items() if k.startswith(prefix)
        }
    else:
        family, translation = text_model(stored)
        prefix, values = f"{family.architecture}.", translation.metadata
    settings = Settings(values, checkpoint.name, prefix)
    settings.require(_SWITCHED_OFF)
    weights = Weights(checkpoint, family, translation, adapters or {})
    metadata = {prefix + key: value for key, value in values.items()}
    gguf = GGUFForm(family.architecture, metadata, weights.in_gguf_form)
    model = family.build(Loader(settings, weights, gguf, context))
    weights.check_all_used()
    _check_context(checkpoint.name, model, context or 0)
    return model


def _check_context(name: str, model: Model, context: int) -> None:
    trained = model.config.max_context
    if context <= trained:
        return
    if model.embedding.positions:
        raise ModelError(
            f"{name} has embeddings for {trained} positions, so a context of {context} is too "
            f"long; ask for at most {trained}"
        )
    log.warning(
        "%s was trained on %d tokens; past that, a context of %d may give nonsense",
        name,
        trained,
        context,
    )
