"""Reads safetensors: the header's length, a JSON header, then the tensor data.

The `safetensors` package copies what it reads into NumPy, and has no BF16 there.
"""

import math
from typing import Any

from forwardpass.checkpoint.file import (
    MAX_DIMENSIONS,
    MAX_INDEX_BYTES,
    MAX_NAME_LENGTH,
    Entry,
    File,
    damaged,
    not_weights,
    parse_json,
    tensors_in,
)
from forwardpass.checkpoint.tensor import PLAIN_TYPES, Origin, Tensor, stored_row_bytes
from forwardpass.errors import ModelError
from forwardpass.quant.types import FLOAT_TYPES


def is_safetensors(file: File) -> bool:
    """The format has no magic number, but its ninth byte opens the JSON."""
    return file.head(9)[5:] == b"\0\0\0{"


def read_safetensors(file: File, origin: Origin | None = None) -> dict[str, Tensor]:
    if not is_safetensors(file):
        raise not_weights(file, "safetensors")
    data = 8 + int.from_bytes(file.head(8), "little")
    if data > min(file.size, MAX_INDEX_BYTES):
        raise damaged(file.path, "its header is truncated or has an impossible length")
    header = parse_json(file.head(data)[8:], file.path, MAX_INDEX_BYTES)
    header.pop("__metadata__", None)
    entries = [_entry(file, name, fields, data) for name, fields in header.items()]
    return tensors_in(file, (entry for entry in entries if 0 not in entry.shape), origin)


def _entry(file: File, name: str, fields: Any, data: int) -> Entry:
    if len(name) > MAX_NAME_LENGTH:
        raise damaged(file.path, f"its header has a name of {len(name):,} characters")
    try:  # `match` is several times slower, and a header may have 70,000 entries
        dtype, sizes, (start, stop) = fields["dtype"], fields["shape"], fields["data_offsets"]
        if type(dtype) is not str or type(sizes) is not list or len(sizes) > MAX_DIMENSIONS:
            raise TypeError
        for number in (start, stop, *sizes):
            if type(number) is not int or not 0 <= number < 1 << 63:
                raise ValueError
    except (KeyError, TypeError, ValueError):
        raise damaged(file.path, f"the header's entry for {name!r} is malformed") from None
    shape = tuple(sizes) or (1,)
    if dtype not in FLOAT_TYPES and dtype not in PLAIN_TYPES:
        raise ModelError(
            f"tensor {name!r} of {file.path} has the type {dtype[:20]!r}, which is not supported; "
            "use the model's BF16 or GGUF version"
        )
    if stop - start != math.prod(shape[:-1]) * stored_row_bytes(dtype, shape[-1]):
        raise damaged(file.path, f"the shape and the byte count of {name!r} disagree")
    return Entry(name, shape, dtype, data + start, data + stop)
