"""The Qwen3-MoE family."""

from ferrule.core.contract.device import A
from ferrule.models.layers.base import FeedForward
from ferrule.models.layers.mlp import get_activation
from ferrule.models.layers.moe import MoE
from ferrule.models.qwen3 import Qwen3ForCausalLM
from ferrule.models.transformer import Config


class Qwen3MoeForCausalLM(Qwen3ForCausalLM[A]):
    """Qwen3 with an MoE in place of the MLP, in the layers that the config selects."""

    @classmethod
    def make_mlp(cls, config: Config, index: int) -> FeedForward[A]:
        dense_layers = config["mlp_only_layers"] or ()
        if (index + 1) % config["decoder_sparse_step"] or index in dense_layers:
            return super().make_mlp(config, index)
        return MoE(
            hidden_size=config["hidden_size"],
            intermediate_size=config["moe_intermediate_size"],
            activation=get_activation(config["hidden_act"]),
            num_experts=config.get("num_local_experts", config.get("num_experts")),
            top_k=config["num_experts_per_tok"],
            renormalize=config["norm_topk_prob"],
        )
