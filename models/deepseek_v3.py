"""DeepSeek-V3 and its kin: Kimi K2, GLM-4.7-Flash and Mistral 4."""

from dataclasses import replace

from ferrule.core.contract.device import A
from ferrule.models.layers.base import FeedForward
from ferrule.models.layers.experts import Experts
from ferrule.models.layers.latent_attention import LatentAttention
from ferrule.models.layers.mlp import MLP
from ferrule.models.layers.moe import MoE, SharedExpertMoE
from ferrule.models.layers.rope import QueryScale, get_rope
from ferrule.models.layers.rope_scaling import yarn_mscale
from ferrule.models.layers.router import Router
from ferrule.models.llama import LlamaForCausalLM, llama_mlp
from ferrule.models.qwen3_moe import gated_experts
from ferrule.models.transformer import Config


class DeepseekMoE(LlamaForCausalLM[A]):
    """The base of the families with DeepSeek's MoE, which follows a few dense layers."""

    unused_tensors = ("*.rotary_emb.inv_freq", "*vision_tower.*", "*_projector.*")

    @classmethod
    def find_unused(cls, config: Config) -> list[str]:
        # The layers after the last predict further tokens. Some configs do not count theirs.
        first, count = config["num_hidden_layers"], config.get("num_nextn_predict_layers", 1) or 0
        return [*cls.unused_tensors, *(f"*layers.{first + index}.*" for index in range(count))]

    @classmethod
    def make_router(cls, config: Config) -> Router[A]:
        return deepseek_router(config)

    @classmethod
    def make_mlp(cls, config: Config, index: int) -> FeedForward[A]:
        kinds = config.get("mlp_layer_types")
        if kinds[index] != "sparse" if kinds else index < config["first_k_dense_replace"]:
            return llama_mlp(config)
        router = cls.make_router(config)
        experts: Experts[A] = gated_experts(config)
        if not (size := experts.intermediate_size * (config["n_shared_experts"] or 0)):
            return MoE(router=router, experts=experts)
        shared: MLP[A] = llama_mlp(config, name="mlp.shared_experts", intermediate_size=size)
        return SharedExpertMoE(router=router, experts=experts, shared=shared)


class DeepseekV3ForCausalLM(DeepseekMoE[A]):
    """Latent attention, and an MoE with a grouped sigmoid router and a shared expert."""

    @classmethod
    def make_mixer(cls, config: Config, index: int) -> LatentAttention[A]:
        rope, rope_size = config["rope_parameters"], config["qk_rope_head_dim"]
        scale = (config["qk_nope_head_dim"] + rope_size) ** -0.5
        if rope.get("rope_type", "default") != "default" and rope.get("mscale_all_dim"):
            scale *= yarn_mscale(rope["factor"], rope["mscale_all_dim"]) ** 2
        return LatentAttention(
            hidden_size=config["hidden_size"],
            num_heads=config["num_attention_heads"],
            query_rank=config["q_lora_rank"],
            latent_size=config["kv_lora_rank"],
            plain_size=config["qk_nope_head_dim"],
            rope_size=rope_size,
            value_size=config["v_head_dim"],
            scale=scale,
            rope=get_rope({**rope, "partial_rotary_factor": 1}, rope_size),
            is_interleaved=config["rope_interleave"],
            bias=config["attention_bias"],
        )


class Mistral4ForCausalLM(DeepseekV3ForCausalLM[A]):
    """DeepSeek-V3 with a softmax router, and queries that are scaled by their position."""

    @classmethod
    def make_router(cls, config: Config) -> Router[A]:
        return replace(deepseek_router(config), sigmoid=False, choice_bias_name=None)

    @classmethod
    def make_mixer(cls, config: Config, index: int) -> LatentAttention[A]:
        # transformers applies YaRN's factor as in DeepSeek. Mistral's own config turns it off.
        mixer = super().make_mixer(config, index)
        query_scale = QueryScale[A](config["rope_parameters"])
        scale = (mixer.plain_size + mixer.rope_size) ** -0.5
        return replace(mixer, scale=scale, query_scale=query_scale)


def deepseek_router(config: Config) -> Router[A]:
    """Makes the router that scores by sigmoid, and chooses with a bias among the best groups."""
    return Router(
        hidden_size=config["hidden_size"],
        num_experts=config["n_routed_experts"],
        top_k=config["num_experts_per_tok"],
        sigmoid=True,
        renormalize=config["norm_topk_prob"],
        num_groups=config["n_group"],
        top_groups=config["topk_group"],
        scale=config["routed_scaling_factor"],
        choice_bias_name="gate.e_score_correction_bias",
    )
