"""The Nemotron-H family, which Nemotron Nano 2 and Nemotron 3 belong to."""

from collections.abc import Sequence

from ferrule.core.contract.device import A
from ferrule.core.contract.recurrent import LinearAttentionSpec
from ferrule.core.errors import ModelError
from ferrule.models.deepseek_v3 import deepseek_router
from ferrule.models.layers.attention import SelfAttention
from ferrule.models.layers.base import FeedForward, Mixer
from ferrule.models.layers.block import BaseBlock, HalfBlock
from ferrule.models.layers.embedding import LMHead, TokenEmbedding
from ferrule.models.layers.experts import Experts
from ferrule.models.layers.linear_attention import Mamba2
from ferrule.models.layers.mlp import SelfGatedMLP, get_activation
from ferrule.models.layers.moe import LatentMoE, MoE, SharedExpertMoE
from ferrule.models.layers.norm import Norm, RMSNorm
from ferrule.models.layers.rope import get_rope
from ferrule.models.transformer import CausalLM, Config


class NemotronHForCausalLM(CausalLM[A]):
    """Blocks of one layer each: Mamba2, attention with no rope, an MLP with ReLU², or an MoE."""

    prefixes = ("backbone.", "model.")
    unused_tensors = ("mtp.*",)

    @classmethod
    def make_embedding(cls, config: Config) -> TokenEmbedding[A]:
        return TokenEmbedding("embeddings", config["hidden_size"])

    @classmethod
    def make_blocks(cls, config: Config) -> Sequence[BaseBlock[A]]:
        return [cls.make_block(config, index) for index in range(len(config["layers_block_type"]))]

    @classmethod
    def make_block(cls, config: Config, index: int) -> BaseBlock[A]:
        layer: Mixer[A] | FeedForward[A]
        match kind := config["layers_block_type"][index]:
            case "linear_attention":
                layer = _mamba(config)
            case "full_attention":
                layer = _attention(config)
            case "mlp":
                layer = _mlp(config, "mixer", config["intermediate_size"])
            case "moe":
                layer = _moe(config)
            case _:
                raise ModelError(f"the layer type {kind!r} is not supported")
        norm = RMSNorm[A]("norm", config["hidden_size"], config["layer_norm_epsilon"])
        return HalfBlock(name=f"layers.{index}", norm=norm, layer=layer)

    @classmethod
    def make_final_norm(cls, config: Config) -> Norm[A]:
        return RMSNorm("norm_f", config["hidden_size"], config["layer_norm_epsilon"])

    @classmethod
    def make_head(cls, config: Config) -> LMHead[A]:
        return LMHead(config["hidden_size"], tied=config["tie_word_embeddings"])


def _mamba(config: Config) -> Mamba2[A]:
    return Mamba2(
        name="mixer",
        hidden_size=config["hidden_size"],
        heads=LinearAttentionSpec(
            rule="mamba2",
            num_key_heads=config["n_groups"],
            num_value_heads=config["mamba_num_heads"],
            key_size=config["ssm_state_size"],
            value_size=config["mamba_head_dim"],
            dt_limits=tuple(config["time_step_limit"]),
        ),
        kernel_size=config["conv_kernel"],
        activation=get_activation(config["mamba_hidden_act"]),
        eps=config["layer_norm_epsilon"],
        bias=config["use_bias"],
        conv_bias=config["use_conv_bias"],
    )


def _attention(config: Config) -> SelfAttention[A]:
    return SelfAttention(
        hidden_size=config["hidden_size"],
        num_heads=config["num_attention_heads"],
        num_kv_heads=config["num_key_value_heads"],
        head_size=config["head_dim"],
        rope=get_rope(None, config["head_dim"]),
        qkv_names=("mixer.q_proj", "mixer.k_proj", "mixer.v_proj"),
        out_name="mixer.o_proj",
    )


def _mlp(config: Config, name: str, size: int) -> SelfGatedMLP[A]:
    if (activation := config["mlp_hidden_act"]) != "relu2":
        raise ModelError(f"the activation {activation!r} is not supported in this family")
    return SelfGatedMLP(
        hidden_size=config["hidden_size"],
        intermediate_size=size,
        activation="relu",
        bias=config["mlp_bias"],
        up_names=(f"{name}.up_proj",),
        down_name=f"{name}.down_proj",
    )


def _moe(config: Config) -> FeedForward[A]:
    shared: SelfGatedMLP[A] = _mlp(
        config, "mixer.shared_experts", config["moe_shared_expert_intermediate_size"]
    )
    experts = Experts[A](
        hidden_size=config["moe_latent_size"] or config["hidden_size"],
        intermediate_size=config["moe_intermediate_size"],
        activation="relu",
        names=("up_proj", "down_proj"),
        stacked_names=("experts.up_proj", "experts.down_proj"),
    )
    moe = MoE(router=deepseek_router(config), experts=experts, prefixes=("mixer.",))
    if not config["moe_latent_size"]:
        return SharedExpertMoE(**vars(moe), shared=shared)
    return LatentMoE(
        moe=moe, shared=shared, down_name="mixer.fc1_latent_proj", up_name="mixer.fc2_latent_proj"
    )
