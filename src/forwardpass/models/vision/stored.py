"""A tower's settings and tensors, brought to the form of llama.cpp's mmproj files from a Hugging
Face folder, from such a file, or from inside a model of Ollama's. Only headers are read.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from forwardpass.checkpoint.checkpoint import Checkpoint
from forwardpass.checkpoint.file import MAX_CONFIG_BYTES, read_json
from forwardpass.checkpoint.tensor import Tensor
from forwardpass.errors import ModelError
from forwardpass.models.loading.settings import MAX_LAYERS, MAX_SIZE, Settings
from forwardpass.models.loading.translation import GELU_TANH
from forwardpass.models.vision.kinds import (
    GEMMA3,
    GEMMA4,
    IDEFICS3,
    QWEN3,
    USUAL_GEMMA4_TOKENS,
    Kind,
)

PREFIX = "clip.vision."
MOST_BLOCK_ROWS = 4096
MERGE = "projector.scale_factor"  # the side of the square of patches that becomes one token
EPSILON = "attention.layer_norm_epsilon"
DEEPSTACK = "is_deepstack_layers"

# From transformers' names to llama.cpp's, in this order. Ollama's lie somewhere between.
_RENAMED = {
    r"^(model\.)?(vision_tower\.vision_model|vision_tower|vision_model|visual)\.": "v.",
    r"^(multi_modal_projector|model\.multi_modal_projector|mm)\.mm_": "mm.",
    r"^mm\.input_projection_weight": "mm.input_projection.weight",
    r"^model\.embed_vision\.embedding_projection": "mm.input_projection",
    r"^model\.connector\.modality_projection\.proj": "mm.model.fc",
    r"^v\.(encoder\.layers|blocks)\.": "v.blk.",
    r"^v\.(embeddings|patch_embedder)\.": "v.",
    r"^v\.(patch_embedding|patch_embed(\.proj)?|input_proj)\.": "v.patch_embd.",
    r"^v\.(position_embedding|pos_embed)(\.weight|_table)": "v.position_embd.weight",
    r"^v\.(post_layernorm|merger\.norm)": "v.post_ln",
    r"^v\.merger\.linear_fc1": "mm.0",
    r"^v\.merger\.linear_fc2": "mm.2",
    r"\.linear\.": ".",
    r"\.linear_fc": ".fc",
    r"\.(layer_norm1|norm1|input_layernorm)\.": ".ln1.",
    r"\.(layer_norm2|norm2|pre_feedforward_layernorm)\.": ".ln2.",
    r"\.post_attention_layernorm\.": ".attn_post_norm.",
    r"\.post_feedforward_layernorm\.": ".ffn_post_norm.",
    r"\.(self_attn\.(o|out)_proj|attn\.proj|attn_output)\.": ".attn_out.",
    r"\.(?:self_attn|attn)\.(qkv|[qk]_norm|[qkv])(_proj)?\.": r".attn_\1.",
    r"\.mlp\.fc1\.": ".ffn_up.",
    r"\.mlp\.fc2\.": ".ffn_down.",
    r"\.mlp\.(gate|up|down)_proj\.": r".ffn_\1.",
}
_MAY_BE_TOWER = re.compile(r"v\.(?!clamp_data)|mm\.(?!a\.)|.*(visi?on|visual|connector|multi_mod)")


@dataclass(frozen=True)
class StoredTower:
    kind: Kind
    settings: Settings  # GGUF's keys, less the PREFIX
    tensors: Mapping[str, Tensor]

    def metadata(self) -> dict[str, Any]:
        """For a GGUF file of its own."""
        general = {"general.architecture": "clip", "general.type": "mmproj"}
        traits = {"has_vision_encoder": True, "projector_type": self.kind.name, "use_gelu": True}
        own = {PREFIX + key: value for key, value in self.settings.values.items()}
        return general | {f"clip.{key}": value for key, value in traits.items()} | own


def projector_type(checkpoint: Checkpoint) -> object:
    stated = checkpoint.metadata.get
    return stated(f"{PREFIX}projector_type") or stated("clip.projector_type")


def fits(mmproj: Checkpoint, kind: Kind, text_width: int) -> bool:
    width = mmproj.metadata.get(f"{PREFIX}projection_dim", text_width)
    return projector_type(mmproj) == kind.name and width == text_width


def stored_tower(checkpoint: Checkpoint, kind: Kind, text_width: int) -> StoredTower:
    stored = Settings(checkpoint.metadata, checkpoint.name)
    tensors = {_usual_name(n): t for n, t in checkpoint.tensors.items() if _MAY_BE_TOWER.match(n)}
    if checkpoint.format == "safetensors":
        values = _from_config(stored, processor_settings(checkpoint), kind)
        _mend_safetensors(tensors, kind, values)
    elif stored.values.get("general.architecture") == "clip":
        values = _below(stored, PREFIX)
        if projector_type(checkpoint) != kind.name:
            raise ModelError(
                f"{checkpoint.name} is a tower of the type {projector_type(checkpoint)!r:.40}, but "
                f"this model needs {kind.name!r}; give its own file as `mmproj`"
            )
        if stored.values.get("clip.use_silu"):
            raise stored.unsupported("clip.use_silu", "False")
    else:
        values = _from_ollama(stored, kind)
        if kind is GEMMA3:
            _pool_to(values, stored, stored.count("gemma3.mm.tokens_per_image", 256))
    if values.setdefault("projection_dim", text_width) != text_width:
        raise ModelError(
            f"{checkpoint.name} makes rows of {values['projection_dim']!r:.20} numbers, but the "
            f"model reads {text_width}; give this model's own tower as `mmproj`"
        )
    settings = Settings(values, checkpoint.name, PREFIX)
    if kind is QWEN3:
        _mend_qwen(tensors, settings)
    _unswap(tensors, settings.count("embedding_length"))
    return StoredTower(kind, settings, tensors)


def _usual_name(name: str) -> str:
    for pattern, usual in _RENAMED.items():
        name = re.sub(pattern, usual, name)
    return name


def _below(stored: Settings, prefix: str) -> dict[str, Any]:
    return {k.removeprefix(prefix): v for k, v in stored.values.items() if k.startswith(prefix)}


def processor_settings(checkpoint: Checkpoint) -> Settings:
    """Newer folders have them in a section of the processor's file."""
    values: dict[str, Any] = {}
    for name in ("preprocessor_config.json", "processor_config.json"):
        if (checkpoint.path / name).is_file():
            read = Settings(read_json(checkpoint.path / name, MAX_CONFIG_BYTES), checkpoint.name)
            values |= read.values if name.startswith("pre") else read.section(_SECTION).values
    return Settings(values, checkpoint.name, f"{_SECTION}.")


