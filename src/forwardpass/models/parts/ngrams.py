"""Loads Qwen4's memory of n-grams, but not its table, which can be over 100 GB."""

import bisect
from dataclasses import replace
from functools import partial
from itertools import accumulate, count, takewhile
from typing import cast

import numpy as np

from forwardpass.arrays import Bytes
from forwardpass.backends.step import RECENT
from forwardpass.checkpoint.tensor import Extent, Tensor
from forwardpass.errors import ModelError
from forwardpass.models.blocks.ngrams import NgramMemory, NgramTable
from forwardpass.models.loading.loader import Loader
from forwardpass.models.loading.names import Names, Stored, plus_one
from forwardpass.models.loading.settings import Settings
from forwardpass.models.loading.shelf import Shape, Shelf
from forwardpass.models.loading.translation import Translation
from forwardpass.models.parts.streams import stream_count, stream_norm

LAYERS, _SIZE = "ple.layers", "embedding_length_per_layer_input"
# GGUF has these among its settings, one layer's after another's; safetensors, as tensors.
_CONSTANTS = {
    "ple.layer_multipliers": "layer_multipliers",
    "ple.head_offsets": "ngram_heads_offsets",
    "ple.head_vocab_sizes": "ngram_heads_vocab_sizes",
}


def load_ngrams(load: Loader, layer: Loader) -> NgramMemory | None:
    """`load` is the whole model's view, in which lists are still lists."""
    settings = load.settings
    layers = settings.each(LAYERS, partial(Settings.count, low=0)) if LAYERS in settings else []
    if layer.index not in layers:
        return None
    table, streams = _table(load, layer, layers.index(layer.index)), stream_count(load)
    width, gap = layer.width, len(table.multipliers)
    taps = layer.tensor("ple_conv1d.weight", (streams * width, settings.count("ple.conv_kernel")))
    reach = (taps.shape[1] - 1) * gap + 1  # its taps lie a whole n-gram apart
    spaced = taps.map(
        lambda t: np.kron(t, np.arange(gap) == 0)[:, :reach], (streams * width, reach)
    )
    return NgramMemory(
        table,
        layer.linear("ple_key", (streams * width, table.width)),
        layer.linear("ple_value", (width, table.width)),
        stream_norm(layer, "ple_norm_key"),
        stream_norm(layer, "ple_norm_query"),
        Tensor.of("constant", np.eye(streams).repeat(width, axis=1) / width**0.5),
        stream_norm(layer, "ple_norm_conv"),
        spaced,
    )


def _table(load: Loader, layer: Loader, number: int) -> NgramTable:
    settings, saved = load.settings, load.weights.in_gguf_form
    longest = settings.count("ple.ngram_size", low=2, high=RECENT)
    heads = (longest - 1) * settings.count("ple.heads_per_ngram", high=128)
    multipliers, starts, lengths = (
        _constants(load, layer, key, number, size)
        for key, size in zip(_CONSTANTS, (longest, heads, heads), strict=True)
    )
    # GGUF's name for the first layer's table is outside the layers.
    own = layer.full_name("ple_embd.weight")
    name = own if number else "per_layer_token_embd.weight"
    rows = max(map(sum, zip(starts, lengths, strict=True)))
    if load.weights.translation:
        table = load.weights.take(own, (rows, settings.count(_SIZE)))
        saved[name] = saved.pop(own)
    else:
        rows = max(rows, load.weights.stored_rows(name))  # it is padded
        table = load.weights.take(name, (rows, settings.count(_SIZE)))
    if min(lengths) < 1:
        raise settings.invalid("ple.head_vocab_sizes", "above 0")
    settings.allow("ple.image_token_id")
    return NgramTable(
        table, multipliers, starts, lengths, settings.count("ple.eos_token_id", low=0)
    )


