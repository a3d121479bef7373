"""Generates the seeded weights of the decoders that are not like a Llama."""

from collections.abc import Iterator

import numpy as np

from ferrule.conformance.seeded_weights import Config, SeededWeights

_NORMS = "input_layernorm", "post_attention_layernorm"


def _layers(
    tensors: SeededWeights, config: Config, norms: tuple[str, ...] = _NORMS, mean: float = 1
) -> Iterator[tuple[int, str]]:
    """Adds the embedding, the head and the norms, and yields each layer's index and name."""
    hidden = config["hidden_size"]
    tensors.matrix("model.embed_tokens", config["vocab_size"], hidden, gain=2)
    if not config["tie_word_embeddings"]:
        # Half a Llama's gain, since these layers round more often in 16 bits.
        tensors.matrix("lm_head", config["vocab_size"], hidden)
    tensors.norm("model.norm", hidden, mean=mean)
    for index in range(config["num_hidden_layers"]):
        for norm in norms:
            tensors.norm(f"model.layers.{index}.{norm}", hidden, mean=mean)
        yield index, f"model.layers.{index}"


def _mlp(tensors: SeededWeights, module: str, hidden: int, inner: int) -> None:
    for part in ("gate", "up"):
        tensors.matrix(f"{module}.{part}_proj", inner, hidden)
    tensors.matrix(f"{module}.down_proj", hidden, inner)


def _experts(tensors: SeededWeights, module: str, config: Config, count: int) -> None:
    hidden = config["hidden_size"]
    tensors.matrix(f"{module}.gate", count, hidden)
    for expert in range(count):
        _mlp(tensors, f"{module}.experts.{expert}", hidden, config["moe_intermediate_size"])


def _attention(tensors: SeededWeights, module: str, config: Config, *, gated: bool = False) -> None:
    hidden, bias = config["hidden_size"], config["attention_bias"]
    size = config.get("head_dim") or hidden // config["num_attention_heads"]
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    for part, width in {"q": queries * (1 + gated), "k": keys, "v": keys}.items():
        tensors.matrix(f"{module}.{part}_proj", width, hidden, bias=bias)
    tensors.matrix(f"{module}.o_proj", hidden, queries, bias=bias)


def _recurrence(tensors: SeededWeights, module: str, heads: int, channels: int, taps: int) -> None:
    """The slowest heads remember a whole test's tokens, so that a wrong state shows."""
    tensors.normal(f"{module}.conv1d.weight", channels, 1, taps, std=0.7)
    tensors[f"{module}.A_log"] = np.linspace(-5, 1, heads, dtype=np.float32).round()
    tensors.normal(f"{module}.dt_bias", heads, std=0.5)


def qwen3_5(config: Config) -> SeededWeights:
    tensors, hidden = SeededWeights(), config["hidden_size"]
    heads, size = config["linear_num_value_heads"], config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + heads * size
    for index, layer in _layers(tensors, config, mean=0):
        if config["layer_types"][index] == "linear_attention":
            mixer = f"{layer}.linear_attn"
            for part, width in {"qkv": channels, "z": heads * size, "a": heads, "b": heads}.items():
                tensors.matrix(f"{mixer}.in_proj_{part}", width, hidden)
            _recurrence(tensors, mixer, heads, channels, config["linear_conv_kernel_dim"])
            tensors.norm(f"{mixer}.norm", size)
            tensors.matrix(f"{mixer}.out_proj", hidden, heads * size)
        else:
            _attention(tensors, f"{layer}.self_attn", config, gated=True)
            for part in "qk":
                tensors.norm(f"{layer}.self_attn.{part}_norm", config["head_dim"], mean=0)
        _experts(tensors, f"{layer}.mlp", config, config["num_experts"])
        _mlp(
            tensors, f"{layer}.mlp.shared_expert", hidden, config["shared_expert_intermediate_size"]
        )
        tensors.matrix(f"{layer}.mlp.shared_expert_gate", 1, hidden)
    return tensors


