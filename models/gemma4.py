"""The Gemma 4 family, including the text half of the checkpoints that take images and audio."""

from dataclasses import replace

from ferrule.core.contract.device import A
from ferrule.core.errors import ModelError
from ferrule.models.gemma3 import Gemma3ForCausalLM
from ferrule.models.layers.attention import SelfAttention, as_kind
from ferrule.models.layers.base import FeedForward, InputLayer
from ferrule.models.layers.block import Block
from ferrule.models.layers.experts import Experts
from ferrule.models.layers.gemma4_block import Gemma4Block, ParallelExperts
from ferrule.models.layers.mlp import get_activation
from ferrule.models.layers.moe import MoE
from ferrule.models.layers.norm import Norm, RMSNorm
from ferrule.models.layers.per_layer_input import PerLayerEmbedding, PerLayerGate
from ferrule.models.layers.router import Router
from ferrule.models.layers.shared_kv_attention import BorrowingAttention, LendingAttention
from ferrule.models.llama import llama_mlp
from ferrule.models.qwen3_moe import gated_experts
from ferrule.models.transformer import Config


class Gemma4ForCausalLM(Gemma3ForCausalLM[A]):
    """Gemma 3 with wider global heads, shared KV, per-layer embeddings and, in some, experts."""

    unused_tensors = (
        "*vision_tower.*",
        "*audio_tower.*",
        "*embed_vision.*",
        "*embed_audio.*",
        "*vision_embedder.*",
    )

    @classmethod
    def find_unused(cls, config: Config) -> list[str]:
        borrowing = range(_first_borrower(config), config["num_hidden_layers"])
        return [*cls.unused_tensors, *(f"*layers.{i}.self_attn.[kv]_*" for i in borrowing)]

    @classmethod
    def make_input_layer(cls, config: Config) -> InputLayer[A]:
        if not (size := config.get("hidden_size_per_layer_input")):
            return super().make_input_layer(config)
        hidden_size = config["hidden_size"]
        eps = config["rms_norm_eps"]
        count = config["num_hidden_layers"]
        return PerLayerEmbedding(hidden_size=hidden_size, size=size, num_layers=count, eps=eps)

    @classmethod
    def make_block(cls, config: Config, index: int) -> Block[A]:
        by_layer = {int(key): each for key, each in (config["per_layer_config"] or {}).items()}
        config = {**config, **by_layer.get(index, {})}
        hidden_size, eps = config["hidden_size"], config["rms_norm_eps"]
        experts = own_input = None
        if config.get("enable_moe_block"):
            router = Router[A](
                name="router.proj",
                hidden_size=hidden_size,
                num_experts=config["num_experts"],
                top_k=config["top_k_experts"],
                renormalize=True,
                scales_name="router.per_expert_scale",
            )
            stored: Experts[A] = replace(gated_experts(config), prefixes=("", "moe."))
            experts = ParallelExperts(MoE(router=router, experts=stored, prefixes=("",)), eps)
        if size := config.get("hidden_size_per_layer_input"):
            activation = get_activation(config["hidden_activation"])
            own_input = PerLayerGate[A](
                index=index, hidden_size=hidden_size, size=size, activation=activation, eps=eps
            )
        return Gemma4Block(
            **vars(super().make_block(config, index)), experts=experts, own_input=own_input
        )

    @classmethod
    def make_attention(cls, config: Config, index: int) -> SelfAttention[A]:
        unscaled = {**config, "query_pre_attn_scalar": 1, "attn_logit_softcapping": None}
        attention, kinds = super().make_attention(unscaled, index), config["layer_types"]
        if index < _first_borrower(config):
            from_keys = config["attention_k_eq_v"] and kinds[index] == "full_attention"
            return as_kind(
                LendingAttention, attention, kv_key=kinds[index], values_from_keys=from_keys
            )
        if kinds[index] not in kinds[: _first_borrower(config)]:
            raise ModelError(f"num_kv_shared_layers leaves layer {index} no KV to read")
        return as_kind(BorrowingAttention, attention, kv_key=kinds[index])

    @classmethod
    def make_mlp(cls, config: Config, index: int) -> FeedForward[A]:
        is_wide = config["use_double_wide_mlp"] and index >= _first_borrower(config)
        return llama_mlp(
            config, intermediate_size=config["intermediate_size"] * (2 if is_wide else 1)
        )

    @classmethod
    def make_norm(cls, config: Config, name: str, size: int | None = None) -> Norm[A]:
        return RMSNorm(name, size or config["hidden_size"], config["rms_norm_eps"])


def _first_borrower(config: Config) -> int:
    """Returns the index of the first layer that has no KV of its own."""
    return max(0, int(config["num_hidden_layers"] - config["num_kv_shared_layers"]))
