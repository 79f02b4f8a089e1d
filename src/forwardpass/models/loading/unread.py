"""Accounts for the settings that building a model has not read: each is either known to change
nothing, or is named in a warning.
"""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

from forwardpass.errors import ModelError
from forwardpass.models.loading.settings import Settings

log = logging.getLogger("forwardpass")

# Patterns for whole keys, in GGUF less the architecture.
IDLE_IN_GGUF = (
    # Of images and sound. A text token has one position on all of RoPE's axes.
    r"(vision|audio|mm)\..*|.*_token_(id|index)|spatial_merge_size|n_deepstack_layers",
    r"(rope\.)?mrope_(sections?|interleaved)|rope\.(dimension_sections|section_order)",
    # Remarks, and what another key or a tensor's shape says too.
    r"tensor_data_layout|rope\.scaling\.(finetuned|original_context_length)",
    r"(expert_|expert_shared_)?feed_forward_length|expert_(used_)?count",
    # Only Qwen3-MoE has the choice.
    r"norm_top_k_prob",
)
IDLE_IN_CONFIG = (
    # Where it came from, and how a library is to run it.
    r"_.*|.*_version|.*_name|name_or_path|unsloth.*|transformers\..*|is_llama_config|auto_map",
    r"architectures|model_type|.*dtype|quantization_config|.*_implementation|use_cache|tf_.*",
    r"return_dict.*|output_(attentions|hidden_states|router_logits|scores)|torchscript|use_bfloat16",
    r"chunk_size_feed_forward|pretraining_tp|use_flash_.*|reorder_and_upcast_attn|.*_plan",
    # Training, and the heads of other tasks.
    r".*(dropout|pdrop).*|initializer_.*|.*_init(_scale)?|router_(aux_loss_coef|jitter_noise)",
    r"gradient_checkpointing|neftune_.*|id2label|label2id|num_labels|problem_type|summary_.*",
    r"task_specific_params|is_(encoder_)?decoder|tie_encoder_decoder|mtp_.*|num_nextn_.*",
    # Tokens and towers.
    r".*_token_(ids?|index)|tokenizer_class|n_special|predict_special_tokens",
    r"(vision|image|video|audio|perceiver|pixel_shuffle)_.*|use_(mrope|resampler)",
    # Generation, which is for generation_config.json to set.
    r"do_sample|temperature|top_[kp]|typical_p|.*_penalty|(min|max)_length|max_new_tokens",
    r"num_(beams|beam_groups|return_sequences)|early_stopping|.*no_repeat_ngram_size",
    r"remove_invalid_values|(begin_)?suppress_tokens",
    # Read only where another setting switches their feature on.
    r"(use_)?sliding_window(_size|_pattern)?|max_window_layers|layer_types|vocab_size_per_layer_input",
    r"global_head_dim|num_global_key_value_heads|num_experts|top_k_experts",
    r"(moe|expert|shared_expert)_intermediate_size",
    # Published models repeat a setting, or state a fixed trait, under these names.
    r"n_ctx|num_heads|experts_per_token|initial_context_length|max_sequence_length",
    r"block_(dim|norm_eps|multiple_of|ffn_dim_multiplier)|conv_dim(_out)?|full_attn_mod",
)
# More such traits, each with the value that it has in every model that we run.
_FIXED = {
    "attn_output_gate": True,
    "block_use_swiglu": True,
    "interpolate_factor": 1,
    "lm_head_bias": False,
    "qk_layer_norms": False,
    "qkv_bias": False,
    "rope_interleaved": False,
    "use_pos_enc": True,
    "use_qk_norm": True,
    "expert_gating_func": 1,  # softmax
    "expert_group_count": 1,
    "expert_group_used_count": 1,
    "expert_shared_count": 0,
}


def warn_of_unread(settings: Settings, idle: tuple[str, ...]) -> None:
    unread = [
        key
        for key in settings.unread()
        if settings.values[key] not in (None, [], {}, _FIXED.get(key))
    ]
    # Compiling a pattern takes a millisecond of start-up, so only as many are tried as needed.
    unknown = (key for key in unread if not any(re.fullmatch(p, key) for p in idle))
    if shown := list(islice(unknown, 20)):
        log.warning(
            "%s has settings that are not understood, and so are ignored: %s. If they are meant "
            "to change the model, its answers will be wrong",
            settings.label,
            ", ".join(repr((settings.prefix + key)[:100]) for key in shown),
        )


@contextmanager
def naming_misspellings(settings: Settings) -> Iterator[None]:
    """A misspelled key leaves its setting at the default, and the error then blames another."""
    try:
        yield
    except ModelError as error:
        from difflib import get_close_matches

        views = [settings]
        if isinstance(settings.values.get("text_config"), dict):
            views.append(settings.section("text_config"))
        absent = settings.asked - {view.prefix + key for view in views for key in view.values}
        for key in [view.prefix + key[:100] for view in views for key in view.unread()[:200]]:
            if meant := get_close_matches(key, absent, 1, cutoff=0.92):
                raise ModelError(f"{error}. Is its {key!r} meant as {meant[0]!r}?") from None
        raise
