"""The MiniMax-M2 family, and its attention."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ferrule.core.contract.device import A
from ferrule.core.tree import Tree
from ferrule.models.layers.attention import SelfAttention, as_kind
from ferrule.models.layers.base import Builder, ForwardContext
from ferrule.models.layers.moe import MoE
from ferrule.models.layers.norm import ShardedRMSNorm
from ferrule.models.layers.rope import RotaryEmbedding, get_rope
from ferrule.models.loader.reader import WeightReader
from ferrule.models.mixtral import MixtralForCausalLM
from ferrule.models.transformer import Config


class MiniMaxM2ForCausalLM(MixtralForCausalLM[A]):
    """Mixtral with a sigmoid router, rope on part of each head, and QK-norm over all heads."""

    @classmethod
    def make_attention(cls, config: Config, index: int) -> SelfAttention[A]:
        attention = super().make_attention(config, index)
        return as_kind(WideNormAttention, attention, window=None, eps=config["rms_norm_eps"])

    @classmethod
    def make_rope(cls, config: Config, index: int, head_size: int) -> RotaryEmbedding[A]:
        return get_rope(config["rope_parameters"], head_size, allow_partial=True)

    @classmethod
    def make_mlp(cls, config: Config, index: int) -> MoE[A]:
        moe = super().make_mlp(config, index)
        router = replace(moe.router, sigmoid=True, choice_bias_name="e_score_correction_bias")
        return replace(moe, router=router)


@dataclass(kw_only=True)
class WideNormAttention(SelfAttention[A]):
    """Attention that normalises all of a token's query heads together, and so its key heads."""

    eps: float

    def build(self, builder: Builder[A]) -> None:
        super().build(builder)
        q, k, _ = self.qkv_rows()
        names = (q, "self_attn.q_norm"), (k, "self_attn.k_norm")
        self._norms = [
            ShardedRMSNorm[A](rows._replace(module=name), self.eps) for rows, name in names
        ]
        for norm in self._norms:
            norm.build(builder)

    def load(self, reader: WeightReader) -> Tree:
        qkv, out, _ = super().load(reader)
        return qkv, out, tuple(norm.load(reader) for norm in self._norms)

    def attend(self, vectors: Tree, projected: Sequence[A], context: ForwardContext[A]) -> A:
        (q_norm, k_norm), (q, k, v) = self._norms, projected
        return super().attend({}, (q_norm(vectors[0], q), k_norm(vectors[1], k), v), context)
