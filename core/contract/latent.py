"""The ops of multi-head latent attention (MLA), which caches one short vector for each token.

Keys and values are never expanded. Their up-projections are applied to the queries and to the
output instead, by `HeadLinear`, so all heads attend to the latent itself.
"""

from abc import abstractmethod
from dataclasses import dataclass

from ferrule.core.contract.block import KVCache
from ferrule.core.contract.device import A, HostArray
from ferrule.core.contract.ops import Op
from ferrule.core.tree import Tree


@dataclass(frozen=True, slots=True, kw_only=True)
class LatentAttentionSpec:
    """The static settings of one layer of latent attention."""

    num_heads: int
    latent_size: int
    rope_size: int
    scale: float
    block_size: int


class LatentAttention(Op[LatentAttentionSpec, A], KVCache):
    """Paged causal attention with one KV head, under the rules of `Attention`.

    A token's key is its `latent` and its `k_rope` side by side, and its value is that same latent.
    Rope has been applied already.
    """

    kind = "latent_attention"

    @abstractmethod
    def __call__(
        self, q_latent: A, q_rope: A, latent: A, k_rope: A, kv: Tree, meta: Tree
    ) -> tuple[A, Tree]:
        """Writes the step's keys, attends, and returns the output and the updated cache.

        `q_latent` and the output are `[tokens, num_heads * latent_size]`, `q_rope` is `[tokens,
        num_heads * rope_size]`, and the other two have one head.
        """


@dataclass(frozen=True, slots=True, kw_only=True)
class HeadLinearSpec:
    """The number of heads of a `HeadLinear`, and the sizes of one."""

    num_heads: int
    in_features: int
    out_features: int


class HeadLinear(Op[HeadLinearSpec, A]):
    """Multiplies each head of a row by a matrix of its own."""

    kind = "head_linear"

    @abstractmethod
    def pack(self, weights: HostArray) -> Tree:
        """Packs floats of `[num_heads, out_features, in_features]` as `params`."""

    @abstractmethod
    def __call__(self, params: Tree, x: A) -> A:
        """Turns `[rows, num_heads * in_features]` into `[rows, num_heads * out_features]`."""
