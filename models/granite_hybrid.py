"""Granite 4, whose layers are Mamba2 or attention, with or without experts."""

from dataclasses import replace

from ferrule.core.contract.device import A
from ferrule.core.contract.recurrent import LinearAttentionSpec
from ferrule.models.layers.base import FeedForward, InputLayer, Mixer
from ferrule.models.layers.block import Block, ScaledBlock
from ferrule.models.layers.embedding import EmbeddingScale, LMHead
from ferrule.models.layers.experts import Experts
from ferrule.models.layers.linear_attention import Mamba2
from ferrule.models.layers.mlp import GatedMLP, get_activation
from ferrule.models.layers.moe import SharedExpertMoE
from ferrule.models.layers.rope import RotaryEmbedding, get_rope
from ferrule.models.layers.router import Router
from ferrule.models.llama import LlamaForCausalLM
from ferrule.models.transformer import Config, layer_type


class GraniteMoeHybridForCausalLM(LlamaForCausalLM[A]):
    """Mamba2 in most layers, an MLP beside any experts, and a constant factor on every output."""

    @classmethod
    def make_input_layer(cls, config: Config) -> InputLayer[A]:
        return EmbeddingScale(config["embedding_multiplier"])

    @classmethod
    def make_block(cls, config: Config, index: int) -> Block[A]:
        return ScaledBlock(
            **vars(super().make_block(config, index)), scale=config["residual_multiplier"]
        )

    @classmethod
    def make_mixer(cls, config: Config, index: int) -> Mixer[A]:
        if layer_type(config, index, "full_attention", "linear_attention") == "full_attention":
            return replace(cls.make_attention(config, index), scale=config["attention_multiplier"])
        return Mamba2(
            name="mamba",
            hidden_size=config["hidden_size"],
            heads=LinearAttentionSpec(
                rule="mamba2",
                num_key_heads=config["mamba_n_groups"],
                num_value_heads=config["mamba_n_heads"],
                key_size=config["mamba_d_state"],
                value_size=config["mamba_d_head"],
                dt_limits=tuple(config["time_step_limit"]),
            ),
            kernel_size=config["mamba_d_conv"],
            activation=get_activation(config["hidden_act"]),
            eps=config["rms_norm_eps"],
            bias=config["mamba_proj_bias"],
            conv_bias=config["mamba_conv_bias"],
        )

    @classmethod
    def make_rope(cls, config: Config, index: int, head_size: int) -> RotaryEmbedding[A]:
        has_rope = config["position_embedding_type"] == "rope"
        return get_rope(config["rope_parameters"] if has_rope else None, head_size)

    @classmethod
    def make_mlp(cls, config: Config, index: int) -> FeedForward[A]:
        hidden_size, activation = config["hidden_size"], get_activation(config["hidden_act"])
        shared = GatedMLP[A](
            hidden_size=hidden_size,
            intermediate_size=config["shared_intermediate_size"],
            activation=activation,
            up_names=("shared_mlp.input_linear",),
            down_name="shared_mlp.output_linear",
        )
        if not config["num_local_experts"]:
            return shared
        return SharedExpertMoE(
            router=Router(
                name="router.layer",
                hidden_size=hidden_size,
                num_experts=config["num_local_experts"],
                top_k=config["num_experts_per_tok"],
                renormalize=True,
            ),
            experts=Experts(
                hidden_size=hidden_size,
                intermediate_size=config["intermediate_size"],
                activation=activation,
                stacked_names=("input_linear.weight", "output_linear.weight"),
            ),
            shared=shared,
            prefixes=("block_sparse_moe.",),
        )

    @classmethod
    def make_head(cls, config: Config) -> LMHead[A]:
        return replace(super().make_head(config), scale=1 / config["logits_scaling"])
