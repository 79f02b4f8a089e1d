"""From what a user calls a model to its metadata and tensors."""

import logging
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

from forwardpass.checkpoint.checkpoint import Checkpoint
from forwardpass.checkpoint.choose import (
    COMPANIONS,
    choose_gguf,
    gguf_files,
    gguf_models,
    is_side_file,
    parts_of,
    tag_in,
)
from forwardpass.checkpoint.file import (
    MAX_CONFIG_BYTES,
    MAX_INDEX_BYTES,
    File,
    LocalFile,
    damaged,
    not_weights,
    read_json,
)
from forwardpass.checkpoint.gguf_file import MAGIC, read_general, read_gguf
from forwardpass.checkpoint.hub import from_hub
from forwardpass.checkpoint.safetensors_file import is_safetensors, read_safetensors
from forwardpass.checkpoint.store import Folder, Store
from forwardpass.checkpoint.tensor import Origin, Tensor
from forwardpass.errors import ModelError
from forwardpass.stamps import digest

log = logging.getLogger("forwardpass")
T = TypeVar("T")
Vet = Callable[[Checkpoint], object]

OLLAMA = "ollama:"
_CONFIG, _WEIGHTS, _INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
# As pasted from a browser: the page of a repository, of its files, or of one GGUF file.
_HUB_PAGE = re.compile(
    r"(?:https://)?(?:huggingface|hf)\.co/(?P<id>.+?)"
    r"(?:/tree/main|/(?:blob|resolve)/main/(?P<file>.+\.gguf))?/?(?:\?download=true)?"
)
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def open_checkpoint(
    model: str | os.PathLike[str], *, headers_only: bool = False, vet: Vet | None = None
) -> Checkpoint:
    """Opens `ollama:NAME`, a file, a folder or a hub id. The last two may end in a type: `:Q8_0`.

    With `headers_only`, no weights are downloaded, so the tensors' data may be out of reach.
    Before any are, `vet` sees the config or the header's first keys, and may raise.
    """
    path = Path(os.path.expanduser(model))
    if os.path.exists(path) and not os.path.isdir(path):
        return _open_file(path)
    if isinstance(model, str) and model.startswith(OLLAMA) and not os.path.exists(path):
        return _open_from_ollama(model)
    return with_store(model, partial(_open_store, vet=vet), headers_only=headers_only)


def with_store(
    model: str | os.PathLike[str],
    read: Callable[[Store, str | None], T],
    *,
    headers_only: bool = False,
) -> T:
    """`read` of the folder or hub repository that `model` names, and of what follows its colon."""
    text = os.fspath(model)
    source, colon, tag = _without_site(text).rpartition(":")
    if os.path.isdir(os.path.expanduser(text)):
        source, tag = text, ""
    elif not colon:
        source, tag = tag, ""
    if os.path.isdir(folder := os.path.expanduser(source)):
        return read(Folder(Path(folder)), tag or None)
    is_file_name = not tag and source.lower().endswith((".gguf", ".safetensors", ".bin"))
    if isinstance(model, str) and _HUB_ID.fullmatch(source) and not is_file_name:
        return from_hub(source, lambda store: read(store, tag or None), headers_only)
    raise ModelError(f"{text!r} does not exist; give a GGUF file, a model's folder or a hub id")


def open_cached(repository: Folder) -> Checkpoint:
    """Its safetensors, or an error if any file of them is yet to be downloaded."""
    if _CONFIG not in repository.names or not any(map(_is_shard, repository.names)):
        raise _no_model(repository, None)
    return _open_safetensors(repository)


def _without_site(model: str) -> str:
    page = _HUB_PAGE.fullmatch(model)
    return ":".join(filter(None, page.group("id", "file"))) if page else model


