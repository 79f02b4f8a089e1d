"""From a float checkpoint to a GGUF file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from forwardpass.checkpoint.checkpoint import Checkpoint
from forwardpass.checkpoint.tensor import Tensor
from forwardpass.convert.mix import Mix, choose_types
from forwardpass.convert.outliers import with_even_inputs
from forwardpass.convert.towers import seeing_metadata
from forwardpass.convert.writer import write_gguf
from forwardpass.errors import RequestError
from forwardpass.models.encoders.encoder import Encoder
from forwardpass.models.load import load_model, usable_predictor
from forwardpass.models.loading.heads import with_predictor
from forwardpass.quant.types import FLOAT_TYPES
from forwardpass.text.tokenizer.to_gguf import tokenizer_metadata

# What describes the source file, and not the model.
_NOT_COPIED = ("split.", "quantize.", "general.alignment")


class Contents(NamedTuple):
    metadata: Mapping[str, Any]
    tensors: Mapping[str, Tensor]
    types: Mapping[str, str]  # that the tensors are to be stored as


def export(
    checkpoint: Checkpoint, mix: Mix, path: Path, threads: int, *, tokenizer: bool = True
) -> None:
    """With its `tokenizer`, the file stands alone, and llama.cpp can run it."""
    write_gguf(path, *contents(checkpoint, mix, tokenizer=tokenizer), threads)


def contents(checkpoint: Checkpoint, mix: Mix, *, tokenizer: bool) -> Contents:
    """What the file is to hold. A model that can't be exported is refused here."""
    if not mix.rounds_twice:
        _check_unrounded(checkpoint)
    model = load_model(checkpoint)  # refuses what we could not run afterwards
    if checkpoint.format == "gguf":
        metadata, tensors = _copied(checkpoint.metadata), checkpoint.tensors
    else:
        predictor = usable_predictor(checkpoint, model)
        form = with_predictor(model, predictor) if predictor else model.gguf
        metadata, tensors = dict(form.metadata), form.tensors
        metadata["general.architecture"] = model.gguf.architecture
        metadata["general.name"] = checkpoint.name.rpartition("/")[2]
        if tokenizer:
            metadata = seeing_metadata(checkpoint, metadata)
            metadata |= tokenizer_metadata(
                checkpoint, model.config.vocab_size, isinstance(model, Encoder)
            )
    if isinstance(model, Encoder) and not tokenizer:
        tensors = with_even_inputs(tensors)
    metadata |= {"general.file_type": mix.file_type, "general.quantization_version": 2}
    return Contents(metadata, tensors, choose_types(mix, metadata, tensors))


def _copied(metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in metadata.items() if not key.startswith(_NOT_COPIED)}


def _check_unrounded(checkpoint: Checkpoint) -> None:
    stored = {tensor.type for tensor in checkpoint.tensors.values()}
    if checkpoint.format == "gguf" and (quantized := stored - {*FLOAT_TYPES, "MXFP4"}):
        raise RequestError(
            f"{checkpoint.name} is already quantized ({', '.join(sorted(quantized))}), and "
            "rounding twice costs quality; use it as it is, or start from its BF16 version",
            "quant",
        )
