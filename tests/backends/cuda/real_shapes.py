"""The sizes of real models, as changes to transformers' default configs, with only a few layers."""

_DELTA_NET = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
_WINDOWS = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
_DENSE_THEN_MOE = {"num_hidden_layers": 2, "first_k_dense_replace": 1}
_QWEN_08B = {"hidden_size": 1024, "intermediate_size": 3584, "linear_num_value_heads": 16}
_QWEN_08B |= {"num_attention_heads": 8, "num_key_value_heads": 2, "tie_word_embeddings": True}
_GEMMA_MOE = {"hidden_size": 2816, "intermediate_size": 2112, "hidden_size_per_layer_input": 0}
_GEMMA_MOE |= {"num_attention_heads": 16, "num_key_value_heads": 8, "attention_k_eq_v": True}
_GEMMA_MOE |= {"num_global_key_value_heads": 2, "enable_moe_block": True, "sliding_window": 1024}
_GEMMA_MOE |= {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
_KIMI = {"num_attention_heads": 64, "num_key_value_heads": 64, "vocab_size": 163840}
_KIMI |= {"n_routed_experts": 384, "n_group": 1, "topk_group": 1}
_NEMOTRON_MOE = {"n_routed_experts": 512, "num_experts_per_tok": 22, "moe_latent_size": 1024}
_NEMOTRON_MOE |= {"moe_intermediate_size": 2688, "num_key_value_heads": 2, "mamba_head_dim": 80}
_GRANITE = {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"], "hidden_size": 1536}
_GRANITE |= {"mamba_n_heads": 48, "mamba_d_state": 128, "num_attention_heads": 12}
_GRANITE |= {"num_key_value_heads": 4, "num_local_experts": 64, "num_experts_per_tok": 6}
_GRANITE |= {"intermediate_size": 512}
_CONVOLUTIONS = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}

REAL_SHAPES = {
    # The architecture, the `model_type`, and the changes.
    "qwen3.5-0.8b": ("Qwen3_5ForCausalLM", "qwen3_5_text", _DELTA_NET | _QWEN_08B),
    "qwen3.5-35b-a3b": ("Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", _DELTA_NET),
    "qwen3-next": ("Qwen3NextForCausalLM", "qwen3_next", _DELTA_NET),
    "gemma4": ("Gemma4ForCausalLM", "gemma4_text", _WINDOWS),
    "gemma4-moe": ("Gemma4ForCausalLM", "gemma4_text", _WINDOWS | _GEMMA_MOE),
    "gpt-oss": ("GptOssForCausalLM", "gpt_oss", _WINDOWS),
    "deepseek-v3": ("DeepseekV3ForCausalLM", "deepseek_v3", _DENSE_THEN_MOE),
    "kimi-k2": ("DeepseekV3ForCausalLM", "deepseek_v3", _DENSE_THEN_MOE | _KIMI),
    "glm4-moe": ("Glm4MoeForCausalLM", "glm4_moe", _DENSE_THEN_MOE | {"head_dim": 128}),
    "glm4-moe-lite": ("Glm4MoeLiteForCausalLM", "glm4_moe_lite", {"num_hidden_layers": 2}),
    "mistral4": ("Mistral4ForCausalLM", "mistral4", {"num_hidden_layers": 1}),
    "minimax-m2": ("MiniMaxM2ForCausalLM", "minimax_m2", {"num_hidden_layers": 1}),
    "nemotron-h": ("NemotronHForCausalLM", "nemotron_h", {}),
    "nemotron-h-moe": ("NemotronHForCausalLM", "nemotron_h", _NEMOTRON_MOE),
    "granite4": ("GraniteMoeHybridForCausalLM", "granitemoehybrid", _GRANITE),
    "lfm2": ("Lfm2ForCausalLM", "lfm2", _CONVOLUTIONS),
    "ministral3": ("Ministral3ForCausalLM", "ministral3", {"num_hidden_layers": 1}),
    "smollm3": ("SmolLM3ForCausalLM", "smollm3", {"num_hidden_layers": 4}),
    "modernbert": ("ModernBertModel", "modernbert", {"num_hidden_layers": 2}),
    "mpnet": ("MPNetModel", "mpnet", {"num_hidden_layers": 1}),
}
