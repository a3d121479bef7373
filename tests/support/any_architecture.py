"""A tiny seeded checkpoint of any causal architecture of transformers, and a check against it."""

import copy
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.support.engines import Reference, generate, greedy, random_prompts

MODEL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
WINDOW = 9
TOLERANCE = 1e-3
_VOCAB_SIZE = 259
_MAX_PARAMETERS = 30_000_000
_SIZES = {
    "hidden_size d_model n_embd n_embed emb_dim embed_dim embedding_size word_embed_proj_dim "
    "input_embedding_size output_embedding_size lru_width hidden_dim": 64,
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth": 4,
    "num_attention_heads n_head n_heads num_heads decoder_attention_heads attention_heads "
    "encoder_attention_heads swa_num_attention_heads": 4,
    "num_key_value_heads kv_n_heads swa_num_key_value_heads num_global_key_value_heads": 2,
    "head_dim kv_channels d_head dim_head swa_head_dim v_head_dim swa_v_head_dim": 16,
    "global_head_dim kv_lora_rank q_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim rotary_dim hidden_size_per_layer_input laurel_rank": 8,
    "intermediate_size n_inner ffn_dim decoder_ffn_dim encoder_ffn_dim dff d_inner dim_ff "
    "ffn_hidden_size intermediate_size_mlp dense_intermediate_size": 104,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "moe_shared_expert_intermediate_size expert_ffn_hidden_size": 40,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 8,
    "num_experts_per_tok moe_topk moe_top_k moe_k top_k_experts n_group zero_expert_num": 2,
    "topk_group first_k_dense_replace n_shared_experts num_dense_layers": 1,
    "vocab_size vocab_size_per_layer_input": _VOCAB_SIZE,
    "max_position_embeddings n_positions max_seq_len max_target_positions": 512,
    "sliding_window sliding_window_size attention_chunk_size window_size": WINDOW,
    "sliding_window_pattern max_window_layers num_kv_shared_layers": 2,
}
_SIZE_OF_KEY = {key: size for keys, size in _SIZES.items() for key in keys.split()}
_SPECIAL_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_TURNED_ON = {"is_decoder": True, "use_sliding_window": True, "attn_logit_softcapping": 2.0}
_ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_SETTINGS = {
    "cohere_compass_text": _ALTERNATING
    | {
        "rope_parameters": dict.fromkeys(
            _ALTERNATING["layer_types"], _ROPE | {"mrope_section": [2, 3, 3]}
        )
    },
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 4.0}},
    "dory": {
        "n_input_layers": 1,
        "n_recurrent_layers": 2,
        "n_output_layers": 1,
        "initializer_range": 1.0,
    },
    "gemma4_text": _ALTERNATING | {"global_head_dim": 32, "enable_moe_block": True},
    "gemma4_unified_text": _ALTERNATING | {"global_head_dim": 32},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8, "qk_head_dim": 24},
    "xmod": {"default_language": "en_XX"},
}
"""What the sizes above leave inconsistent, by `model_type`."""


def save_seeded(folder, model_type, **settings):
    """Saves a model whose weights are large enough for a wrong detail to move the logprobs."""
    config = _tiny_config(transformers.CONFIG_MAPPING[model_type], settings)
    config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]]
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
    if size > _MAX_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and tensor.ndim > 1:
            tensor.normal_(0, 0.2)
        elif tensor.is_floating_point():  # around 1 or 0, as a norm or a bias begins
            tensor.add_(torch.randn_like(tensor), alpha=1 if "sink" in name else 0.2)
    model.save_pretrained(folder)
    return Path(folder)


def save_default_config(folder, model_type):
    """Saves only the config of a model of full size, which is all that a refusal needs."""
    architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]]
    transformers.AutoConfig.for_model(model_type, architectures=architectures).save_pretrained(
        folder
    )
    return Path(folder)


def _tiny_config(config_class, settings, default=None):
    """Makes a config anew from its small sizes, so that it derives its lists of layers again."""
    settings = _SETTINGS.get(config_class.model_type, {}) | settings
    known = vars(default or config_class())
    values = {key: _SIZE_OF_KEY[key] for key in known.keys() & _SIZE_OF_KEY.keys()}
    values |= {key: on for key, on in (_TURNED_ON | _SPECIAL_IDS).items() if key in known}
    if "kv_lora_rank" in known:  # latent attention has no groups, and derives its head size
        values = {key: values[key] for key in values.keys() - {"head_dim"}}
        values["num_key_value_heads"] = values["num_attention_heads"]
    for key, value in known.items():
        if isinstance(value, transformers.PreTrainedConfig):
            values[key] = _tiny_config(type(value), settings.pop(key, {}), value).to_dict()
    return config_class(**values | settings)


class EagerReference(Reference):
    """transformers' eager attention, which is the plainest statement of a model."""

    def __init__(self, folder):
        config = transformers.AutoConfig.from_pretrained(folder)
        options = {"dtype": torch.float32, "attn_implementation": "eager", "use_kernels": False}
        model_class = getattr(transformers, config.architectures[0])
        self.model = model_class.from_pretrained(folder, config=config, **options)


def largest_error(engine, folder):
    """Returns the largest error in logprobs against transformers' eager forward pass.

    The prompts share steps, are chunked and pass the window. The last starts in the prefix cache.
    """
    reference, prompts = EagerReference(folder), random_prompts(45, 3, 21)
    outputs = generate(engine, prompts, greedy(6, logprobs=5, prompt_logprobs=0))
    hits = engine.stats().prefix_cache_hits
    prompts.append(prompts[0][:38] + prompts[1])
    outputs += generate(engine, prompts[-1:], greedy(6, logprobs=5))
    assert engine.stats().prefix_cache_hits > hits, "the prefix cache was not used"
    return max(map(reference.largest_error, prompts, outputs))
