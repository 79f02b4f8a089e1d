"""The config of each tiny model, and the tensors that transformers expects for a config.

The sizes vary on purpose, and differ from those of the conformance zoo.
"""

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
TRAINED = "original_max_position_embeddings"


def _config(name, model_type, **settings):
    return {
        "architectures": [f"{name}ForCausalLM"],
        "model_type": model_type,
        "hidden_size": 64,
        "intermediate_size": 160,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 2048,
        "tie_word_embeddings": False,
    } | settings


def _rope(kind, base=10_000.0, **settings):
    return {"rope_type": kind, "rope_theta": base, **settings}


_GEMMA = {"tie_word_embeddings": True, "sliding_window": 20, "head_dim": 32}
_GEMMA4 = _GEMMA | {
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, FULL, SLIDING, FULL],
    "global_head_dim": 64,
    "final_logit_softcapping": 20.0,
}
_QWEN35 = {
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "head_dim": 64,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "rope_parameters": _rope("default", partial_rotary_factor=0.25, mrope_section=[3, 3, 2]),
}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 64}

FAMILIES = {
    "llama": _config("Llama", "llama"),
    "llama3": _config(
        "Llama",
        "llama",
        head_dim=64,
        tie_word_embeddings=True,
        attention_bias=True,
        mlp_bias=True,
        rope_parameters=_rope(
            "llama3", 5e5, factor=32.0, low_freq_factor=1.0, high_freq_factor=4.0, **{TRAINED: 32}
        ),
    ),
    "mistral": _config("Mistral", "mistral", sliding_window=20, num_key_value_heads=1),
    "mixtral": _config("Mixtral", "mixtral", num_local_experts=5, num_experts_per_tok=2),
    "ministral3": _config(
        "Ministral3",
        "ministral3",
        head_dim=128,
        rope_parameters=_rope(
            "yarn",
            factor=128.0,
            mscale=1.0,
            mscale_all_dim=1.0,
            llama_4_scaling_beta=0.3,
            **{TRAINED: 16},
        ),
    ),
    "smollm3": _config("SmolLM3", "smollm3", num_hidden_layers=4, tie_word_embeddings=True),
    "qwen2": _config(
        "Qwen2", "qwen2", hidden_size=224, num_attention_heads=7, num_key_value_heads=1, head_dim=32
    ),
    "qwen3": _config("Qwen3", "qwen3", head_dim=32, tie_word_embeddings=True),
    "qwen3-moe": _config("Qwen3Moe", "qwen3_moe", norm_topk_prob=True, **_EXPERTS),
    "qwen35": _config("Qwen3_5", "qwen3_5_text", **_QWEN35),
    "qwen35-moe": _config(
        "Qwen3_5Moe",
        "qwen3_5_moe_text",
        shared_expert_intermediate_size=96,
        **_QWEN35 | _EXPERTS | {"linear_num_value_heads": 2, "linear_value_head_dim": 48},
    ),
    "gemma2": _config(
        "Gemma2", "gemma2", query_pre_attn_scalar=32, attn_logit_softcapping=2.0, **_GEMMA
    ),
    "gemma3": _config(
        "Gemma3",
        "gemma3_text",
        query_pre_attn_scalar=24,
        sliding_window_pattern=2,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
        rope_local_base_freq=500.0,
        **_GEMMA,
    ),
    "gemma4": _config(
        "Gemma4",
        "gemma4_text",
        hidden_size_per_layer_input=32,
        vocab_size_per_layer_input=288,
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
        **_GEMMA4,
    ),
    "gemma4-moe": _config(
        "Gemma4",
        "gemma4_text",
        hidden_size_per_layer_input=0,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
        enable_moe_block=True,
        num_experts=6,
        top_k_experts=3,
        moe_intermediate_size=64,
        **_GEMMA4,
    ),
    "phi3": _config(
        "Phi3", "phi3", hidden_size=192, num_attention_heads=2, head_dim=96, sliding_window=20
    ),
    "phi4-mini": _config(
        "Phi3",
        "phi3",
        partial_rotary_factor=0.75,
        rope_scaling={
            "type": "longrope",
            "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
            "long_factor": [1.5, 2.0, 4.0, 8.0, 12.0, 16.0],
        },
        **{TRAINED: 512},
    ),
    "gpt2": {
        "architectures": ["GPT2LMHeadModel"],
        "model_type": "gpt2",
        "n_embd": 160,
        "n_head": 2,
        "n_layer": 2,
        "n_positions": 512,
    },
    "gpt-oss": _config(
        "GptOss",
        "gpt_oss",
        intermediate_size=96,
        num_local_experts=5,
        num_experts_per_tok=2,
        sliding_window=20,
        attention_bias=True,
        swiglu_limit=1.5,
        rope_parameters=_rope("yarn", factor=32.0, truncate=False, **{TRAINED: 64}),
    ),
    "lfm2": _config(
        "Lfm2",
        "lfm2",
        num_hidden_layers=3,
        full_attn_idxs=[1],
        block_multiple_of=64,
        tie_word_embeddings=True,
    ),
}


