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
        return replace(attention, qk_norms=cls.make_qk_norms(config, attention))
