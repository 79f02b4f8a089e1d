"""Makes an `Encoder` of a family's layers, with the head that GGUF's keys and tensors call for."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from forwardpass.backends.ops import Ops, Value
from forwardpass.errors import ModelError
from forwardpass.models.blocks.basic import Norm
from forwardpass.models.encoders.blocks import ACTIVATIONS, Activate, activation, layer_norm
from forwardpass.models.encoders.encoder import POOLINGS, Encoder, Pooling, Purpose, Stage, Wording
from forwardpass.models.loading.loader import Loader
from forwardpass.models.loading.settings import MAX_CONTEXT, Settings
from forwardpass.models.model import Model

log = logging.getLogger("forwardpass")

VERSION = 1  # of the keys under `sentence.`
POOLING_TYPES, RANK = {1: "mean", 2: "cls", 3: "lasttoken"}, 4  # as GGUF numbers them


def as_encoder(load: Loader, model: Model, two_way: bool) -> Encoder:
    settings = load.settings
    settings.require({"sentence.version": VERSION})
    pooling_type = settings.choice("pooling_type", [0, *POOLING_TYPES, RANK], 0)
    purpose: Purpose = "rerank" if pooling_type == RANK else "embed"
    mode, width = POOLING_TYPES.get(pooling_type, "mean"), load.width
    names = _stage_names(load)

    if load.has("mlm.dense.weight"):
        purpose, stages, width = "fill", _masked_head(load, model), model.config.vocab_size
    elif two_way and load.has("cls.output.weight"):
        purpose, stages, width = "rerank", _classifier(load), 1
        usual = 1 if load.gguf.architecture == "modern-bert" else 2
        mode = POOLING_TYPES[settings.choice("classifier.pooling_type", [1, 2], usual)]
    elif purpose == "rerank" and not two_way:
        mode, stages, width = "lasttoken", _yes_or_no(load, model), 1
    else:
        if not pooling_type and "sentence.pooling" not in settings:
            log.info("%s names no pooling, so a vector is its tokens' mean", settings.label)
        width *= len(_modes(settings, mode))
        stages, width = _stages(load, names[:-1] if names[-1:] == ["normalize"] else names, width)
    if purpose == "rerank" and width != 1:
        raise ModelError(f"{settings.label} is a reranker without its head; convert it again")

    settings.allow("mlm.activation", "classifier.activation", "classifier.pooling_type")
    settings.allow("classifier.output_labels")
    for unused in (
        "pooler",
        "mlm",
        "mlm.dense",
        "mlm.norm",
        "mlm.output",
        *["cls"] * (purpose != "rerank"),
    ):
        load.weights.discard(unused)
    context = settings.count("sentence.max_tokens", model.config.context, high=MAX_CONTEXT)
    return Encoder(
        **vars(replace(model, config=replace(model.config, context=context))),
        purpose=purpose,
        two_way=two_way,
        typed=bool(getattr(model.embedding, "types", None)),
        pooling=Pooling(_modes(settings, mode), settings.flag("sentence.pools_prompt", True)),
        stages=stages,
        normalizes=purpose == "embed" and names[-1:] == ["normalize"],
        width_out=width,
        dimensions=min(settings.count("sentence.dimensions", 0, low=0), width) or None,
        wording=_wording(settings),
    )


def _modes(settings: Settings, usual: str) -> list[str]:
    if "sentence.pooling" not in settings:
        return [usual]
    return settings.each("sentence.pooling", lambda s, key: s.choice(key, list(POOLINGS)))


def _texts(settings: Settings, key: str) -> list[str]:
    return settings.each(key, lambda s, key: str(s.values[key])) if key in settings else []


def _wording(settings: Settings) -> Wording:
    tasks, prompts = _texts(settings, "sentence.tasks"), _texts(settings, "sentence.prompts")
    key = "sentence.default_task"
    return Wording(
        dict(zip(tasks, prompts, strict=False)),
        settings.choice(key, tasks) if key in settings else None,
        settings.flag("sentence.lowercase", False),
    )


def _stage_names(load: Loader) -> list[str]:
    if "sentence.version" in load.settings:
        return _texts(load.settings, "sentence.stages")
    # Other converters keep at most two dense layers, and don't say whether to normalize.
    return [*(name for name in ("dense_2", "dense_3") if load.has(f"{name}.weight")), "normalize"]


def _stages(load: Loader, names: Sequence[str], width: int) -> tuple[list[Stage], int]:
    """What follows pooling, and the width of its result."""
    stages: list[Stage] = []
    for name in names:
        if name.startswith("dense_"):
            load.settings.require({f"{name}_feat_in": width})
            outputs = load.settings.count(
                f"{name}_feat_out", load.weights.stored_rows(f"{name}.weight")
            )
            stages.append(load.linear(name, (outputs, width)))
            width = outputs
        elif name.startswith("norm_"):
            stages.append(replace(layer_norm(load, name, width), eps=1e-5))
        elif name == "normalize":
            stages.append(Norm.constant(width, 1e-24, width**-0.5))
        elif name == "relu":
            stages.append(_relu)
        elif name in ACTIVATIONS:
            stages.append(Activate(ACTIVATIONS[name]))
        else:
            raise load.settings.unsupported("sentence.stages", "those of sentence-transformers")
    return stages, width


def _relu(ops: Ops, x: Value) -> Value:
    return ops.clamp(x, 0, 3e38)


def _masked_head(load: Loader, model: Model) -> list[Stage]:
    width, rows = load.width, model.config.vocab_size
    if load.has("mlm.output.weight"):
        output = load.linear("mlm.output", (rows, width))
    else:  # tied to the embeddings
        output = replace(model.head, bias=load.optional("mlm.output.bias", (rows,)))
    return [
        load.linear("mlm.dense", (width, width)),
        activation(load.settings, "mlm.activation"),
        layer_norm(load, "mlm.norm", biased=False),
        output,
    ]


def _classifier(load: Loader) -> list[Stage]:
    width, settings, stages = load.width, load.settings, list[Stage]()
    if (labels := load.weights.stored_size("cls.output.weight") // width) > 1:
        raise ModelError(
            f"{settings.label} is a classifier with {labels} labels, which is not supported; "
            "a reranker has one"
        )
    if load.has("cls.weight"):
        usual = "gelu" if load.gguf.architecture == "modern-bert" else "tanh"
        stages.append(load.linear("cls", (width, width)))
        kind = settings.choice("classifier.activation", ["relu", *ACTIVATIONS], usual)
        stages.append(_relu if kind == "relu" else Activate(ACTIVATIONS[kind]))
    else:
        log.warning(
            "%s lacks the layer before its classifier, which llama.cpp's converter drops from "
            "BERT. Its scores will differ from the original's; use that, with `quant`",
            settings.label,
        )
    if load.has("cls.norm.weight"):
        stages.append(layer_norm(load, "cls.norm", biased=False))
    return [*stages, load.linear("cls.output", (1, width))]


def _yes_or_no(load: Loader, model: Model) -> list[Stage]:
    """A language model's score is by how much its logit for "yes" beats that for "no"."""
    name, settings = "cls.output.weight", load.settings
    settings.allow("sentence.answers")
    if load.has(name):
        rows = min(load.weights.stored_size(name) // load.width, 2) or 1
        head = load.linear("cls.output", (rows, load.width))
    else:
        read = partial(Settings.count, low=0, high=model.config.vocab_size - 1)
        head = model.head.outputs(settings.each("sentence.answers", read)[:2])
        # Which rows these are depends on the tokenizer too, so no packed file may keep them.
        head = replace(head, weight=replace(head.weight, origin=None))
        load.weights.in_gguf_form[name] = head.weight
        load.weights.in_gguf_form.pop("output.weight", None)
    return [head, _first_less_second] if head.weight.shape[0] == 2 else [head]


def _first_less_second(ops: Ops, x: Value) -> Value:
    return ops.add(ops.columns(x, 0, 1), ops.mul(ops.columns(x, 1, 2), -1.0))