def shapes(config):
    kind = config["model_type"]
    if kind == "gpt2":
        return _gpt2(config)
    width, vocab, layers = config["hidden_size"], config["vocab_size"], config["num_hidden_layers"]
    model = {"embed_tokens.weight": (vocab, width)}
    model["embedding_norm.weight" if kind == "lfm2" else "norm.weight"] = (width,)
    if size := config.get("hidden_size_per_layer_input"):
        model["embed_tokens_per_layer.weight"] = (vocab, layers * size)
        model["per_layer_model_projection.weight"] = (layers * size, width)
        model["per_layer_projection_norm.weight"] = (size,)
    layer = next((make for start, make in _LAYERS.items() if kind.startswith(start)), _llama)
    for i in range(layers):
        model |= _under(f"layers.{i}", layer(config, i))
    head = {} if config["tie_word_embeddings"] else {"lm_head.weight": (vocab, width)}
    return _under("model", model) | head


def _under(prefix, tensors):
    return {f"{prefix}.{name}": shape for name, shape in tensors.items()}


def _linear(name, outputs, inputs, bias=False):
    return {f"{name}.weight": (outputs, inputs)} | ({f"{name}.bias": (outputs,)} if bias else {})


def _norms(size, *names):
    return {f"{name}.weight": (size,) for name in names}


def _two_norms(c):
    return _norms(c["hidden_size"], "input_layernorm", "post_attention_layernorm")


def _attention(c, norms=False, query_parts=1):
    width, size, bias = c["hidden_size"], c["head_dim"], c.get("attention_bias")
    queries, keys = c["num_attention_heads"] * size, c["num_key_value_heads"] * size
    tensors = _linear("o_proj", width, queries, bias)
    for name, outputs in [("q_proj", query_parts * queries), ("k_proj", keys), ("v_proj", keys)]:
        tensors |= _linear(name, outputs, width, bias or c["model_type"] == "qwen2")
    return _under("self_attn", tensors | (_norms(size, "q_norm", "k_norm") if norms else {}))


def _mlp(c, prefix="mlp", size=None, names=("gate_proj", "up_proj", "down_proj")):
    width, size, bias = c["hidden_size"], size or c["intermediate_size"], c.get("mlp_bias")
    gate, up, down = (f"{prefix}.{name}" for name in names)
    return (
        _linear(gate, size, width, bias)
        | _linear(up, size, width, bias)
        | _linear(down, width, size, bias)
    )


def _qwen_feed_forward(c, i):
    if "num_experts" not in c or i in c.get("mlp_only_layers", []):
        return _mlp(c)
    tensors = _linear("mlp.gate", c["num_experts"], c["hidden_size"])
    for expert in range(c["num_experts"]):
        tensors |= _mlp(c, f"mlp.experts.{expert}", c["moe_intermediate_size"])
    if size := c.get("shared_expert_intermediate_size"):
        tensors |= _mlp(c, "mlp.shared_expert", size)
        tensors |= _linear("mlp.shared_expert_gate", 1, c["hidden_size"])
    return tensors


def _llama(c, i):
    return _two_norms(c) | _attention(c) | _mlp(c)


def _mixtral(c, i):
    tensors = _linear("gate", c["num_local_experts"], c["hidden_size"])
    for expert in range(c["num_local_experts"]):
        tensors |= _mlp(c, f"experts.{expert}", names=("w1", "w3", "w2"))
    return _two_norms(c) | _attention(c) | _under("block_sparse_moe", tensors)


def _qwen3(c, i):
    return _two_norms(c) | _attention(c, norms=True) | _qwen_feed_forward(c, i)


def _qwen35(c, i):
    if c["layer_types"][i] == FULL:
        return _qwen3(c, i) | _attention(c, norms=True, query_parts=2)
    width, heads = c["hidden_size"], c["linear_num_value_heads"]
    values = heads * c["linear_value_head_dim"]
    mixed = 2 * c["linear_num_key_heads"] * c["linear_key_head_dim"] + values
    net = {"A_log": (heads,), "dt_bias": (heads,), "norm.weight": (c["linear_value_head_dim"],)}
    net["conv1d.weight"] = (mixed, 1, c["linear_conv_kernel_dim"])
    for name, outputs in [("qkv", mixed), ("z", values), ("a", heads), ("b", heads)]:
        net |= _linear(f"in_proj_{name}", outputs, width)
    net |= _linear("out_proj", width, values)
    return _two_norms(c) | _under("linear_attn", net) | _qwen_feed_forward(c, i)


