"""The Qwen3-MoE family."""

from ferrule.core.contract.device import A
from ferrule.models.layers.base import FeedForward
from ferrule.models.layers.experts import Experts
from ferrule.models.layers.mlp import get_activation
from ferrule.models.layers.moe import MoE
from ferrule.models.layers.router import Router
from ferrule.models.qwen3 import Qwen3ForCausalLM
from ferrule.models.transformer import Config


class Qwen3MoeForCausalLM(Qwen3ForCausalLM[A]):
    """Qwen3 with an MoE in place of the MLP, in the layers that the config selects."""

    @classmethod
    def make_mlp(cls, config: Config, index: int) -> FeedForward[A]:
        if is_dense(config, index):
            return super().make_mlp(config, index)
        return MoE(router=qwen_router(config), experts=gated_experts(config))


def is_dense(config: Config, index: int) -> bool:
    """Whether a layer of one of Qwen's MoE models has a plain MLP."""
    is_skipped = (index + 1) % config.get("decoder_sparse_step", 1)
    return bool(is_skipped) or index in (config.get("mlp_only_layers") or ())


def qwen_router(config: Config) -> Router[A]:
    return Router(
        hidden_size=config["hidden_size"],
        num_experts=config.get("num_local_experts", config.get("num_experts")),
        top_k=config["num_experts_per_tok"],
        renormalize=config.get("norm_topk_prob", True),
    )


def gated_experts(config: Config) -> Experts[A]:
    """Makes the experts of a config that has `moe_intermediate_size`."""
    return Experts(
        hidden_size=config["hidden_size"],
        intermediate_size=config["moe_intermediate_size"],
        activation=get_activation(config.get("hidden_activation") or config["hidden_act"]),
    )
