"""The Qwen2 family."""

from dataclasses import replace

from ferrule.core.contract.device import A
from ferrule.models.layers.attention import SelfAttention
from ferrule.models.mistral import MistralForCausalLM
from ferrule.models.transformer import Config


class Qwen2ForCausalLM(MistralForCausalLM[A]):
    """Mistral with biases on the query, key and value projections."""

    @classmethod
    def make_attention(cls, config: Config, index: int) -> SelfAttention[A]:
        return replace(super().make_attention(config, index), qkv_bias=True, out_bias=False)
