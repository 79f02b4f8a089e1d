"""What a server tells of a model, whether it is loaded or not. Only headers are read for it."""

import logging
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from forwardpass.checkpoint.checkpoint import NO_MODELFILE, Modelfile
from forwardpass.checkpoint.choose import tag_in
from forwardpass.errors import ModelError
from forwardpass.llm import loading
from forwardpass.llm.purposes import Purpose
from forwardpass.llm.service import Service
from forwardpass.llm.sight import Sight
from forwardpass.models.encoders.encoder import Encoder
from forwardpass.models.load import load_model
from forwardpass.models.model import Model
from forwardpass.sampling.settings import FALLBACKS, Sampling
from forwardpass.text.prompt.infill import can_infill
from forwardpass.text.tokenizer.load import load_vocabulary


@dataclass(frozen=True, kw_only=True)
class Card:
    """A model that can't be read has only a name."""

    name: str
    adapters: tuple[str, ...] = ()
    default_adapter: str | None = None
    purpose: Purpose | None = None
    context: int = 0  # until it is loaded, what it gets if that fits
    longest_context: int = 0
    defaults: Sampling = field(default_factory=lambda: Sampling(**dict[str, Any](FALLBACKS)))
    template: str = ""
    tower_bytes: int = 0  # 0 if it can't see
    can_infill: bool = False
    modelfile: Modelfile = NO_MODELFILE

    # Of its files.
    format: str = ""
    size: int = 0
    modified: float = 0
    stamp: str = ""  # changes with them
    parameters: int = 0
    weight_type: str = ""
    metadata: Mapping[str, Any] = field(default_factory=dict)  # by GGUF's keys, without long lists


def read_card(settings: Mapping[str, Any]) -> Card:
    """Downloads whatever a `Service` with these settings would."""
    source, lora = settings["model"], settings.get("lora")
    checkpoint = loading.open_model(source, "model")
    adapters = loading.default_adapter(checkpoint) if lora is None else loading.open_adapters(lora)
    sight = Sight(source, checkpoint, load_vocabulary(checkpoint), settings.get("mmproj"))
    model = sight.join(load_model(checkpoint), settings.get("quant"))
    if loading.is_draft_path(draft := settings.get("draft")):
        loading.open_model(draft, "draft")
    vocabulary, template = sight.vocabulary, settings.get("chat_template")
    return replace(
        _from_files(sight, model, settings.get("quant")),
        adapters=tuple(adapters),
        default_adapter=None if isinstance(lora, Mapping) else next(iter(adapters), None),
        context=loading.default_context(checkpoint) or model.config.context,
        defaults=loading.default_sampling(checkpoint, vocabulary, model.config.vocab_size),
        template=loading.chat_format(checkpoint, vocabulary, template).source,
    )


def card_of(service: Service, quant: str | None) -> Card:
    return replace(
        _from_files(service.sight, service.model, quant),
        adapters=service.adapters,
        default_adapter=service.default_adapter,
        context=service.context,
        defaults=service.defaults,
        template=service.chat_template,
    )


def _from_files(sight: Sight, model: Model, quant: str | None) -> Card:
    checkpoint, types = sight.checkpoint, Counter[str]()
    for tensor in model.gguf.tensors.values():
        types[tensor.type] += tensor.size
    stated = tag_in(checkpoint.path.name)
    is_stated = checkpoint.format == "gguf" and stated != checkpoint.path.name
    statuses = [os.stat(file) for file in checkpoint.files]
    metadata = {**model.gguf.metadata, "general.architecture": model.gguf.architecture}
    return Card(
        name=checkpoint.name,
        can_infill=can_infill(sight.vocabulary),
        purpose=model.purpose if isinstance(model, Encoder) else "generate",
        longest_context=model.config.max_context,
        tower_bytes=_tower_bytes(sight),
        modelfile=checkpoint.modelfile,
        format=checkpoint.format,
        size=sum(status.st_size for status in statuses),
        modified=max(status.st_mtime for status in statuses),
        stamp=checkpoint.origin.stamp if checkpoint.origin else "",
        parameters=types.total(),
        weight_type=(quant or (stated if is_stated else types.most_common(1)[0][0])).upper(),
        metadata={k: v for k, v in metadata.items() if isinstance(v, str | int | float)},
    )


def _tower_bytes(sight: Sight) -> int:
    try:
        tower = sight.stored()
    except ModelError as error:
        logging.getLogger("forwardpass").warning("%s can't see: %s", sight.checkpoint.name, error)
        return 0
    return sum(tensor.nbytes for tensor in tower.tensors.values()) if tower else 0
