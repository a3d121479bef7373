"""Mistral, which is also the base of the other families that have sliding windows."""

from collections.abc import Sequence
from dataclasses import replace

from ferrule.core.contract.device import A
from ferrule.models.layers.attention import SelfAttention
from ferrule.models.layers.base import FeedForward
from ferrule.models.layers.block import BaseBlock
from ferrule.models.llama import LlamaForCausalLM, llama_mlp
from ferrule.models.transformer import Config, layer_type


class MistralForCausalLM(LlamaForCausalLM[A]):
    """Llama with sliding-window attention, and no bias in the MLP."""

    @classmethod
    def make_blocks(cls, config: Config) -> Sequence[BaseBlock[A]]:
        return [cls.make_block(config, index) for index in range(len(_layer_types(config)))]

    @classmethod
    def make_attention(cls, config: Config, index: int) -> SelfAttention[A]:
        return replace(super().make_attention(config, index), window=sliding_window(config, index))

    @classmethod
    def make_mlp(cls, config: Config, index: int) -> FeedForward[A]:
        return llama_mlp(config)


def sliding_window(config: Config, index: int) -> int | None:
    """Returns a layer's window, or None for full attention."""
    kinds = {"layer_types": _layer_types(config)}
    is_full = layer_type(kinds, index, "full_attention", "sliding_attention") == "full_attention"
    return None if is_full else config.get("sliding_window")


def _layer_types(config: Config) -> Sequence[str]:
    num_layers: int = config["num_hidden_layers"]
    return config.get("layer_types") or ["sliding_attention"] * num_layers
