"""The dense Qwen3 family."""

from dataclasses import replace

from ferrule.core.contract.device import A
from ferrule.models.layers.attention import SelfAttention
from ferrule.models.mistral import MistralForCausalLM
from ferrule.models.transformer import Config


class Qwen3ForCausalLM(MistralForCausalLM[A]):
    """Mistral with an RMS norm on each query and key head."""

    @classmethod
    def make_attention(cls, config: Config, index: int) -> SelfAttention[A]:
        attention = super().make_attention(config, index)
        q_norm = cls.make_norm(config, "self_attn.q_norm", attention.head_size)
        k_norm = cls.make_norm(config, "self_attn.k_norm", attention.head_size)
        return replace(attention, qk_norms=(q_norm, k_norm))
