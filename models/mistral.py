"""Mistral, which is also the base of the other families that have sliding windows."""

from dataclasses import replace

from ferrule.core.contract.device import A
from ferrule.core.errors import ModelError
from ferrule.models.layers.attention import SelfAttention
from ferrule.models.layers.base import FeedForward
from ferrule.models.llama import LlamaForCausalLM, llama_mlp
from ferrule.models.transformer import Config


class MistralForCausalLM(LlamaForCausalLM[A]):
    """Llama with sliding-window attention, and no bias in the MLP."""

    @classmethod
    def make_attention(cls, config: Config, index: int) -> SelfAttention[A]:
        return replace(super().make_attention(config, index), window=sliding_window(config, index))

    @classmethod
    def make_mlp(cls, config: Config, index: int) -> FeedForward[A]:
        return llama_mlp(config)


def sliding_window(config: Config, index: int) -> int | None:
    """Returns a layer's window, or None for full attention. Without `layer_types`, all have one."""
    num_layers = config["num_hidden_layers"]
    layer_types = config.get("layer_types") or ["sliding_attention"] * num_layers
    if len(layer_types) != num_layers:
        raise ModelError(f"layer_types has {len(layer_types)} entries for {num_layers} layers")
    if layer_types[index] not in ("full_attention", "sliding_attention"):
        raise ModelError(f"the layer type {layer_types[index]!r} is not supported")
    return config.get("sliding_window") if layer_types[index] == "sliding_attention" else None
