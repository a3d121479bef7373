"""Generates seeded weights, scaled so that every layer and attention key affects the output."""

from typing import Any

import numpy as np

from ferrule.conformance.compare import exact_normal
from ferrule.core.contract.device import HostArray

Config = dict[str, Any]


class SeededWeights(dict[str, HostArray]):
    """Seeded tensors by name, with values that all three float types represent exactly."""

    def __init__(self) -> None:
        self._rng = np.random.default_rng(0)

    def normal(self, name: str, *shape: int, std: float) -> None:
        self[name] = exact_normal(self._rng, *shape, std=std)

    def matrix(
        self, module: str, outputs: int, inputs: int, *, bias: bool = False, gain: float = 1
    ) -> None:
        self.normal(f"{module}.weight", outputs, inputs, std=gain * inputs**-0.5)
        if bias:
            self.normal(f"{module}.bias", outputs, std=0.1)

    def norm(self, module: str, size: int, *, mean: float = 1, bias: bool = False) -> None:
        offsets = self._rng.integers(-32, 32, size) / 64
        self[f"{module}.weight"] = (mean + offsets).astype(np.float32)
        if bias:
            self.normal(f"{module}.bias", size, std=0.1)


def llama_like(config: Config) -> SeededWeights:
    tensors, kind, hidden = SeededWeights(), config["model_type"], config["hidden_size"]
    head, is_gemma = config["head_dim"], kind.startswith("gemma")
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    norms = ["input_layernorm", "post_attention_layernorm"]
    norms += ["pre_feedforward_layernorm", "post_feedforward_layernorm"] * is_gemma
    has_bias, mean = config["attention_bias"], 0 if is_gemma else 1
    widths = {"qkv": queries + 2 * keys} if kind == "phi3" else {"q": queries, "k": keys, "v": keys}

    tensors.matrix("model.embed_tokens", config["vocab_size"], hidden, gain=2)
    if not config["tie_word_embeddings"]:
        tensors.matrix("lm_head", config["vocab_size"], hidden, gain=2)
    tensors.norm("model.norm", hidden, mean=mean)
    for index in range(config["num_hidden_layers"]):
        layer, attention = f"model.layers.{index}", f"model.layers.{index}.self_attn"
        for norm in norms:
            tensors.norm(f"{layer}.{norm}", hidden, mean=mean)
        for part, width in widths.items():
            name = f"{attention}.{part}_proj"
            tensors.matrix(name, width, hidden, bias=has_bias or kind == "qwen2")
        tensors.matrix(f"{attention}.o_proj", hidden, queries, bias=has_bias)
        if kind.startswith(("qwen3", "gemma3")):
            for part in "qk":
                tensors.norm(f"{attention}.{part}_norm", head, mean=mean)
        _feed_forward(tensors, config, index)
    return tensors


def _feed_forward(tensors: SeededWeights, config: Config, index: int) -> None:
    kind, hidden, inner = config["model_type"], config["hidden_size"], config["intermediate_size"]
    module = f"model.layers.{index}.{'block_sparse_moe' if kind == 'mixtral' else 'mlp'}"
    mlps, ups, down = [module], {"gate_proj": inner, "up_proj": inner}, "down_proj"
    if kind == "phi3":
        ups = {"gate_up_proj": 2 * inner}
    elif kind == "mixtral":
        ups, down = {"w1": inner, "w3": inner}, "w2"
    count = config.get("num_local_experts")
    if count and index not in config.get("mlp_only_layers", ()):
        tensors.matrix(f"{module}.gate", count, hidden)
        mlps = [f"{module}.experts.{expert}" for expert in range(count)]
    for mlp in mlps:
        for name, width in ups.items():
            tensors.matrix(f"{mlp}.{name}", width, hidden)
        tensors.matrix(f"{mlp}.{down}", hidden, inner)


def gpt2(config: Config) -> SeededWeights:
    tensors, hidden, inner = SeededWeights(), config["n_embd"], config["n_inner"]
    tensors.matrix("transformer.wte", config["vocab_size"], hidden, gain=2)
    tensors.matrix("transformer.wpe", config["n_positions"], hidden, gain=2)
    tensors.norm("transformer.ln_f", hidden, bias=True)
    shapes = {
        "attn.c_attn": (3 * hidden, hidden),
        "attn.c_proj": (hidden, hidden),
        "mlp.c_fc": (inner, hidden),
        "mlp.c_proj": (hidden, inner),
    }
    for index in range(config["n_layer"]):
        layer = f"transformer.h.{index}"
        for norm in ("ln_1", "ln_2"):
            tensors.norm(f"{layer}.{norm}", hidden, bias=True)
        for name, shape in shapes.items():
            tensors.matrix(f"{layer}.{name}", *shape, bias=True)
            tensors[f"{layer}.{name}.weight"] = tensors[f"{layer}.{name}.weight"].T.copy()
    return tensors


def bert_like(config: Config) -> SeededWeights:
    tensors, root = SeededWeights(), config["model_type"]
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    tables = {
        "word": config["vocab_size"],
        "position": config["max_position_embeddings"],
        "token_type": config["type_vocab_size"],
    }
    for name, rows in tables.items():
        tensors.matrix(f"{root}.embeddings.{name}_embeddings", rows, hidden)
    tensors.norm(f"{root}.embeddings.LayerNorm", hidden, bias=True)
    for index in range(config["num_hidden_layers"]):
        layer = f"{root}.encoder.layer.{index}"
        for name in ("self.query", "self.key", "self.value", "output.dense"):
            tensors.matrix(f"{layer}.attention.{name}", hidden, hidden, bias=True)
        tensors.matrix(f"{layer}.intermediate.dense", inner, hidden, bias=True)
        tensors.matrix(f"{layer}.output.dense", hidden, inner, bias=True)
        for norm in ("attention.output.LayerNorm", "output.LayerNorm"):
            tensors.norm(f"{layer}.{norm}", hidden, bias=True)
    return tensors
