"""Kernels check no bounds, so a file that opens must be safe to read, and any other refused."""

import json
import os
import random
import struct

import pytest
from checkpoint.samples import write_folder, write_gguf

from forwardpass.checkpoint.open import open_checkpoint
from forwardpass.errors import ModelError

EXTREMES = [0, 1, 3, 31, 255, 2**16, 2**31 - 1, 2**32 - 1, 2**40, 2**63, 2**64 - 1]


@pytest.fixture(params=["gguf", "safetensors"])
def weights(request, tmp_path):
    if request.param == "gguf":
        return write_gguf(tmp_path / "m.gguf", tokens="abcd")
    return write_folder(tmp_path) / "model.safetensors"


def opens_safely(path, content):
    """Whether it opens at all."""
    path.unlink()  # the last version may still be mapped
    path.write_bytes(content)
    try:
        checkpoint = open_checkpoint(path)
    except ModelError as error:
        assert "\n" not in str(error)
        return False
    assert sum(tensor.nbytes for tensor in checkpoint.tensors.values()) <= len(content)
    for tensor in checkpoint.tensors.values():
        assert tensor.read().size == tensor.nbytes > 0
    return True


def test_every_truncation_is_refused(weights):
    content = weights.read_bytes()
    for length in [*range(500), *range(500, len(content) - 32, 61)]:  # the last 32 may be padding
        assert not opens_safely(weights, content[:length])


def test_fuzzed_headers(weights):
    rng, original = random.Random(0), weights.read_bytes()
    opened = 0
    for _ in range(1500):
        content = bytearray(original)
        for _ in range(rng.randint(1, 3)):
            at, width = rng.randrange(520), rng.choice([1, 4, 8])
            number = rng.choice([*EXTREMES, rng.getrandbits(64), ord(rng.choice("019-.[]"))])
            content[at : at + width] = struct.pack("<Q", number)[:width]
        opened += opens_safely(weights, content)
    assert 0 < opened < 1500


def safetensors_with(**fields):
    entry = {"dtype": "F32", "shape": [2, 2], "data_offsets": [0, 16]}
    header = json.dumps({"good": {**entry, "data_offsets": [16, 32]}, "t": entry | fields}).encode()
    return struct.pack("<Q", len(header)) + header + bytes(32)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html></html>", "HTML page"),
        (b"PK\x03\x04" + bytes(40), "pickle"),
        (b"tjgg" + bytes(40), "old GGML"),
        (b"plain text", "not a GGUF or safetensors file"),
        (b"GGUF" + struct.pack(">I", 3), "big-endian"),
        (b"GGUF" + struct.pack("<I", 9), "version 9"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), "claims .* tensors"),
        (b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 2**50), "bytes in a name"),
        (b"GGUF" + struct.pack("<IQQQIQ", 3, 0, 1, 0, 8, 2**50), "impossible length"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 50_000), "claims 50,000 metadata keys"),
        (b"GGUF" + struct.pack("<IQQQIIQ", 3, 0, 1, 0, 9, 8, 2**31), "items in an array"),
        (b"GGUF" + struct.pack("<IQQQIQIQ", 3, 1, 0, 0, 1, 33, 2, 0), r"Q4_0 .* shape \(33,\)"),
        (b"GGUF" + struct.pack("<IQQQIQIQ", 3, 1, 0, 0, 1, 32, 139, 0), "unknown type number 139"),
        (safetensors_with(shape=[2, 3]), "disagree"),
        (safetensors_with(shape=[-2, -2]), "malformed"),
        (safetensors_with(shape=[2.0, 2]), "malformed"),
        (safetensors_with(data_offsets=[-16, 0]), "malformed"),
        (safetensors_with(data_offsets=[0, 16, 16]), "malformed"),
        (safetensors_with(data_offsets="01"), "malformed"),
        (safetensors_with(shape="", data_offsets=[0, 4]), "malformed"),
        (safetensors_with(shape=[True, 4]), "malformed"),
        (safetensors_with(dtype=["F32"]), "malformed"),
        (safetensors_with(data_offsets=[8, 24]), "overlaps"),
        (safetensors_with(data_offsets=[32, 48]), "truncated"),
        (safetensors_with(more=[10**1000] * 5000), "1,000 digits"),
        (safetensors_with(dtype="F8_E4M3"), "F8_E4M3"),
        (struct.pack("<Q", 305) + b'{"' + b"n" * 298 + b'":{}}', "a name of 298 characters"),
        (struct.pack("<Q", 100_005) + b'{"a":' + b"[" * 100_000, "JSON is invalid"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_cause_is_named(tmp_path, content, cause):
    path = write_folder(tmp_path) / "model.safetensors"
    path.write_bytes(content)
    with pytest.raises(ModelError, match=cause):
        open_checkpoint(path)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json"])
@pytest.mark.parametrize("content", [b"", b"[]", b'{"a": ', b"\xff\xfe\0", b"<html>"])
def test_damaged_json_is_named(tmp_path, name, content):
    (write_folder(tmp_path, sharded=True) / name).write_bytes(content)
    with pytest.raises(ModelError, match=f"{name} is damaged"):
        open_checkpoint(tmp_path)


def test_an_index_names_a_file_that_no_folder_can_hold(tmp_path):
    index = write_folder(tmp_path, sharded=True) / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"t": "x" * 5000}}))
    with pytest.raises(ModelError, match=r"lacks the part 'x{199};"):
        open_checkpoint(tmp_path, vet=lambda checkpoint: None)


def test_what_would_take_gigabytes_to_parse_is_refused_unparsed(tmp_path):
    config = write_folder(tmp_path) / "config.json"
    config.write_text('{"a": [' + "[]," * 400_000 + "[]]}")
    with pytest.raises(ModelError, match=r"JSON has over .* values"):
        open_checkpoint(tmp_path)
    os.truncate(config, 20_000_000)
    with pytest.raises(ModelError, match="has 20,000,000 bytes"):
        open_checkpoint(tmp_path)
    (gguf := tmp_path / "m.gguf").write_bytes(
        b"GGUF" + struct.pack("<IQQQIQ", 3, 0, 1, 0, 8, 2**25)
    )
    os.truncate(gguf, 2**25 + 4096)
    with pytest.raises(ModelError, match="impossible length"):
        open_checkpoint(gguf)