def _constants(load: Loader, layer: Loader, key: str, number: int, size: int) -> tuple[int, ...]:
    settings = load.settings
    if load.weights.translation:
        numbers = load.weights.take(layer.full_name(key), (size,)).read().view(np.int64).tolist()
        del load.weights.in_gguf_form[layer.full_name(key)]
        stated = cast(dict[str, list[int]], load.gguf.metadata)
        stated.setdefault(settings.prefix + key, []).extend(numbers)
        settings, number = settings.overriding({key: numbers}), 0
    every = settings.each(key, partial(Settings.count, low=0, high=(1 << 63) - 1))
    if len(every) < (number + 1) * size:
        raise settings.invalid(key, f"a list of {size} for each layer with n-grams")
    return tuple(every[number * size :][:size])


def add_ngrams(to: Translation) -> None:
    config = to.config
    # Only for making the hash's constants, which are stored.
    config.allow("seed", "ngram_vocab_size_base", "make_ngram_vocab_size_divisible_by")
    config.allow("split_ngram_parts", "number_of_conv_states")
    longest, each = config.count("ngram_size", 3, low=2), config.count("heads_per_ngram", 8)
    width = config.count("ple_embed_dim", to.metadata["embedding_length"])
    taps = config.count("ple_conv_kernel_size", 4)
    if "ple_layer_ids" not in config or not config.values["ple_layer_ids"]:
        return
    numbers = config.each("ple_layer_ids", partial(Settings.count, high=to.layers))
    ends = config.values.get("eos_token_id")
    first_end = config.overriding(
        {"eos_token_id": ends[0] if ends and type(ends) is list else ends}
    )
    to.metadata |= {
        LAYERS: sorted({number - 1 for number in numbers}),
        "ple.ngram_size": longest,
        "ple.heads_per_ngram": each,
        "ple.conv_kernel": taps,
        "ple.eos_token_id": first_end.count("eos_token_id", low=0),
        _SIZE: width // ((longest - 1) * each),
    }


def _integers(shelf: Shelf, name: str, shape: Shape) -> Tensor:
    tensor = shelf.tensors.get(name)
    if not tensor or (tensor.type, tensor.shape) != ("I64", shape):
        raise ModelError(
            f"{shelf.label} lacks {shape[0]} 64-bit integers as {name!r}; download it again"
        )
    shelf.discard(name)
    return tensor


def _shards(shelf: Shelf, name: str, shape: Shape) -> Tensor:
    """One tensor, of at least these rows, that reads from whichever shards hold what is asked."""
    numbered = (name.replace(".weight", f".shard_{i}.weight") for i in count())
    names = list(takewhile(shelf.tensors.__contains__, numbered)) or [name]
    stored = [shelf.tensors[n].shape[:1] if n in shelf.tensors else shape[:1] for n in names]
    shards = [shelf.take(n, (*rows, shape[1])) for n, rows in zip(names, stored, strict=True)]
    rows = sum(shard.shape[0] for shard in shards)
    if rows < shape[0] or len({shard.type for shard in shards}) > 1:
        raise ModelError(f"{shelf.label} lacks some of the shards of {name!r}; download it again")
    edges = [0, *accumulate(shard.nbytes for shard in shards)]

    def read(start: int, stop: int) -> Bytes:
        parts = []
        for i in range(bisect.bisect(edges, start) - 1, bisect.bisect_left(edges, stop)):
            first, end = max(start - edges[i], 0), min(stop, edges[i + 1]) - edges[i]
            parts.append(shards[i].part(first, end))
        return np.concatenate(parts)

    return replace(shards[0], shape=(rows, shape[1]), load=Extent(read, edges[-1]))


NAMES: Names = {
    **{key: Stored(f"ple.ple_embedding.{name}", _integers) for key, name in _CONSTANTS.items()},
    **{f"ple_norm_{n}": Stored(f"ple.norm_{n}", plus_one) for n in ("key", "query", "conv")},
    "ple_embd": Stored("ple.ple_embedding.ngram_embedding", _shards),
    "ple_key": "ple.key_proj",
    "ple_value": "ple.value_proj",
    "ple_conv1d": "ple.conv1d",
}
