"""The Mixtral family."""

from ferrule.core.contract.device import A
from ferrule.models.layers.experts import Experts
from ferrule.models.layers.mlp import get_activation
from ferrule.models.layers.moe import MoE
from ferrule.models.layers.router import Router
from ferrule.models.mistral import MistralForCausalLM
from ferrule.models.transformer import Config


class MixtralForCausalLM(MistralForCausalLM[A]):
    """Mistral with an MoE in place of every MLP."""

    @classmethod
    def make_mlp(cls, config: Config, index: int) -> MoE[A]:
        return MoE(
            router=Router(
                hidden_size=config["hidden_size"],
                num_experts=config["num_local_experts"],
                top_k=config["num_experts_per_tok"],
                renormalize=True,
            ),
            experts=Experts(
                hidden_size=config["hidden_size"],
                intermediate_size=config["intermediate_size"],
                activation=get_activation(config["hidden_act"]),
                names=("w1", "w3", "w2"),
            ),
            prefixes=("block_sparse_moe.", "mlp."),
        )