_SECTION = "image_processor"


def gemma4_tokens(processor: Settings) -> int:
    return processor.count("max_soft_tokens", USUAL_GEMMA4_TOKENS, high=MOST_BLOCK_ROWS)


def qwen_pixel_limits(settings: Settings) -> tuple[int, int]:
    most = settings.count("image_max_pixels", 1 << 24, high=1 << 26)
    return settings.count("image_min_pixels", min(1 << 16, most), high=most), most


def _from_config(config: Settings, processor: Settings, kind: Kind) -> dict[str, Any]:
    vision = config.section("vision_config").over(_DEFAULTS[kind])
    vision.choice(vision.first_of(["hidden_act", "hidden_activation"]), GELU_TANH, GELU_TANH[0])
    vision.require({"num_channels": 3, "in_channels": 3, "temporal_patch_size": 2})
    processor.require({"do_resize": True})
    layers = vision.count(vision.first_of(["depth", "num_hidden_layers"]), high=MAX_LAYERS)
    heads = vision.count(vision.first_of(["num_heads", "num_attention_heads"]))
    values = {
        "block_count": layers,
        "embedding_length": vision.count("hidden_size"),
        "feed_forward_length": vision.count("intermediate_size"),
        "patch_size": vision.count("patch_size"),
        "image_size": vision.count("image_size", 224),
        "attention.head_count": heads,
        EPSILON: vision.number(vision.first_of(["layer_norm_eps", "rms_norm_eps"]), 1e-6),
        **_colours(processor, kind),
    }
    if "resample" in processor:
        values["resample"] = processor.count("resample", low=0, high=5)
    if "rope_theta" in (rope := vision.section("rope_parameters")):
        values["rope.freq_base"] = rope.number("rope_theta", above=1)
    size = processor.section("size") if kind in (QWEN3, IDEFICS3) else processor
    if kind is GEMMA3:
        _pool_to(values, config, config.count("mm_tokens_per_image", 256))
    elif kind is GEMMA4:
        vision.require({"attention_bias": False})
        values[MERGE] = vision.count("pooling_kernel_size", 3)
        values["max_tokens"] = gemma4_tokens(processor)
        values["attention.head_count_kv"] = vision.count("num_key_value_heads", heads)
        values["attention.key_length"] = vision.count("head_dim", 64)
    elif kind is IDEFICS3:
        processor.section("max_image_size").require({"longest_edge": values["image_size"]})
        values[MERGE] = config.count("scale_factor", 2)
        values["preproc_image_size"] = size.count("longest_edge", 4 * values["image_size"])
        values["image_splitting"] = processor.flag("do_image_splitting", True)
    else:
        side = math.isqrt(vision.count("num_position_embeddings"))
        values["image_size"] = side * values["patch_size"]
        values["spatial_merge_size"] = vision.count("spatial_merge_size", 2)
        if "vl" in str(config.values.get("model_type")):
            values[DEEPSTACK] = _marked(vision, layers)
        else:
            values[DEEPSTACK] = [False] * layers
        for key, edge in [("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge")]:
            if key in processor or edge in size:
                given = processor.values.get(key) or size.values[edge]
                values[f"image_{key}"] = given
    return values


def _pool_to(values: dict[str, Any], config: Settings, tokens: int) -> None:
    settings = Settings(values, config.label, PREFIX)
    side = settings.count("image_size") // settings.count("patch_size")
    values[MERGE] = side // math.isqrt(tokens)


