"""The Gemma 3 family, including the text half of the checkpoints that take images."""

from dataclasses import replace
from typing import ClassVar

from ferrule.core.contract.device import A
from ferrule.core.errors import ModelError
from ferrule.models.gemma2 import Gemma2ForCausalLM
from ferrule.models.layers.attention import SelfAttention
from ferrule.models.layers.rope import RotaryEmbedding, get_rope
from ferrule.models.mistral import sliding_window
from ferrule.models.transformer import Config


class Gemma3ForCausalLM(Gemma2ForCausalLM[A]):
    """Gemma 2 with QK-norm in place of the cap on scores, and a second rope for sliding windows."""

    unused_tensors: ClassVar[tuple[str, ...]] = ("*vision_tower.*", "*multi_modal_projector.*")

    @classmethod
    def make_attention(cls, config: Config, index: int) -> SelfAttention[A]:
        attention = super().make_attention(config, index)
        if attention.softcap:
            raise ModelError("attn_logit_softcapping is not supported in Gemma 3")
        return replace(attention, qk_norms=cls.make_qk_norms(config, attention))

    @classmethod
    def make_rope(cls, config: Config, index: int, head_size: int) -> RotaryEmbedding[A]:
        full, sliding = map(config["rope_parameters"].get, ("full_attention", "sliding_attention"))
        parameters = (sliding or full) if sliding_window(config, index) else (full or sliding)
        return get_rope(parameters, head_size)