def _open_store(store: Store, tag: str | None, vet: Vet | None) -> Checkpoint:
    if not tag and _CONFIG in store.names and any(map(_is_shard, store.names)):
        return _open_safetensors(store, vet=vet)
    if not gguf_files(store.names):
        raise _no_model(store, tag)

    @cache
    def general(name: str) -> Mapping[str, Any]:
        return read_general(store.peek(name)) if name in store.names else {}

    chosen = choose_gguf(store.label, store.names, tag, lambda name: _is_model(general(name)))
    if vet and general(chosen) and not (store.folder / chosen).exists():
        vet(Checkpoint(store.name, "gguf", store.folder / chosen, general(chosen), {}))
    name = f"{store.name}:{tag}" if tag else store.name
    checkpoint = _open_gguf(name, _open_parts(store, parts_of(chosen)))
    if not tag:
        tags = {tag_in(other) for other in gguf_models(store.names) if other != chosen}
        others = ", ".join(sorted(tags))
        log.info(
            "Using %s%s", chosen, others and f"; for another, add :TYPE to the name ({others})"
        )
    return checkpoint


def _is_model(general: Mapping[str, Any]) -> bool:
    is_beside = general.get("general.architecture") in ("clip", "eagle3", "dflash", "dspark")
    return not is_beside and general.get("general.type") not in ("mmproj", "adapter", "imatrix")


def _open_from_ollama(model: str) -> Checkpoint:
    from forwardpass.checkpoint.ollama import find_in_ollama

    paths, modelfile = find_in_ollama(model.removeprefix(OLLAMA))
    return replace(_open_gguf(model, [LocalFile(path) for path in paths]), modelfile=modelfile)


def _open_file(path: Path) -> Checkpoint:
    file = LocalFile(path)
    if file.head(4) == MAGIC:
        parts = parts_of(path.name)
        files = [file] if len(parts) == 1 else _open_parts(Folder(path.parent), parts)
        name = path.name if len(parts) == 1 else path.name.rsplit("-", 3)[0]
        return _open_gguf(name.removesuffix(".gguf"), files)
    if not is_safetensors(file):
        raise not_weights(file, "GGUF or safetensors")
    folder = Folder(path.parent)
    if _CONFIG not in folder.names:
        raise ModelError(f"{path} has no {_CONFIG} beside it; give the model's whole folder")
    return _open_safetensors(folder, path.name)


def _open_gguf(name: str, files: Sequence[File]) -> Checkpoint:
    origin = _origin(name, files)
    headers = [read_gguf(file, origin) for file in files]
    for number, (file, (metadata, _)) in enumerate(zip(files, headers, strict=True)):
        stated = metadata.get("split.no", 0), metadata.get("split.count") or 1
        if stated != (number, len(files)):
            raise ModelError(
                f"{file.path} is a part of a split model, but not the one that its name says; "
                "keep the parts together under their names, NAME-00001-of-0000N.gguf"
            )
    metadata, tensors = headers[0][0], _merge(files, (tensors for _, tensors in headers))
    if metadata.get("split.tensors.count", len(tensors)) != len(tensors):
        raise damaged(files[0].path, "its parts don't add up to split.tensors.count")
    paths = tuple(file.path for file in files)
    return Checkpoint(name, "gguf", paths[0], metadata, tensors, paths, origin=origin)


def _origin(name: str, files: Sequence[File], config: object = None) -> Origin:
    path = Path(os.path.realpath(files[0].path))
    return Origin(name, path, digest(config, [file.stamp for file in files]))