def granite_hybrid(config: Config) -> SeededWeights:
    tensors, hidden, heads = SeededWeights(), config["hidden_size"], config["mamba_n_heads"]
    values, inner = heads * config["mamba_d_head"], config["shared_intermediate_size"]
    channels = values + 2 * config["mamba_n_groups"] * config["mamba_d_state"]
    for index, layer in _layers(tensors, config):
        if config["layer_types"][index] == "linear_attention":
            mixer = f"{layer}.mamba"
            tensors.matrix(f"{mixer}.in_proj", values + channels + heads, hidden)
            _recurrence(tensors, mixer, heads, channels, config["mamba_d_conv"])
            tensors.normal(f"{mixer}.conv1d.bias", channels, std=0.3)
            tensors.normal(f"{mixer}.D", heads, std=2)
            tensors.norm(f"{mixer}.norm", values)
            tensors.matrix(f"{mixer}.out_proj", hidden, values)
        else:
            _attention(tensors, f"{layer}.self_attn", config)
        tensors.matrix(f"{layer}.shared_mlp.input_linear", 2 * inner, hidden)
        tensors.matrix(f"{layer}.shared_mlp.output_linear", hidden, inner)
    return tensors


def deepseek(config: Config) -> SeededWeights:
    tensors, hidden, heads = SeededWeights(), config["hidden_size"], config["num_attention_heads"]
    plain, rope, value = (config[f"{each}_head_dim"] for each in ("qk_nope", "qk_rope", "v"))
    rank, latent, count = config["q_lora_rank"], config["kv_lora_rank"], config["n_routed_experts"]
    shapes = {
        "q_a_proj": (rank, hidden),
        "q_b_proj": (heads * (plain + rope), rank),
        "kv_a_proj_with_mqa": (latent + rope, hidden),
        "kv_b_proj": (heads * (plain + value), latent),
        "o_proj": (hidden, heads * value),
    }
    for index, layer in _layers(tensors, config):
        for name, shape in shapes.items():
            tensors.matrix(f"{layer}.self_attn.{name}", *shape)
        tensors.norm(f"{layer}.self_attn.q_a_layernorm", rank)
        tensors.norm(f"{layer}.self_attn.kv_a_layernorm", latent)
        if index < config["first_k_dense_replace"]:
            _mlp(tensors, f"{layer}.mlp", hidden, config["intermediate_size"])
        else:
            _experts(tensors, f"{layer}.mlp", config, count)
            tensors.normal(f"{layer}.mlp.gate.e_score_correction_bias", count, std=0.2)
            _mlp(tensors, f"{layer}.mlp.shared_experts", hidden, config["moe_intermediate_size"])
    return tensors


def gpt_oss(config: Config) -> SeededWeights:
    tensors, hidden, inner = SeededWeights(), config["hidden_size"], config["intermediate_size"]
    count = config["num_local_experts"]
    for _, layer in _layers(tensors, config):
        _attention(tensors, f"{layer}.self_attn", config)
        tensors.normal(f"{layer}.self_attn.sinks", config["num_attention_heads"], std=2)
        tensors.matrix(f"{layer}.mlp.router", count, hidden, bias=True)
        for part, shape in {"gate_up": (hidden, 2 * inner), "down": (inner, hidden)}.items():
            name = f"{layer}.mlp.experts.{part}_proj"
            tensors.normal(name, count, *shape, std=shape[0] ** -0.5)
            tensors.normal(f"{name}_bias", count, shape[1], std=0.1)
    return tensors


def gemma4(config: Config) -> SeededWeights:
    tensors, hidden = SeededWeights(), config["hidden_size"]
    norms = (*_NORMS, "pre_feedforward_layernorm", "post_feedforward_layernorm")
    for index, layer in _layers(tensors, config, norms):
        own = config | config["per_layer_config"].get(str(index), {})
        attention = f"{layer}.self_attn"
        _attention(tensors, attention, own)
        tensors.norm(f"{attention}.q_norm", own["head_dim"])
        tensors[f"{attention}.q_norm.weight"] /= 8  # the scores have no scale of their own
        if index < config["num_hidden_layers"] - config["num_kv_shared_layers"]:
            tensors.norm(f"{attention}.k_norm", own["head_dim"])
        else:
            del tensors[f"{attention}.k_proj.weight"], tensors[f"{attention}.v_proj.weight"]
        _mlp(tensors, f"{layer}.mlp", hidden, config["intermediate_size"])
        tensors[f"{layer}.layer_scalar"] = np.array([0.75], np.float32)
    return tensors