def _gemma(c, i):
    more = _norms(c["hidden_size"], "pre_feedforward_layernorm", "post_feedforward_layernorm")
    return _two_norms(c) | more | _attention(c, norms=c["model_type"] != "gemma2") | _mlp(c)


def _gemma4(c, i):
    width, absent = c["hidden_size"], []
    if c["layer_types"][i] == FULL:
        c = c | {"head_dim": c["global_head_dim"]}
        if c.get("attention_k_eq_v"):
            c, absent = c | {"num_key_value_heads": c["num_global_key_value_heads"]}, ["v_proj"]
    if i >= c["num_hidden_layers"] - c.get("num_kv_shared_layers", 0):
        absent = ["k_proj", "v_proj", "k_norm"]
        if c.get("use_double_wide_mlp"):
            c = c | {"intermediate_size": 2 * c["intermediate_size"]}
    tensors = _gemma(c, i) | {"layer_scalar": (1,)}
    for name in absent:
        del tensors[f"self_attn.{name}.weight"]
    if size := c.get("hidden_size_per_layer_input"):
        tensors |= _linear("per_layer_input_gate", size, width)
        tensors |= _linear("per_layer_projection", width, size)
        tensors |= _norms(width, "post_per_layer_input_norm")
    if c.get("enable_moe_block"):
        count, size = c["num_experts"], c["moe_intermediate_size"]
        tensors |= _norms(width, "pre_feedforward_layernorm_2")
        tensors |= _norms(width, "post_feedforward_layernorm_1", "post_feedforward_layernorm_2")
        tensors |= _linear("router.proj", count, width)
        tensors |= {"router.scale": (width,), "router.per_expert_scale": (count,)}
        tensors["experts.gate_up_proj"] = (count, 2 * size, width)
        tensors["experts.down_proj"] = (count, width, size)
    return tensors


def _phi3(c, i):
    width, size = c["hidden_size"], c["intermediate_size"]
    fused = (c["num_attention_heads"] + 2 * c["num_key_value_heads"]) * c["head_dim"]
    attention = _linear("qkv_proj", fused, width) | _linear("o_proj", width, width)
    mlp = _linear("gate_up_proj", 2 * size, width) | _linear("down_proj", width, size)
    return _two_norms(c) | _under("self_attn", attention) | _under("mlp", mlp)


def _gpt_oss(c, i):
    width, size, count = c["hidden_size"], c["intermediate_size"], c["num_local_experts"]
    experts = {
        "gate_up_proj": (count, width, 2 * size),
        "gate_up_proj_bias": (count, 2 * size),
        "down_proj": (count, size, width),
        "down_proj_bias": (count, width),
    }
    mlp = _linear("mlp.router", count, width, bias=True) | _under("mlp.experts", experts)
    return _two_norms(c) | _attention(c) | {"self_attn.sinks": (c["num_attention_heads"],)} | mlp


def _lfm2(c, i):
    width, step, bias = c["hidden_size"], c["block_multiple_of"], c.get("conv_bias")
    size = -(-(2 * c["intermediate_size"] // 3) // step) * step
    tensors = _norms(width, "operator_norm", "ffn_norm")
    tensors |= _mlp(c, "feed_forward", size, names=("w1", "w3", "w2"))
    if i in c["full_attn_idxs"]:
        attention = _attention(c, norms=True).items()
        return tensors | {
            name.replace("_norm", "_layernorm").replace("o_proj", "out_proj"): shape
            for name, shape in attention
        }
    conv = _linear("in_proj", 3 * width, width, bias) | _linear("out_proj", width, width, bias)
    conv |= _linear("conv", width, 1, bias) | {"conv.weight": (width, 1, c.get("conv_L_cache", 3))}
    return tensors | _under("conv", conv)


def _gpt2(c):
    width = c["n_embd"]
    tensors = {"wte.weight": (c["vocab_size"], width), "wpe.weight": (c["n_positions"], width)}
    layer = {
        "ln_1": (width,),
        "ln_2": (width,),
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "mlp.c_fc": (width, 4 * width),
        "mlp.c_proj": (4 * width, width),
    }
    modules = {"ln_f": (width,)}
    for i in range(c["n_layer"]):
        modules |= _under(f"h.{i}", layer)
    for name, shape in modules.items():
        tensors |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return _under("transformer", tensors)


_LAYERS = {  # by the start of model_type
    "mixtral": _mixtral,
    "qwen3_5": _qwen35,
    "qwen3": _qwen3,
    "gemma4": _gemma4,
    "gemma": _gemma,
    "phi3": _phi3,
    "gpt_oss": _gpt_oss,
    "lfm2": _lfm2,
}
