"""The Gemma 2 family, which later Gemmas build on."""

from dataclasses import replace

from ferrule.core.config import ModelSpec
from ferrule.core.contract.backend import Settings
from ferrule.core.contract.device import A
from ferrule.core.contract.ops import Ops
from ferrule.core.errors import ModelError
from ferrule.models.layers.attention import SelfAttention
from ferrule.models.layers.base import InputLayer
from ferrule.models.layers.block import Block, SandwichBlock
from ferrule.models.layers.embedding import EmbeddingScale, LMHead
from ferrule.models.layers.norm import CentredRMSNorm, Norm
from ferrule.models.mistral import MistralForCausalLM
from ferrule.models.transformer import Config


class Gemma2ForCausalLM(MistralForCausalLM[A]):
    """Mistral with sandwich norms, scaled embeddings, and soft caps on scores and logits."""

    def __init__(self, spec: ModelSpec, ops: Ops[A], settings: Settings) -> None:
        if ops.precision.activations == "float16":
            raise ModelError("this family overflows float16; use --dtype bfloat16 or float32")
        super().__init__(spec, ops, settings)

    @classmethod
    def make_input_layer(cls, config: Config) -> InputLayer[A]:
        return EmbeddingScale(config["hidden_size"] ** 0.5)

    @classmethod
    def make_block(cls, config: Config, index: int) -> Block[A]:
        return SandwichBlock(
            name=f"layers.{index}",
            mixer_norm=cls.make_norm(config, "input_layernorm"),
            mixer=cls.make_attention(config, index),
            post_mixer_norm=cls.make_norm(config, "post_attention_layernorm"),
            mlp_norm=cls.make_norm(config, "pre_feedforward_layernorm"),
            mlp=cls.make_mlp(config, index),
            post_mlp_norm=cls.make_norm(config, "post_feedforward_layernorm"),
        )

    @classmethod
    def make_attention(cls, config: Config, index: int) -> SelfAttention[A]:
        scale, softcap = config["query_pre_attn_scalar"] ** -0.5, config["attn_logit_softcapping"]
        return replace(super().make_attention(config, index), scale=scale, softcap=softcap)

    @classmethod
    def make_norm(cls, config: Config, name: str, size: int | None = None) -> Norm[A]:
        return CentredRMSNorm(name, size or config["hidden_size"], config["rms_norm_eps"])

    @classmethod
    def make_head(cls, config: Config) -> LMHead[A]:
        return replace(super().make_head(config), softcap=config["final_logit_softcapping"])
