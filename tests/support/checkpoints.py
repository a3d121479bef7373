"""Checkpoints for tests: the name of a real one, and small seeded ones saved by transformers."""

from copy import deepcopy
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

_YARN = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 8.0,
    "original_max_position_embeddings": 64,
}
_BY_POSITION = _YARN | {"llama_4_scaling_beta": 0.5, "mscale": 1.0, "mscale_all_dim": 1.0}
_WINDOWS = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
_DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
_GROUPED_EXPERTS = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 40,
    "n_group": 3,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
}
_LATENT = _GROUPED_EXPERTS | {
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 48,
    "first_k_dense_replace": 1,
}
_CONVOLUTIONS = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
_FAMILY_SETTINGS = {
    "gpt2": {"n_inner": 104},
    "phi3": {"pad_token_id": 0},
    "gemma2": {"query_pre_attn_scalar": 24, "sliding_window": 9, "attn_logit_softcapping": 2.0},
    "gemma3_text": {"query_pre_attn_scalar": 24, "sliding_window": 9, "sliding_window_pattern": 2},
    "gemma4_text": _WINDOWS
    | {
        "sliding_window": 9,
        "global_head_dim": 32,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 16,
        "vocab_size_per_layer_input": 259,
        "final_logit_softcapping": 5.0,
    },
    "mixtral": {"num_local_experts": 5},
    "qwen3_moe": _EXPERTS,
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET | _EXPERTS | {"shared_expert_intermediate_size": 48},
    "qwen3_next": _DELTA_NET | _EXPERTS | {"shared_expert_intermediate_size": 48},
    "gpt_oss": {
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "intermediate_size": 96,
        "sliding_window": 9,
        "swiglu_limit": 1.5,
        "rope_parameters": _YARN | {"truncate": False},
    },
    "deepseek_v3": _LATENT
    | {"head_dim": 16, "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "glm4_moe_lite": _LATENT,
    "mistral4": _LATENT | {"rope_parameters": _BY_POSITION, "head_dim": 48, "pad_token_id": 0},
    "glm4_moe": _GROUPED_EXPERTS | {"use_qk_norm": True, "attention_bias": True},
    "minimax_m2": {"num_local_experts": 6, "num_experts_per_tok": 3, "rotary_dim": 8},
    "nemotron_h": _GROUPED_EXPERTS
    | {
        "layers_block_type": ["mamba", "mlp", "attention", "moe", "mamba"],
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "ssm_state_size": 32,
        "n_groups": 2,
        "moe_shared_expert_intermediate_size": 48,
    },
    "granitemoehybrid": {
        "num_hidden_layers": 3,
        "layer_types": ["mamba", "attention", "mamba"],
        "mamba_n_heads": 8,
        "mamba_d_state": 32,
        "num_local_experts": 5,
        "shared_intermediate_size": 48,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.4,
        "attention_multiplier": 0.1,
        "logits_scaling": 2.0,
    },
    "lfm2": _CONVOLUTIONS | {"block_multiple_of": 16},
    "lfm2_moe": _CONVOLUTIONS | _EXPERTS | {"num_dense_layers": 1, "routed_scaling_factor": 1.5},
    "ministral3": {"rope_parameters": _BY_POSITION, "pad_token_id": 0},
    "smollm3": {"no_rope_layer_interval": 2, "pad_token_id": 0},
}
_CENTRED_ON_ZERO = "gemma2", "gemma3", "qwen3_5", "qwen3_next"
"""The families whose norms scale by one plus their weight."""
_SPECIAL_TOKENS = ["<pad>", "<start>", "<end>"]
_CHAT_TEMPLATE = (
    "{% for message in messages %}<start>{{ message.role }}\n{{ message.content }}<end>\n"
    "{% endfor %}{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)


def save_tiny_model(
    folder, family="llama", *, dtype=torch.float32, head="ForCausalLM", **overrides
):
    """Saves a seeded model of a transformers `model_type`, with a byte-level tokenizer.

    Its weights are large enough that a wrong rope, window or norm moves the logprobs.
    """
    config = transformers.AutoConfig.for_model(family, **tiny_settings(family, **overrides))
    if family == "mistral4":  # no auto class has it
        model = transformers.Mistral4ForCausalLM(config)
    else:
        model = getattr(transformers, f"AutoModel{head}").from_config(config)
    randomize(model, family)
    model.to(dtype).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return Path(folder)


def tiny_settings(family, **overrides):
    """Returns the config of a small model in which all of a family's features are on."""
    settings = {
        "vocab_size": 259,
        "hidden_size": 64,
        "intermediate_size": 104,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 512,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    return deepcopy(settings | _FAMILY_SETTINGS.get(family, {}) | overrides)


def randomize(model, family):
    """Fills a transformers model with seeded weights, and sets the buffers that it saves."""
    generator, buffers = torch.Generator().manual_seed(0), dict(model.named_buffers())
    saved = [(name, buffers[name]) for name in model.state_dict() if name in buffers]
    for name, tensor in *model.named_parameters(), *saved:
        mean, std = 0, 0.2
        if ("norm" in name.lower() or "ln_" in name) and name.endswith("weight"):
            is_centred = family.startswith(_CENTRED_ON_ZERO) and "linear_attn" not in name
            mean, std = 0 if is_centred else 1, 0.3
        elif name.endswith(("scale", "layer_scalar")):
            mean = 1
        elif name.endswith("A_log"):  # some heads remember for hundreds of tokens
            mean, std = -3, 2
        elif name.endswith(("sinks", "dt_bias")):
            std = 2
        if tensor.is_floating_point():
            tensor.data.normal_(mean, std, generator=generator)


def byte_tokenizer():
    pieces = [*_SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    pad, start, end = _SPECIAL_TOKENS
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token=pad,
        bos_token=start,
        eos_token=end,
        chat_template=_CHAT_TEMPLATE,
    )
