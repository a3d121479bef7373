"""The GLM-4 MoE family, which GLM-4.5 to 4.7 belong to."""

from dataclasses import replace

from ferrule.core.contract.device import A
from ferrule.models.deepseek_v3 import DeepseekMoE
from ferrule.models.layers.attention import SelfAttention
from ferrule.models.layers.rope import RotaryEmbedding, get_rope
from ferrule.models.transformer import Config


class Glm4MoeForCausalLM(DeepseekMoE[A]):
    """Grouped-query attention with rope on part of each head, and DeepSeek's MoE."""

    @classmethod
    def make_attention(cls, config: Config, index: int) -> SelfAttention[A]:
        attention = super().make_attention(config, index)
        qk_norms = cls.make_qk_norms(config, attention) if config["use_qk_norm"] else ()
        return replace(attention, out_bias=False, qk_norms=qk_norms)

    @classmethod
    def make_rope(cls, config: Config, index: int, head_size: int) -> RotaryEmbedding[A]:
        return get_rope(config["rope_parameters"], head_size, allow_partial=True)
