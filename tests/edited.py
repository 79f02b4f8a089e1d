"""Tiny checkpoints with changes made in memory. None removes a tensor or a GGUF setting."""

from dataclasses import replace

import passes
import tiny

from forwardpass.checkpoint.open import open_checkpoint


def edited(family, tensors=None, **config):
    checkpoint = open_checkpoint(tiny.path(family))
    metadata = {**checkpoint.metadata, **config}
    return replace(checkpoint, metadata=metadata, tensors=_merged(checkpoint.tensors, tensors))


def in_gguf(source, tensors=None, settings=None):
    """A family's or a folder's model as a GGUF file opens. `settings` lack the architecture."""
    checkpoint = open_checkpoint(tiny.path(source) if source in tiny.FAMILIES else source)
    form = passes.load(checkpoint).gguf
    metadata = {"general.architecture": form.architecture, **form.metadata}
    metadata = _merged(
        metadata, {f"{form.architecture}.{k}": v for k, v in (settings or {}).items()}
    )
    return replace(
        checkpoint, format="gguf", metadata=metadata, tensors=_merged(form.tensors, tensors)
    )


def _merged(items, changes):
    return {key: item for key, item in {**items, **(changes or {})}.items() if item is not None}