def _marked(vision: Settings, layers: int) -> list[bool]:
    key = "deepstack_visual_indexes"
    chosen = vision.each(key, partial(Settings.count, low=0)) if key in vision else []
    return [index in chosen for index in range(layers)]


def _colours(processor: Settings, kind: Kind) -> dict[str, Any]:
    """The mean and spread of each colour, on a scale from 0 to 1."""
    rescales = processor.flag("do_rescale", True)
    white = 255 * (processor.number("rescale_factor", 1 / 255) if rescales else 1)
    mean, spread = [0.0] * 3, [1.0] * 3
    if processor.flag("do_normalize", kind is not GEMMA4):
        usual = processor.over({"image_mean": [0.5] * 3, "image_std": [0.5] * 3})
        mean, spread = three_numbers(usual, "image_mean", -MAX_SIZE), three_numbers(usual)
    return {"image_mean": [m / white for m in mean], "image_std": [s / white for s in spread]}


def three_numbers(settings: Settings, key: str = "image_std", above: float = 0) -> list[float]:
    return settings.each(key, partial(Settings.number, above=above), 3)


def _from_ollama(stored: Settings, kind: Kind) -> dict[str, Any]:
    values = _below(stored, f"{stored.values.get('general.architecture')}.vision.")
    for key, edge in [("image_min_pixels", "shortest_edge"), ("image_max_pixels", "longest_edge")]:
        if values.get(edge):
            values[key] = values.pop(edge)
    values = {key: value for key, value in values.items() if value}  # it writes 0 for "unknown"
    if kind is QWEN3:
        settings = Settings(values, stored.label, PREFIX)
        values[DEEPSTACK] = _marked(settings, settings.count("block_count", high=MAX_LAYERS))
    return values


def _mend_safetensors(tensors: dict[str, Tensor], kind: Kind, values: Mapping[str, Any]) -> None:
    if kind is GEMMA3 and (norm := tensors.get("mm.soft_emb_norm.weight")):
        tensors["mm.soft_emb_norm.weight"] = norm.map(lambda weight: weight + 1)
    patches, side = tensors.get("v.patch_embd.weight"), values["patch_size"]
    if kind is GEMMA4 and patches and patches.shape[1:] == (3 * side * side,):
        tensors["v.patch_embd.weight"] = patches.map(  # its colours come last
            lambda weight: weight.reshape(-1, side, side, 3).transpose(0, 3, 1, 2),
            (patches.shape[0], 3, side, side),
        )


def _mend_qwen(tensors: dict[str, Tensor], settings: Settings) -> None:
    """Its patches span two frames of a video, each with a tensor of its own in GGUF."""
    side, width = settings.count("patch_size"), settings.count("embedding_length")
    both, shape = tensors.get("v.patch_embd.weight"), (width, 3, side, side)
    if both and both.size == 2 * math.prod(shape):

        def frame(index: int) -> Tensor:
            return both.map(lambda weight: weight.reshape(width, 3, 2, -1)[:, :, index], shape)

        tensors |= {"v.patch_embd.weight": frame(0), "v.patch_embd.weight.1": frame(1)}
    layers = deepstack_layers(settings)
    if all(f"v.deepstack.{layer}.norm.weight" in tensors for layer in layers):
        return  # or else they are numbered from 0, and not by their layer
    listed = (re.fullmatch(r"v\.deepstack\w*\.(\d{1,4})\.(.*)", name) for name in list(tensors))
    tensors |= {
        f"v.deepstack.{layers[int(found[1])]}.{found[2]}": tensors.pop(found[0])
        for found in listed
        if found and int(found[1]) < len(layers)
    }


def deepstack_layers(settings: Settings) -> list[int]:
    marks = settings.each(DEEPSTACK, Settings.flag) if DEEPSTACK in settings else []
    return [index for index, is_marked in enumerate(marks) if is_marked]


def _unswap(tensors: dict[str, Tensor], width: int) -> None:
    """Older mmproj files call the up projection down, which its shape gives away."""
    for name in [name for name in tensors if name.endswith(".ffn_up.weight")]:
        if tensors[name].shape[-1:] != (width,):
            for up in (name, name.removesuffix("weight") + "bias"):
                if {up, down := up.replace("ffn_up", "ffn_down")} <= tensors.keys():
                    tensors[up], tensors[down] = tensors[down], tensors[up]


# A config leaves out what equals these, the defaults of transformers.
_BASE = {"hidden_size": 768, "intermediate_size": 3072, "patch_size": 16}
_SIGLIP = _BASE | {"num_hidden_layers": 12, "num_attention_heads": 12}
_DEFAULTS = {
    GEMMA3: _SIGLIP,
    GEMMA4: _SIGLIP | {"num_hidden_layers": 16},
    IDEFICS3: _SIGLIP | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32},
    QWEN3: {"hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16, "depth": 27}
    | {"num_heads": 16, "num_position_embeddings": 2304},
}
