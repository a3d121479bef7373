"""The Phi-3 family."""

from dataclasses import replace

from ferrule.core.contract.device import A
from ferrule.models.layers.attention import SelfAttention
from ferrule.models.layers.mlp import GatedMLP
from ferrule.models.layers.rope import RotaryEmbedding, get_rope
from ferrule.models.llama import llama_mlp
from ferrule.models.mistral import MistralForCausalLM
from ferrule.models.transformer import Config


class Phi3ForCausalLM(MistralForCausalLM[A]):
    """Mistral with its projections stored stacked, and a rope that may rotate part of each head."""

    @classmethod
    def make_attention(cls, config: Config, index: int) -> SelfAttention[A]:
        return replace(super().make_attention(config, index), qkv_names=("self_attn.qkv_proj",))

    @classmethod
    def make_rope(cls, config: Config, index: int, head_size: int) -> RotaryEmbedding[A]:
        return get_rope(config["rope_parameters"], head_size, allow_partial=True)

    @classmethod
    def make_mlp(cls, config: Config, index: int) -> GatedMLP[A]:
        mlp: GatedMLP[A] = llama_mlp(config)
        return replace(mlp, up_names=("mlp.gate_up_proj",))
