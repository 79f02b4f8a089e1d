"""`quant=`: quantizes a model at its first load, and keeps the result for the next."""

import hashlib
import logging
import re
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from forwardpass.checkpoint.checkpoint import Checkpoint
from forwardpass.checkpoint.open import open_checkpoint
from forwardpass.convert.mix import Mix, find_mix
from forwardpass.errors import ModelError
from forwardpass.host import cache_dir, default_threads
from forwardpass.quant.types import FLOAT_TYPES

log = logging.getLogger("forwardpass")

VERSION = 1  # raise it when a model's cached file would come out differently
_LARGE = 2_000_000_000  # bytes of float weights
_ABANDONED = 24 * 3600  # seconds without a write to a partial file


def quantized(
    checkpoint: Checkpoint, quant: str, threads: int | None = None, *, to_draft: bool = False
) -> Checkpoint:
    """The model's weights in the mix `quant`. Its tokenizer and template stay in `checkpoint`.

    Rounding twice is refused, except `to_draft`: a worse guess changes no answer.
    """
    mix = find_mix(quant)
    if checkpoint.metadata.get("general.file_type") == mix.file_type:
        return checkpoint
    if to_draft and checkpoint.format == "gguf":  # under a name that `quant=` never finds
        mix = mix._replace(name=f"{mix.name}_draft", rounds_twice=True)
    path = _cached_path(checkpoint, mix)
    try:
        result = open_checkpoint(path)
    except ModelError:  # absent or damaged
        result = _make(checkpoint, mix, path, threads or default_threads())
    return replace(result, name=checkpoint.name)


def hint_at_quant(checkpoint: Checkpoint) -> None:
    """Tells whoever loads a large float model that it could run faster."""
    tensors = checkpoint.tensors.values()
    size = sum(tensor.nbytes for tensor in tensors if tensor.type in FLOAT_TYPES)
    if size > _LARGE and 2 * size > sum(tensor.nbytes for tensor in tensors):
        log.info(
            "%s has %.1f GB of float weights: quant q8_0 would decode nearly twice as fast, "
            "and q4_k_m about three times",
            checkpoint.name,
            size / 1e9,
        )


def _cached_path(checkpoint: Checkpoint, mix: Mix) -> Path:
    """NAME-MIX-PLACE-STATE.gguf, with digests of where the source is and of its files' state."""
    statuses = [path.stat() for path in checkpoint.files]
    state = [VERSION, *((status.st_size, status.st_mtime_ns) for status in statuses)]
    place = [path.resolve() for path in checkpoint.files]
    digests = (hashlib.sha256(ascii(part).encode()).hexdigest()[:12] for part in (place, state))
    name = re.sub(r"[^\w.]+", "-", checkpoint.name, flags=re.ASCII)[-80:]
    return cache_dir() / "models" / f"{'-'.join([name, mix.name, *digests])}.gguf"


def _make(checkpoint: Checkpoint, mix: Mix, path: Path, threads: int) -> Checkpoint:
    from forwardpass.convert.export import contents  # imports `gguf`
    from forwardpass.convert.writer import CannotWrite, write_gguf

    planned = contents(checkpoint, mix, tokenizer=False)
    log.info("Quantizing %s to %s; it is kept in %s", checkpoint.name, mix.name, path.parent)
    _tidy(path)
    try:
        write_gguf(path, *planned, threads)
        return open_checkpoint(path)
    except CannotWrite:
        log.warning("That folder is full or read-only; set FORWARDPASS_CACHE to keep the result")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        write_gguf(Path(folder, path.name), *planned, threads)
        return open_checkpoint(Path(folder, path.name))  # an open file outlives its name


def _tidy(path: Path) -> None:
    """Deletes what was made from earlier states of this source, and what killed runs left."""
    with suppress(OSError):
        for other in path.parent.glob(f"{path.name.rpartition('-')[0]}-*.gguf"):
            if other != path:
                other.unlink()
        for partial in path.parent.glob("*.partial"):
            if time.time() - partial.stat().st_mtime > _ABANDONED:
                partial.unlink()
