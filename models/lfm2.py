"""The LFM2 family and its MoE, including the text half of the checkpoints that take images."""

from dataclasses import replace

from ferrule.core.contract.device import A
from ferrule.models.layers.base import FeedForward, Mixer
from ferrule.models.layers.block import Block, PreNormBlock
from ferrule.models.layers.experts import Experts
from ferrule.models.layers.mlp import GatedMLP
from ferrule.models.layers.moe import MoE
from ferrule.models.layers.norm import Norm, RMSNorm
from ferrule.models.layers.router import Router
from ferrule.models.layers.short_conv import GatedShortConv
from ferrule.models.llama import LlamaForCausalLM
from ferrule.models.transformer import Config, layer_type


class Lfm2ForCausalLM(LlamaForCausalLM[A]):
    """Gated short convolutions in most layers, and attention with QK-norm in the rest."""

    unused_tensors = ("*vision_tower.*", "*multi_modal_projector.*")

    @classmethod
    def make_block(cls, config: Config, index: int) -> Block[A]:
        return PreNormBlock(
            name=f"layers.{index}",
            mixer_norm=cls.make_norm(config, "operator_norm"),
            mixer=cls.make_mixer(config, index),
            mlp_norm=cls.make_norm(config, "ffn_norm"),
            mlp=cls.make_mlp(config, index),
        )

    @classmethod
    def make_mixer(cls, config: Config, index: int) -> Mixer[A]:
        if layer_type(config, index, "conv", "full_attention") == "conv":
            size, bias = config["conv_L_cache"], config["conv_bias"]
            return GatedShortConv(hidden_size=config["hidden_size"], kernel_size=size, bias=bias)
        attention = cls.make_attention(config, index)
        qk_norms = cls.make_qk_norms(config, attention, "layernorm")
        return replace(attention, qk_norms=qk_norms, out_name="self_attn.out_proj")

    @classmethod
    def make_mlp(cls, config: Config, index: int) -> FeedForward[A]:
        size = config["intermediate_size"]
        if config.get("block_auto_adjust_ff_dim"):
            size = int(2 * size / 3)
            if (factor := config["block_ffn_dim_multiplier"]) is not None:
                size = int(factor * size)
                size += -size % config["block_multiple_of"]
        return GatedMLP(
            hidden_size=config["hidden_size"],
            intermediate_size=size,
            activation="silu",
            up_names=("feed_forward.w1", "feed_forward.w3"),
            down_name="feed_forward.w2",
        )

    @classmethod
    def make_norm(cls, config: Config, name: str, size: int | None = None) -> Norm[A]:
        return RMSNorm(name, size or config["hidden_size"], config["norm_eps"])

    @classmethod
    def make_final_norm(cls, config: Config) -> Norm[A]:
        return cls.make_norm(config, "embedding_norm")


class Lfm2MoeForCausalLM(Lfm2ForCausalLM[A]):
    """LFM2 with an MoE that has a sigmoid router, after a few dense layers."""

    @classmethod
    def make_mlp(cls, config: Config, index: int) -> FeedForward[A]:
        if index < config["num_dense_layers"]:
            return super().make_mlp(config, index)
        return MoE(
            router=Router(
                hidden_size=config["hidden_size"],
                num_experts=config["num_experts"],
                top_k=config["num_experts_per_tok"],
                sigmoid=True,
                renormalize=config["norm_topk_prob"],
                eps=1e-6,
                scale=config["routed_scaling_factor"],
                choice_bias_name="expert_bias" if config["use_expert_bias"] else None,
            ),
            experts=Experts(
                hidden_size=config["hidden_size"],
                intermediate_size=config["moe_intermediate_size"],
                activation="silu",
                names=("w1", "w3", "w2"),
            ),
            prefixes=("feed_forward.",),
        )
