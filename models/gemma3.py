"""The Gemma 3 family, including the text half of the checkpoints that take images."""

from dataclasses import replace

from ferrule.core.contract.device import A
from ferrule.core.errors import ModelError
from ferrule.models.gemma2 import Gemma2ForCausalLM
from ferrule.models.layers.attention import SelfAttention
from ferrule.models.layers.embedding import LMHead
from ferrule.models.layers.rope import RotaryEmbedding, get_rope
from ferrule.models.mistral import sliding_window
from ferrule.models.transformer import Config


class Gemma3ForCausalLM(Gemma2ForCausalLM[A]):
    """Gemma 2 with QK-norm in place of the cap on scores, and a second rope for sliding windows."""

    prefixes = ("model.", "language_model.model.", "model.language_model.", "")
    unused_tensors = ("*vision_tower.*", "*multi_modal_projector.*")

    @classmethod
    def make_attention(cls, config: Config, index: int) -> SelfAttention[A]:
        attention = super().make_attention(config, index)
        if attention.softcap:
            raise ModelError("attn_logit_softcapping is not supported in Gemma 3")
        q_norm = cls.make_norm(config, "self_attn.q_norm", attention.head_size)
        k_norm = cls.make_norm(config, "self_attn.k_norm", attention.head_size)
        return replace(attention, qk_norms=(q_norm, k_norm))

    @classmethod
    def make_rope(cls, config: Config, index: int, head_size: int) -> RotaryEmbedding[A]:
        full, sliding = map(config["rope_parameters"].get, ("full_attention", "sliding_attention"))
        parameters = (sliding or full) if sliding_window(config, index) else (full or sliding)
        return get_rope(parameters, head_size)

    @classmethod
    def make_head(cls, config: Config) -> LMHead[A]:
        return replace(super().make_head(config), names=("lm_head", "language_model.lm_head"))
