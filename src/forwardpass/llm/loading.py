"""From the arguments of `LLM` to a running engine."""

import math
import os
import re
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, TypeGuard

from forwardpass.checkpoint.adapter import Adapter
from forwardpass.checkpoint.checkpoint import NO_MODELFILE, Checkpoint
from forwardpass.checkpoint.open import open_checkpoint
from forwardpass.convert.cache import hint_at_quant, quantized
from forwardpass.engine.start import Draft, Head
from forwardpass.errors import ModelError, RequestError
from forwardpass.llm.heads import find_predictor
from forwardpass.models.load import check_architecture, load_model, load_predictor
from forwardpass.models.model import Model
from forwardpass.sampling.settings import FALLBACKS, Sampling, is_whole
from forwardpass.text.prompt.chat import ChatFormat
from forwardpass.text.prompt.messages import read_messages
from forwardpass.text.recommended import modelfile_sampling, recommended_sampling
from forwardpass.text.tokenizer.load import load_vocabulary
from forwardpass.text.tokenizer.vocabulary import Vocabulary

if TYPE_CHECKING:
    from forwardpass.engine.kv.disk_cache import DiskSettings

Source = str | PathLike[str]
Scaled = Source | tuple[Source, float]  # an adapter, perhaps with its scale
Adapters = Scaled | Mapping[str, Scaled]


def open_model(source: Source, field: str) -> Checkpoint:
    if not isinstance(source, str | PathLike):
        raise RequestError(f"{field} must be a hub id or a path, not {source!r:.80}", field)
    return open_checkpoint(source, vet=check_architecture)


def weights_of(checkpoint: Checkpoint, quant: str | None, threads: int | None) -> Checkpoint:
    if quant is not None:
        return quantized(checkpoint, quant, threads)
    hint_at_quant(checkpoint)
    return checkpoint


def disk_cache(
    folder: Source | None, prefix_cache: bool, adapters: Mapping[str, Adapter]
) -> "DiskSettings | None":
    if folder is None:
        return None
    if not (isinstance(folder, str | PathLike) and os.fspath(folder) and "\0" not in str(folder)):
        raise RequestError(f"disk_cache must be a folder's path, not {folder!r:.80}", "disk_cache")
    if not prefix_cache:
        raise RequestError("disk_cache keeps the prefix cache; leave that on", "disk_cache")
    path = Path(os.path.abspath(os.path.expanduser(folder)))
    if not os.path.isdir(nearest := next(filter(os.path.exists, [path, *path.parents]), path)):
        raise RequestError(f"{nearest} is not a folder; give disk_cache one", "disk_cache")
    from forwardpass.engine.kv.disk_cache import DiskSettings
    from forwardpass.engine.kv.page_files import limit

    stamps = {name: adapter.stamp for name, adapter in adapters.items()}
    return DiskSettings(path, limit(), stamps)


def default_context(checkpoint: Checkpoint) -> int | None:
    context = checkpoint.modelfile.parameters.get("num_ctx")
    if not (context is None or is_whole(context)):
        raise ModelError(f"{checkpoint.name} has the num_ctx {context!r:.40}; give it a number")
    return context if context and context > 0 else None


def default_adapter(checkpoint: Checkpoint) -> dict[str, Adapter]:
    """Ollama's is a part of the model, so it goes by the model's name."""
    path = checkpoint.modelfile.adapter
    return {checkpoint.name: _open_adapter(path)} if path else {}


def chat_format(checkpoint: Checkpoint, vocabulary: Vocabulary, template: str | None) -> ChatFormat:
    modelfile = checkpoint.modelfile
    if modelfile is NO_MODELFILE:
        return ChatFormat(vocabulary, template)
    from forwardpass.text.prompt.usual import usual_template

    template = usual_template(checkpoint, vocabulary) if template is None else template
    try:
        examples = read_messages(modelfile.messages) if modelfile.messages else []
    except RequestError as error:
        raise ModelError(f"{checkpoint.name} has invalid messages of its own: {error}") from None
    return ChatFormat(vocabulary, template, modelfile.system, examples)


def default_sampling(checkpoint: Checkpoint, vocabulary: Vocabulary, rows: int) -> Sampling:
    """`rows` is the number of the model's logits."""
    values = {**FALLBACKS, **recommended_sampling(checkpoint), **modelfile_sampling(checkpoint)}
    banned = {token: -math.inf for token in sorted(vocabulary.suppressed) if token < rows}
    try:
        return Sampling(**values, logit_bias=banned or None)
    except RequestError as error:
        raise ModelError(f"{checkpoint.name} recommends an invalid setting: {error}") from None


def open_adapters(lora: Adapters | None) -> dict[str, Adapter]:
    """By name. A lone adapter is named after its file or folder."""
    if lora is None:
        return {}
    if isinstance(lora, Mapping):
        return {str(name): _open_adapter(*_with_scale(each)) for name, each in lora.items()}
    source, scale = _with_scale(lora)
    return {Path(os.path.abspath(source)).name.removesuffix(".gguf"): _open_adapter(source, scale)}


def _open_adapter(source: Source, scale: float = 1.0) -> Adapter:
    from forwardpass.checkpoint.lora import open_adapter

    return open_adapter(source, scale)


def _with_scale(adapter: Scaled) -> tuple[Source, float]:
    match adapter:
        case str() | PathLike():
            return adapter, 1.0
        case (str() | PathLike() as source, scale):
            return source, scale
    raise RequestError("lora must be a path, (path, scale), or a dict of those by name", "lora")


def is_draft_path(draft: Source | None) -> TypeGuard[Source]:
    """Whether it says where a model or a head is, rather than naming a way to draft."""
    if draft == "q4_0":  # a folder of models may well have that name
        return os.path.exists("q4_0")
    return draft not in (None, "auto", "ngram", "mtp")


def load_draft(
    draft: Source | None,
    model: Model,
    weights: Checkpoint,
    source: Checkpoint,
    vocabulary: Vocabulary,
    context: int | None,
    threads: int | None,
) -> Draft:
    """`model` is made of `weights`, which are those of `source`, perhaps quantized."""
    if draft is None:
        return None
    if draft == "ngram":
        return "ngram"
    if draft in ("auto", "mtp"):
        predictor = find_predictor(model, weights, source, insist=draft == "mtp")
        return Head(predictor, insist=draft == "mtp") if predictor else "auto"
    if not is_draft_path(draft):
        return load_model(quantized(source, "q4_0", threads, to_draft=True), context=context)
    checkpoint = open_model(draft, "draft")
    has_layers = any(re.search(r"(blk|layers|h)\.0\.", name) for name in checkpoint.tensors)
    if not has_layers and (predictor := load_predictor(checkpoint, model)):
        return Head(predictor, insist=True)
    return _draft_model(checkpoint, vocabulary, context)


def _draft_model(checkpoint: Checkpoint, vocabulary: Vocabulary, context: int | None) -> Model:
    theirs = load_vocabulary(checkpoint)
    # A family's sizes often differ in their added tokens and padding, which does no harm.
    added = {token.id for token in (*vocabulary.added, *theirs.added)}
    for token, (ours, other) in enumerate(zip(vocabulary.tokens, theirs.tokens, strict=False)):
        if ours and other and ours != other and token not in added:
            raise ModelError(
                f"{checkpoint.name} can't draft: its token {token} is {other!r}, not {ours!r}; "
                "use a model with the same tokenizer"
            )
    model = load_model(checkpoint)
    if context is None:
        return model
    return load_model(checkpoint, context=min(context, model.config.max_context))
