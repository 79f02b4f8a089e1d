"""Where a safetensors checkpoint keeps each tensor that GGUF names, and in what form."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from forwardpass.checkpoint.tensor import Tensor
from forwardpass.models.loading.shelf import Shape, Shelf, moved, stacked

Reader = Callable[[Shelf, str, Shape], Tensor]  # makes a tensor of this shape from a stored name


def as_stored(shelf: Shelf, name: str, shape: Shape) -> Tensor:
    return shelf.take(name, shape)


@dataclass(frozen=True)
class Stored:
    name: str
    read: Reader = as_stored
    other: str = ""  # its name in files of another age


# From a GGUF name, less its "blk.N.", to the stored one, less its layer. A pair that has no
# ".weight" or ".bias" stands for both. A stored name that starts with "/" has no prefix before it.
Names = Mapping[str, str | Stored]


def plus_one(shelf: Shelf, name: str, shape: Shape) -> Tensor:
    """A norm's weight that is stored as its difference from 1."""
    return shelf.take(name, shape).map(lambda weight: weight + 1)


def negative_exp(shelf: Shelf, name: str, shape: Shape) -> Tensor:
    """A rate of decay that is stored as the logarithm of its size."""
    return shelf.take(name, shape).map(lambda logs: -np.exp(logs))


def transposed(shelf: Shelf, name: str, shape: Shape) -> Tensor:
    """A matrix that is stored as [inputs, outputs]."""
    if len(shape) == 1:
        return shelf.take(name, shape)
    stored = shelf.take(name, (*shape[:-2], shape[-1], shape[-2]))
    return moved(stored, lambda numbers: numbers.swapaxes(-1, -2), shape)


def experts(part: str, own_name: str = "") -> Reader:
    """The "gate", "up" or "down" stack, from fused tensors or from one matrix per expert."""

    def read(shelf: Shelf, name: str, shape: Shape) -> Tensor:
        count, rows, columns = shape
        if f"{name}.down_proj" not in shelf.tensors:
            matrix = own_name or f"{part}_proj"
            return stacked(
                [shelf.take(f"{name}.{i}.{matrix}.weight", shape[1:]) for i in range(count)]
            )
        # Qwen3-VL's are [experts, inputs, outputs], which only their shape tells.
        turned = (count, columns, rows) if part == "down" else shape
        is_turned = rows != columns and shelf.tensors[f"{name}.down_proj"].shape == turned
        take = partial(transposed, shelf) if is_turned else shelf.take
        if part == "down" or f"{name}.up_proj" in shelf.tensors:
            return take(f"{name}.{part}_proj", shape)
        both = take(f"{name}.gate_up_proj", (count, 2 * rows, columns))
        return both.rows(slice(rows) if part == "gate" else slice(rows, None))

    return read


def with_reader(names: Mapping[str, str], read: Reader) -> dict[str, str | Stored]:
    return {key: Stored(name, read) for key, name in names.items()}


NORMS = {
    "output_norm": "norm",
    "attn_norm": "input_layernorm",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
}
STANDARD: Names = NORMS | {
    "token_embd": "embed_tokens",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps.weight": Stored("mlp.experts", experts("gate")),
    "ffn_up_exps.weight": Stored("mlp.experts", experts("up")),
    "ffn_down_exps.weight": Stored("mlp.experts", experts("down")),
}

# Where the text model may sit. The first three are inside a multimodal model.
_WRAPPED = ("model.language_model.", "language_model.model.", "model.text_model.")
_OF_ENCODERS = ("bert.", "distilbert.", "roberta.", "mpnet.", "nomic_bert.")
_PREFIXES = (*_WRAPPED, "model.", "transformer.", "backbone.", *_OF_ENCODERS)
_PREFIX = re.compile("|".join(map(re.escape, _PREFIXES)))


class Locator:
    """Finds GGUF's tensors among the names that one safetensors model or adapter stores."""

    def __init__(self, names: Names, layers: str, stored: Collection[str]) -> None:
        self._names, self._layers, self._stored = names, layers, stored
        found = {match[0] for match in map(_PREFIX.match, stored) if match}
        self._prefix = next((prefix for prefix in _PREFIXES if prefix in found), "")
        if "embeddings.word_embeddings.weight" in stored:  # DistilBERT's "transformer." is inside
            self._prefix = ""
        self._head = "language_model.lm_head" if self._prefix == _WRAPPED[1] else "lm_head"

    @property
    def other_parts(self) -> str:
        """A pattern for what text generation has no use for: vision and audio towers, heads
        that predict further tokens, and tables that can be computed.
        """
        pattern = r"(^|\.)(visual|mtp)\.|\.rotary_emb\.inv_freq$|\.attn\.(masked_)?bias$"
        pattern += r"|\.position_ids$"
        if self._prefix in _WRAPPED:
            pattern += f"|^(?!{re.escape(self._prefix)}|{re.escape(self._head)})"
        return pattern

    def layer(self, index: int | str) -> str:
        """How the names in a layer start."""
        return f"{self._prefix}{self._layers}.{index}."

    def find(self, name: str) -> Stored | None:
        layer, key = split_layer(name)
        module, dot, suffix = key.rpartition(".")
        if module == "output":
            return Stored(f"{self._head}.{suffix}")
        if key in self._names:
            module, dot, suffix = key, "", ""
        if module not in self._names:
            return None
        entry = self._names[module]
        stored = Stored(entry) if isinstance(entry, str) else entry
        place = self._prefix if layer is None else self.layer(layer)
        if stored.other and (other := f"{place}{stored.other}{dot}{suffix}") in self._stored:
            return Stored(other, stored.read)
        whole = stored.name[1:] if stored.name.startswith("/") else place + stored.name
        return Stored(f"{whole}{dot}{suffix}", stored.read)


def split_layer(name: str) -> tuple[str | None, str]:
    """The layer of a GGUF name, if it has one, and the rest."""
    if not name.startswith("blk."):
        return None, name
    _, layer, key = name.split(".", 2)
    return layer, key
