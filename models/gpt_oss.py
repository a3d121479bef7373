"""The gpt-oss family."""

from dataclasses import replace

from ferrule.core.contract.device import A
from ferrule.core.contract.experts import ClampedSwiglu
from ferrule.models.layers.attention import SelfAttention
from ferrule.models.layers.experts import InterleavedExperts
from ferrule.models.layers.moe import MoE
from ferrule.models.layers.router import Router
from ferrule.models.mistral import MistralForCausalLM
from ferrule.models.transformer import Config


class GptOssForCausalLM(MistralForCausalLM[A]):
    """Attention with sinks and alternating windows, and an MoE with biases and clamps."""

    @classmethod
    def make_attention(cls, config: Config, index: int) -> SelfAttention[A]:
        return replace(super().make_attention(config, index), sinks_name="self_attn.sinks")

    @classmethod
    def make_mlp(cls, config: Config, index: int) -> MoE[A]:
        return MoE(
            router=Router(
                name="router",
                hidden_size=config["hidden_size"],
                num_experts=config["num_local_experts"],
                top_k=config["num_experts_per_tok"],
                renormalize=True,  # the same as a softmax over the chosen logits alone
                bias=True,
            ),
            experts=InterleavedExperts(
                hidden_size=config["hidden_size"],
                intermediate_size=config["intermediate_size"],
                activation="silu",
                bias=True,
                clamp=ClampedSwiglu(
                    config.get("swiglu_limit", 7.0), config.get("swiglu_alpha", 1.702)
                ),
            ),
        )
