"""Qwen3.5, its MoE and Qwen3-Next, including the text half of the checkpoints that take images."""

from typing import ClassVar

from ferrule.core.contract.device import A
from ferrule.core.contract.recurrent import LinearAttentionSpec
from ferrule.models.layers.attention import GatedAttention, SelfAttention, as_kind
from ferrule.models.layers.base import FeedForward, Mixer
from ferrule.models.layers.linear_attention import GatedDeltaNet
from ferrule.models.layers.mlp import get_activation
from ferrule.models.layers.moe import SharedExpertMoE
from ferrule.models.layers.norm import CentredRMSNorm, Norm
from ferrule.models.layers.rope import RotaryEmbedding, get_rope
from ferrule.models.llama import LlamaForCausalLM, llama_mlp
from ferrule.models.qwen3_moe import gated_experts, is_dense, qwen_router
from ferrule.models.transformer import Config, layer_type


class Qwen3_5ForCausalLM(LlamaForCausalLM[A]):
    """Gated delta nets in most layers, and gated attention with QK-norm in the rest."""

    prefixes = (*LlamaForCausalLM.prefixes, "model." + "language_model." * 3)
    """The last is what several tools for fine-tuning and quantising write."""
    unused_tensors = ("*visual.*", "mtp.*")
    is_packed_by_head: ClassVar[bool] = False

    @classmethod
    def make_mixer(cls, config: Config, index: int) -> Mixer[A]:
        if layer_type(config, index, "full_attention", "linear_attention") == "full_attention":
            return cls.make_attention(config, index)
        return GatedDeltaNet(
            name="linear_attn",
            hidden_size=config["hidden_size"],
            heads=LinearAttentionSpec(
                rule="gated_delta",
                num_key_heads=config["linear_num_key_heads"],
                num_value_heads=config["linear_num_value_heads"],
                key_size=config["linear_key_head_dim"],
                value_size=config["linear_value_head_dim"],
            ),
            kernel_size=config["linear_conv_kernel_dim"],
            activation=get_activation(config["hidden_act"]),
            eps=config["rms_norm_eps"],
            is_packed_by_head=cls.is_packed_by_head,
        )

    @classmethod
    def make_attention(cls, config: Config, index: int) -> SelfAttention[A]:
        attention = super().make_attention(config, index)
        return as_kind(GatedAttention, attention, qk_norms=cls.make_qk_norms(config, attention))

    @classmethod
    def make_rope(cls, config: Config, index: int, head_size: int) -> RotaryEmbedding[A]:
        # For text, the three axes of its multimodal rope all hold the same position.
        return get_rope(config["rope_parameters"], head_size, allow_partial=True)

    @classmethod
    def make_norm(cls, config: Config, name: str, size: int | None = None) -> Norm[A]:
        return CentredRMSNorm(name, size or config["hidden_size"], config["rms_norm_eps"])


class Qwen3_5MoeForCausalLM(Qwen3_5ForCausalLM[A]):
    """Qwen3.5 with an MoE whose shared expert has a sigmoid gate."""

    @classmethod
    def make_mlp(cls, config: Config, index: int) -> FeedForward[A]:
        size = config["shared_expert_intermediate_size"]
        return SharedExpertMoE(
            router=qwen_router(config),
            experts=gated_experts(config),
            shared=llama_mlp(config, name="mlp.shared_expert", intermediate_size=size),
            shared_gate_name="mlp.shared_expert_gate",
        )


class Qwen3NextForCausalLM(Qwen3_5MoeForCausalLM[A]):
    """Qwen3.5's MoE with its projections stored otherwise, and plain MLPs where the config says."""

    is_packed_by_head = True

    @classmethod
    def make_mlp(cls, config: Config, index: int) -> FeedForward[A]:
        return llama_mlp(config) if is_dense(config, index) else super().make_mlp(config, index)
