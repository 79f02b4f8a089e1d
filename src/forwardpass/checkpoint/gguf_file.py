"""Reads GGUF: a header of typed key-values and tensor entries, then the aligned tensor data."""

import math
import struct
from typing import Any

import numpy as np

from forwardpass.checkpoint.file import (
    MAX_DIMENSIONS,
    MAX_NAME_LENGTH,
    Entry,
    File,
    damaged,
    not_weights,
    tensors_in,
)
from forwardpass.checkpoint.tensor import Origin, Tensor
from forwardpass.errors import ModelError
from forwardpass.quant.types import TYPES, row_bytes

MAGIC = b"GGUF"
# The types of metadata values. Numbers have their code in `struct`.
_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_TYPE_NAMES = {stored.id: name for name, stored in TYPES.items()}
_MAX_HEADER_BYTES = 32 << 20  # real headers stay under 20 MB
_MAX_TENSORS = 1 << 14
_MAX_KEYS = 1 << 11
_MAX_ARRAY_ITEMS = 2_000_000  # in all arrays together; Gemma's vocabulary takes 1.3 million


def read_general(file: File) -> dict[str, Any]:
    """What a file says of its kind. Converters write that first, so little of it need be read."""
    header, metadata = _opened(file), {}
    header.number("Q")
    for _ in range(header.count("Q", _MAX_KEYS, "metadata keys")):
        key = header.name()
        if "general.architecture" in metadata and not key.startswith("general."):
            break
        metadata[key] = header.value()
    return metadata


def _opened(file: File) -> "_Header":
    if file.head(4) != MAGIC:
        raise not_weights(file, "GGUF")
    header = _Header(file)
    version = header.number("I")
    if version not in (2, 3):
        kind = "big-endian GGUF" if version in (2 << 24, 3 << 24) else f"GGUF version {version}"
        raise ModelError(f"{file.path} is {kind}; only little-endian versions 2 and 3 are read")
    return header


def read_gguf(file: File, origin: Origin | None = None) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The metadata and the tensors of one file."""
    header = _opened(file)
    tensor_count = header.count("Q", _MAX_TENSORS, "tensors")
    metadata: dict[str, Any] = {}
    for _ in range(header.count("Q", _MAX_KEYS, "metadata keys")):
        key = header.name()
        if key in metadata:
            raise damaged(file.path, f"it has the key {key!r} twice")
        metadata[key] = header.value()
    entries = [header.entry() for _ in range(tensor_count)]

    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise damaged(file.path, "general.alignment is not a power of two")
    for entry in entries:
        if entry.start % alignment:
            raise damaged(file.path, f"tensor {entry.name!r} is not aligned")
    data = header.position + -header.position % alignment
    placed = (e._replace(start=data + e.start, stop=data + e.stop) for e in entries)
    return metadata, tensors_in(file, placed, origin)


class _Header:
    """A cursor over the start of the file. The header's length is not stored, so `data` grows."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.data = b""
        self.position = len(MAGIC)
        self.items_left = _MAX_ARRAY_ITEMS

    def take(self, count: int) -> bytes:
        start, stop = self.position, self.position + count
        if len(self.data) < stop <= min(self.file.size, _MAX_HEADER_BYTES):
            self.data = self.file.head(min(stop + max(stop, 2 << 20), _MAX_HEADER_BYTES))
        if stop > len(self.data):
            raise damaged(self.file.path, "its header is truncated or has an impossible length")
        self.position = stop
        return self.data[start:stop]

    def number(self, code: str) -> Any:
        return struct.unpack("<" + code, self.take(struct.calcsize(code)))[0]

    def count(self, code: str, limit: int, what: str) -> int:
        count: int = self.number(code)
        if count > limit:
            raise damaged(self.file.path, f"its header claims {count:,} {what}")
        return count

    def name(self) -> str:
        """Of a key or a tensor."""
        length = self.count("Q", MAX_NAME_LENGTH, "bytes in a name")
        return self.take(length).decode(errors="replace")

    def string(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def strings(self, count: int) -> list[str]:
        """`string` many times over, inlined: a vocabulary is most of the time to open a file."""
        strings = []
        length_at, data, stop = struct.Struct("<Q").unpack_from, self.data, self.position
        for _ in range(count):
            start = stop + 8
            try:
                stop = start + length_at(data, stop)[0]
                data[stop - 1]  # fails where the string runs past what has been read
                strings.append(data[start:stop].decode("utf-8", "replace"))
            except (struct.error, IndexError):
                self.position = start - 8
                strings.append(self.string())
                data, stop = self.data, self.position
        self.position = stop
        return strings

    def value(self) -> Any:
        kind = self.number("I")
        if kind == _STRING:
            return self.string()
        return self.array() if kind == _ARRAY else self.number(self.code(kind))

    def array(self) -> list[Any]:
        kind = self.number("I")
        count = self.count("Q", self.items_left, "items in an array")
        self.items_left -= count
        if kind == _STRING:
            return self.strings(count)
        item = np.dtype("<" + self.code(kind))
        items: list[Any] = np.frombuffer(self.take(count * item.itemsize), item).tolist()
        return items

    def code(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise damaged(self.file.path, f"its metadata has a value of unknown type {kind}")
        return _NUMBERS[kind]

    def entry(self) -> Entry:
        """The next tensor, with offsets from the start of the data."""
        name = self.name()
        rank = self.count("I", MAX_DIMENSIONS, f"dimensions for tensor {name!r}")
        shape = tuple(reversed([self.number("Q") for _ in range(rank)])) or (1,)
        type_id, start = self.number("I"), self.number("Q")
        if type_id not in _TYPE_NAMES:
            raise ModelError(
                f"tensor {name!r} of {self.file.path} has the unknown type number {type_id}; "
                f"use a file of these types: {', '.join(TYPES)}"
            )
        type_name = _TYPE_NAMES[type_id]
        if 0 in shape or shape[-1] % TYPES[type_name].block_size:
            raise damaged(self.file.path, f"{type_name} tensor {name!r} has the shape {shape}")
        size = math.prod(shape[:-1]) * row_bytes(type_name, shape[-1])
        return Entry(name, shape, type_name, start, start + size)
