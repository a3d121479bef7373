"""Ministral 3, and the text half of Mistral's checkpoints that take images."""

from collections.abc import Sequence
from dataclasses import dataclass

from ferrule.core.contract.device import A
from ferrule.core.errors import ModelError
from ferrule.core.tree import Tree
from ferrule.models.deepseek_v3 import Mistral4ForCausalLM
from ferrule.models.layers.attention import SelfAttention, as_kind
from ferrule.models.layers.base import Builder, ForwardContext
from ferrule.models.layers.block import Block
from ferrule.models.layers.rope import QueryScale
from ferrule.models.mistral import MistralForCausalLM
from ferrule.models.transformer import Config


class Ministral3ForCausalLM(MistralForCausalLM[A]):
    """Mistral with queries that are scaled by their position."""

    @classmethod
    def make_attention(cls, config: Config, index: int) -> SelfAttention[A]:
        attention = super().make_attention(config, index)
        scale = QueryScale[A](config["rope_parameters"])
        return as_kind(ScaledQueryAttention, attention, query_scale=scale)


class Mistral3ForConditionalGeneration(MistralForCausalLM[A]):
    """Whichever of Mistral's text models the checkpoint holds."""

    unused_tensors = ("*vision_tower.*", "*multi_modal_projector.*")

    @classmethod
    def make_block(cls, config: Config, index: int) -> Block[A]:
        match config["model_type"]:
            case "mistral":
                return super().make_block(config, index)
            case "ministral3":
                return Ministral3ForCausalLM[A].make_block(config, index)
            case "mistral4":
                return Mistral4ForCausalLM[A].make_block(config, index)
        raise ModelError(f"the text model {config['model_type']!r} is not supported")


@dataclass(kw_only=True)
class ScaledQueryAttention(SelfAttention[A]):
    """Attention whose queries are first multiplied by a `QueryScale`."""

    query_scale: QueryScale[A]

    def build(self, builder: Builder[A]) -> None:
        super().build(builder)
        self.query_scale.build(builder)

    def attend(self, vectors: Tree, projected: Sequence[A], context: ForwardContext[A]) -> A:
        q, k, v = projected
        return super().attend(vectors, (self.query_scale(q, context), k, v), context)