def _open_safetensors(store: Store, given: str | None = None, vet: Vet | None = None) -> Checkpoint:
    store.fetch([file for file in (_CONFIG, _INDEX) if file in store.names])
    config = read_json(store.folder / _CONFIG, MAX_CONFIG_BYTES)
    _refuse_quantized(store.label, config)
    index = _read_index(store.folder / _INDEX) if _INDEX in store.names else {}
    if given and given not in index.values():
        index, shards = {}, [given]
    elif not given and _WEIGHTS in store.names:  # as in transformers, it wins over an index
        index, shards = {}, [_WEIGHTS]
    else:
        shards = sorted(set(index.values())) or _lone_shard(store)
    if vet and not all(os.path.exists(store.folder / shard) for shard in shards):
        vet(Checkpoint(store.name, "safetensors", store.folder, config, {}))
    store.fetch([file for file in store.names if COMPANIONS.fullmatch(file)])
    if "vocab.txt" in store.names and "tokenizer.json" not in store.names:
        store.fetch(["vocab.txt"])
    files = _open_parts(store, shards)
    origin = _origin(store.name, files, config)
    tensors = _merge(files, (read_safetensors(file, origin) for file in files))
    for tensor, shard in index.items():
        if tensor not in tensors:
            raise damaged(store.folder / shard, f"it lacks {tensor!r:.200}, which the index lists")
    paths = tuple(store.folder / file for file in (_CONFIG, *shards))
    checkpoint = Checkpoint(
        store.name, "safetensors", store.folder, config, tensors, paths, origin=origin
    )
    if "modules.json" not in store.names:
        return checkpoint
    from forwardpass.checkpoint.sentence_folder import with_modules

    return with_modules(checkpoint, store)


def _is_shard(name: str) -> bool:
    is_weights = name.endswith(".safetensors") and "/" not in name
    return name == _INDEX or (is_weights and not is_side_file(name))


def _lone_shard(store: Store) -> list[str]:
    shards = list(filter(_is_shard, store.names))
    if len(shards) > 1:
        raise ModelError(f"{store.label} has several safetensors files but no {_INDEX}; add it")
    return shards


def _read_index(path: Path) -> dict[str, str]:
    """Which shard holds each tensor."""
    index = read_json(path, MAX_INDEX_BYTES).get("weight_map")
    if not isinstance(index, dict) or not all(isinstance(shard, str) for shard in index.values()):
        raise damaged(path, "it has no weight_map from tensors to file names")
    return index


def _open_parts(store: Store, parts: Sequence[str]) -> Sequence[File]:
    present = set(store.names)
    for part in parts:
        if part not in present:
            raise ModelError(
                f"{store.label} lacks the part {part!r:.200}; download all of the model"
            )
    return store.open(parts)


def _merge(files: Sequence[File], parts: Iterable[dict[str, Tensor]]) -> dict[str, Tensor]:
    merged: dict[str, Tensor] = {}
    for file, tensors in zip(files, parts, strict=True):
        if repeated := merged.keys() & tensors.keys():
            raise damaged(file.path, f"another part has the tensor {min(repeated)!r} too")
        merged |= tensors
    return merged


def _refuse_quantized(label: str, config: Mapping[str, Any]) -> None:
    """Of the quantized forms of safetensors, only gpt-oss's MXFP4 is read."""
    settings = config.get("quantization_config")
    if settings:
        method = settings.get("quant_method") if isinstance(settings, dict) else None
        if method != "mxfp4":
            raise ModelError(
                f"{label} is quantized with {method or 'an unnamed method'!r:.40}, which is not "
                "supported; use the model's GGUF or BF16 version"
            )


def _no_model(store: Store, tag: str | None) -> ModelError:
    if tag:
        cause = f"has no GGUF files to take :{tag} from; drop that, and use `quant` to quantize it"
    elif "adapter_config.json" in store.names:
        cause = "is a LoRA adapter; give its base as the model, and this as `lora`"
    elif any(map(_is_shard, store.names)):
        cause = f"has weights but no {_CONFIG}; download all of the model"
    elif any(name.endswith((".bin", ".pt", ".pth", ".ckpt")) for name in store.names):
        cause = "has only pickled weights, which could run code; use a safetensors or GGUF version"
    else:
        cause = "has no safetensors or GGUF weights; check the name, or download the model again"
    return ModelError(f"{store.label} {cause}")
