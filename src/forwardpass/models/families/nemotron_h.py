"""Nemotron-H: each layer is just one block: Mamba-2, attention without positions, or a network."""

from forwardpass.models.blocks.basic import Block
from forwardpass.models.blocks.feed_forward import Narrowed, WithSharedExpert
from forwardpass.models.families import llama
from forwardpass.models.loading.family import Family
from forwardpass.models.loading.loader import Loader
from forwardpass.models.loading.names import Stored, experts
from forwardpass.models.loading.settings import Settings
from forwardpass.models.loading.translation import Translation, translate_decoder
from forwardpass.models.model import Layer, Model, Sublayer
from forwardpass.models.parts import mamba, routing

SIZES, SHARED = "feed_forward_length", "expert_shared_feed_forward_length"


def build(load: Loader) -> Model:
    load.settings.allow("rope.dimension_count", "rope.freq_base", "attention.layer_norm_epsilon")
    load.settings.allow("expert_shared_count")
    layers = load.assuming({routing.GATING: routing.SIGMOID, "expert_weights_norm": False}).layers()
    return load.model([Layer(Sublayer(x.norm("attn_norm"), _block(x)), None) for x in layers])


def _block(layer: Loader) -> Block:
    if layer.settings.count(SIZES, low=0):
        return _mixture(layer) if layer.has_experts else layer.ungated("relu_squared")
    if not layer.settings.count("attention.head_count_kv", low=0):
        return mamba.load_mamba(layer)
    order = llama.gguf_pairs(layer.head_size, layer.head_size)  # although nothing turns
    return layer.attention(None, layer.projections(order))


def _mixture(layer: Loader) -> Block:
    settings, width = layer.settings, layer.width
    count, narrow = settings.count("expert_count"), settings.count("moe_latent_size", 0, low=0)
    shape = count, settings.count("expert_feed_forward_length"), narrow or width
    networks = layer.ungated("relu_squared", shape, "_exps")
    routed = routing.routed(layer, layer.experts(networks=networks))
    common = layer.ungated("relu_squared", (settings.count(SHARED), width), "_shexp")
    if not narrow:
        return WithSharedExpert(routed, common)
    down = layer.linear("ffn_latent_down", (narrow, width))
    up = layer.linear("ffn_latent_up", (width, narrow))
    return WithSharedExpert(Narrowed(down, routed, up), common)


def from_nemotron_h(config: Settings) -> Translation:
    kinds = _kinds(config)
    config.require({"mlp_hidden_act": "relu2", "mamba_hidden_act": "silu", "sliding_window": None})
    config.allow(*_IDLE, *_RENAMED)
    renamed = {new: config.values[old] for old, new in _RENAMED.items() if old in config}
    config = (
        config.over(renamed)
        .over(_DEFAULTS)
        .overriding(
            {"num_hidden_layers": len(kinds), "mamba_proj_bias": config.flag("use_bias", False)}
        )
    )
    eps = config.number("layer_norm_epsilon", 1e-5)
    to = translate_decoder(config.overriding({"rms_norm_eps": eps}))
    inner = config.count("mamba_n_heads", 128) * config.count("mamba_head_dim", 64)
    mamba.add_mamba(to, config, [kind in mamba.ATTENDING for kind in kinds], inner)
    sizes = {"mlp": to.metadata[SIZES]}
    if "moe" in kinds:
        routing.add_routing(to)
        to.architecture, sizes["moe"] = "nemotron_h_moe", config.count("moe_intermediate_size")
        to.metadata[SHARED] = config.count("moe_shared_expert_intermediate_size")
        to.metadata["moe_latent_size"] = config.count("moe_latent_size", 0, low=0)
        to.promised |= {f"blk.{i}.ffn_gate_inp.weight" for i, k in enumerate(kinds) if k == "moe"}
    if config.flag("mlp_bias", False):
        to.promised |= {
            f"ffn_{p}.bias" for p in ("up_shexp", "down_shexp", "latent_up", "latent_down")
        }
    to.metadata["attention.layer_norm_epsilon"] = eps
    to.metadata[SIZES] = [sizes.get(kind, 0) for kind in kinds]
    return to


def _kinds(config: Settings) -> list[str]:
    pattern = config.values.get("hybrid_override_pattern")
    if "hybrid_override_pattern" in config and isinstance(pattern, str):
        letters = {"M": "mamba", "*": "attention", "E": "moe", "-": "mlp"}
        config = config.over({"layers_block_type": [letters.get(c, c) for c in pattern]})
    known = [*mamba.RECURRENT, *mamba.ATTENDING, "moe", "mlp"]
    return config.each("layers_block_type", lambda each, key: each.choice(key, known))


_DEFAULTS = {"head_dim": 128, "mamba_d_state": 128, "mamba_n_groups": 8}
_RENAMED = {
    "ssm_state_size": "mamba_d_state", "n_groups": "mamba_n_groups", "conv_kernel": "mamba_d_conv",
    "mamba_num_heads": "mamba_n_heads", "use_conv_bias": "mamba_conv_bias",
    "attention_head_dim": "head_dim",
}  # fmt: skip
# For training or for other kernels, and what only some kinds of layer read.
_IDLE = """chunk_size expand time_step_min time_step_max time_step_floor use_mamba_kernels norm_eps
    rescale_prenorm_residual residual_in_fp32 num_logits_to_keep mamba_ssm_cache_dtype rope_theta
    partial_rotary_factor moe_shared_expert_overlap moe_shared_expert_intermediate_size n_group
    topk_group n_routed_experts n_shared_experts norm_topk_prob num_experts_per_tok
    routed_scaling_factor moe_latent_size""".split()  # noqa: SIM905
_NAMES = {
    **mamba.mamba_names("mixer"),
    **{f"attn_{part}": f"mixer.{part[0]}_proj" for part in ("q", "k", "v", "output")},
    **{f"ffn_{part}": f"mixer.{part}_proj" for part in ("up", "down")},
    **{f"ffn_{part}_shexp": f"mixer.shared_experts.{part}_proj" for part in ("up", "down")},
    **{f"ffn_{p}_exps.weight": Stored("mixer.experts", experts(p)) for p in ("up", "down")},
    "token_embd": Stored("embeddings", other="embedding"),
    "output_norm": "norm_f",
    "attn_norm": "norm",
    "ffn_gate_inp": "mixer.gate",
    "ffn_latent_down": "mixer.fc1_latent_proj",
    "ffn_latent_up": "mixer.fc2_latent_proj",
    routing.BIAS: "mixer.gate.e_score_correction_bias",
}
FAMILIES = [
    Family("nemotron_h", build, {"nemotron_h": from_nemotron_h}, _NAMES),
    Family("nemotron_h_moe", build, {}, _NAMES),
]
