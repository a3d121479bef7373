"""Llama 2 and 3, and SmolLM. Most other decoders subclass this one and replace some layers."""

from typing import ClassVar

from ferrule.core.contract.device import A
from ferrule.models.layers.attention import SelfAttention
from ferrule.models.layers.base import FeedForward, Mixer
from ferrule.models.layers.block import Block, PreNormBlock
from ferrule.models.layers.embedding import LMHead, TokenEmbedding
from ferrule.models.layers.mlp import GatedMLP, get_activation
from ferrule.models.layers.norm import Norm, RMSNorm
from ferrule.models.layers.rope import RotaryEmbedding, get_rope
from ferrule.models.transformer import CausalLM, Config


class LlamaForCausalLM(CausalLM[A]):
    """Pre-norm blocks of grouped-query attention with rope, RMS norms and a gated MLP."""

    prefixes: ClassVar[tuple[str, ...]] = (
        "model.",
        "language_model.model.",
        "model.language_model.",
        "",
    )
    """The middle two are those of checkpoints that also take images."""
    unused_tensors: ClassVar[tuple[str, ...]] = ("*.rotary_emb.inv_freq",)

    @classmethod
    def make_embedding(cls, config: Config) -> TokenEmbedding[A]:
        return TokenEmbedding("embed_tokens", config["hidden_size"])

    @classmethod
    def make_block(cls, config: Config, index: int) -> Block[A]:
        return PreNormBlock(
            name=f"layers.{index}",
            mixer_norm=cls.make_norm(config, "input_layernorm"),
            mixer=cls.make_mixer(config, index),
            mlp_norm=cls.make_norm(config, "post_attention_layernorm"),
            mlp=cls.make_mlp(config, index),
        )

    @classmethod
    def make_mixer(cls, config: Config, index: int) -> Mixer[A]:
        return cls.make_attention(config, index)

    @classmethod
    def make_attention(cls, config: Config, index: int) -> SelfAttention[A]:
        hidden_size, num_heads = config["hidden_size"], config["num_attention_heads"]
        head_size = config.get("head_dim") or hidden_size // num_heads
        return SelfAttention(
            hidden_size=hidden_size,
            num_heads=num_heads,
            num_kv_heads=config.get("num_key_value_heads") or num_heads,
            head_size=head_size,
            qkv_bias=config.get("attention_bias", False),
            out_bias=config.get("attention_bias", False),
            rope=cls.make_rope(config, index, head_size),
        )

    @classmethod
    def make_rope(cls, config: Config, index: int, head_size: int) -> RotaryEmbedding[A]:
        return get_rope(config["rope_parameters"], head_size)

    @classmethod
    def make_mlp(cls, config: Config, index: int) -> FeedForward[A]:
        return llama_mlp(config, bias=config.get("mlp_bias", False))

    @classmethod
    def make_norm(cls, config: Config, name: str, size: int | None = None) -> Norm[A]:
        return RMSNorm(name, size or config["hidden_size"], config["rms_norm_eps"])

    @classmethod
    def make_qk_norms(
        cls, config: Config, attention: SelfAttention[A], suffix: str = "norm"
    ) -> tuple[Norm[A], ...]:
        names = f"self_attn.q_{suffix}", f"self_attn.k_{suffix}"
        return tuple(cls.make_norm(config, name, attention.head_size) for name in names)

    @classmethod
    def make_final_norm(cls, config: Config) -> Norm[A]:
        return cls.make_norm(config, "norm")

    @classmethod
    def make_head(cls, config: Config) -> LMHead[A]:
        names = "lm_head", "language_model.lm_head"
        return LMHead(config["hidden_size"], config.get("tie_word_embeddings", False), names=names)


def llama_mlp(
    config: Config, *, bias: bool = False, name: str = "mlp", intermediate_size: int | None = None
) -> GatedMLP[A]:
    """Makes the gated MLP that a config with Llama's keys describes."""
    return GatedMLP(
        hidden_size=config["hidden_size"],
        intermediate_size=config["intermediate_size"]
        if intermediate_size is None
        else intermediate_size,
        activation=get_activation(config.get("hidden_activation") or config["hidden_act"]),
        bias=bias,
        up_names=(f"{name}.gate_proj", f"{name}.up_proj"),
        down_name=f"{name}.down_proj",
    )
