"""What sentence-transformers saves beside a model: the stages that follow it, and their weights."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from forwardpass.checkpoint.checkpoint import Checkpoint, Module
from forwardpass.checkpoint.file import MAX_CONFIG_BYTES, damaged, read_json, read_json_list
from forwardpass.checkpoint.safetensors_file import read_safetensors
from forwardpass.checkpoint.store import Store

_MOST_MODULES = 64
_SUBFOLDER = re.compile(r"(\w[\w .-]{0,99})?")
# The settings of the whole, and those of the transformer under each of the names they have had.
_SETTINGS = re.compile(r"config_sentence_transformers\.json|sentence_[\w-]+_config\.json")


def with_modules(checkpoint: Checkpoint, store: Store) -> Checkpoint:
    """The first module, which is the transformer, gets the settings of the whole too."""
    store.fetch(["modules.json"])
    listing = store.folder / "modules.json"
    files, tensors, modules = [*checkpoint.files, listing], dict(checkpoint.tensors), []

    def present(name: str) -> bool:
        """A local folder lists none of its subfolders' files."""
        if is_there := name in store.names or (store.folder / name).is_file():
            files.append(store.folder / name)
        return is_there

    present("tokenizer_config.json")  # it may state the longest input
    for kind, path in _entries(listing):
        names = [f"{path}/config.json"] if path else filter(_SETTINGS.fullmatch, store.names)
        config: dict[str, Any] = {}
        for name in filter(present, names):
            store.fetch([name])
            config |= read_json(store.folder / name, MAX_CONFIG_BYTES)
        if path and present(weights := f"{path}/model.safetensors"):
            stored = read_safetensors(store.open([weights])[0])
            tensors |= {f"{path}/{name}": tensor for name, tensor in stored.items()}
        modules.append(Module(kind, path, config))
    return replace(checkpoint, tensors=tensors, files=tuple(files), modules=tuple(modules))


def _entries(listing: Path) -> list[tuple[str, str]]:
    entries = []
    for entry in read_json_list(listing, MAX_CONFIG_BYTES):
        match entry:
            case {"type": str(kind), "path": str(path)} if _SUBFOLDER.fullmatch(path):
                entries.append((kind, path))
            case _:
                raise damaged(listing, "each module must have a type, and a subfolder as its path")
    if not 0 < len(entries) <= _MOST_MODULES:
        raise damaged(listing, f"it must list from 1 to {_MOST_MODULES} modules")
    return entries
