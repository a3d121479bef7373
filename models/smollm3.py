"""The SmolLM3 family."""

from ferrule.core.contract.device import A
from ferrule.models.layers.base import FeedForward
from ferrule.models.layers.rope import RotaryEmbedding, get_rope
from ferrule.models.llama import llama_mlp
from ferrule.models.mistral import MistralForCausalLM
from ferrule.models.transformer import Config


class SmolLM3ForCausalLM(MistralForCausalLM[A]):
    """Llama with no rope in some layers."""

    @classmethod
    def make_rope(cls, config: Config, index: int, head_size: int) -> RotaryEmbedding[A]:
        has_rope = config["no_rope_layers"][index]  # despite its name, 1 means rope
        return get_rope(config["rope_parameters"] if has_rope else None, head_size)

    @classmethod
    def make_mlp(cls, config: Config, index: int) -> FeedForward[A]:
        return llama_mlp(config, bias=config["mlp_bias"])
