"""The op that runs a whole decoder block, for a device that fuses more than single layers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from ferrule.core.contract.attention import Attention, AttentionBatch, AttentionSpec
from ferrule.core.contract.collective_ops import AllReduce
from ferrule.core.contract.device import A, HostArray
from ferrule.core.contract.fused import GatedMLPSpec
from ferrule.core.contract.ops import LinearSpec, LinearWeights, NormSpec, Op, Ops
from ferrule.core.tree import Tree


class KVCache(ABC):
    """A second base for an op that lays out a KV cache of its own, under `Attention`'s rules."""

    allows_freed_blocks: ClassVar[bool] = False
    """As for `Attention`, if the op's spec is a `DecoderBlockSpec`."""

    @abstractmethod
    def bytes_per_block(self) -> int:
        """Returns the size of one KV cache block of one layer."""

    @abstractmethod
    def allocate(self, num_blocks: int) -> Tree:
        """Allocates one layer's KV cache, with any scratch space that padding tokens write to."""

    def prepare(self, batch: AttentionBatch) -> Tree:
        """Builds a step's `meta` on the host. The default gives padding the KV slot -1."""
        return batch.padded(padding_slot=-1)


@dataclass(frozen=True, slots=True, kw_only=True)
class DecoderBlockSpec:
    """The parts of a Llama-like block, each as its own op's spec, at this rank's sizes."""

    norm: NormSpec
    """The RMS norm before the attention, and the one before the MLP."""
    qkv: LinearSpec
    attention: AttentionSpec
    out: LinearSpec
    mlp: GatedMLPSpec
    extras: frozenset[str] = frozenset()
    """All that the block has beyond Llama's, which an op must list in `DecoderBlock.extras`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class DecoderBlockWeights:
    """This rank's shard of a block's weights, in the form that each part's own op takes."""

    norms: Sequence[HostArray]
    """The float32 weights of the norm before the attention, and of the one before the MLP."""
    qk_norms: Sequence[HostArray]
    """The float32 weights of the query norm and the key norm, or nothing."""
    qkv: LinearWeights
    out: LinearWeights
    mlp: LinearWeights
    """The gate, up and down projections, in that order."""


class DecoderBlock(Op[DecoderBlockSpec, A]):
    """A whole pre-norm block: `x += out(attention(qkv(norm(x))))`, then `x += mlp(norm(x))`.

    It has no default. Where no such op supports a block, the model runs the block's layers.
    """

    kind = "decoder_block"
    extras: ClassVar[frozenset[str]] = frozenset()
    """The features that this op implements, of those that `DecoderBlockSpec.extras` can name.

    They are "bias", "window", "qk_norm", "softcap", "fp8_kv", "quantization" and
    "tensor_parallel".
    """

    attention: Attention[A]
    """The device's attention op, whose KV cache the block uses. A `KVCache` has none."""
    all_reduce: Callable[[A], A]
    """Sums the result of `out` or of `mlp` over the tensor-parallel ranks, if there are several."""

    def __init__(self, spec: DecoderBlockSpec, ops: Ops[A]) -> None:
        super().__init__(spec, ops)
        if not isinstance(self, KVCache):
            self.attention = ops.get(Attention, spec.attention)
        self.all_reduce = ops.get(AllReduce) if ops.collectives else lambda x: x

    @property
    def kv_owner(self) -> Attention[A] | KVCache:
        """The op that allocates the KV cache and prepares `meta`: this one, or `attention`."""
        return self if isinstance(self, KVCache) else self.attention

    @abstractmethod
    def pack(self, weights: DecoderBlockWeights) -> Tree:
        """Packs one block's weights as `params`."""

    @abstractmethod
    def __call__(self, params: Tree, x: A, rope_table: A, kv: Tree, meta: Tree) -> tuple[A, Tree]:
        """Returns the block's output, with its residuals added, and the updated KV cache.

        `x` and the output are `[tokens, hidden]`. The other arguments are as for `Attention`.
        """
