"""Gemma 4's attention, in which late layers read the KV of an earlier one."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from ferrule.core.contract.device import A, HostArray
from ferrule.core.contract.ops import NormSpec, RMSNorm
from ferrule.core.tree import Tree
from ferrule.models.layers.attention import SelfAttention
from ferrule.models.layers.base import Builder, ForwardContext
from ferrule.models.loader.reader import WeightReader
from ferrule.models.loader.shard import Rows


@dataclass(kw_only=True)
class LendingAttention(SelfAttention[A]):
    """Attention with a weightless norm on its values, whose KV later layers may borrow."""

    kv_key: Hashable
    """Where in `ForwardContext.shared` its KV stays, until a later layer with that key runs."""
    values_from_keys: bool = False
    """Whether the keys' projection also gives the values."""

    @property
    def active_weights(self) -> int:
        unused = self.hidden_size * self.num_kv_heads * self.head_size * self.values_from_keys
        return super().active_weights - unused

    def qkv_rows(self) -> list[Rows]:
        return super().qkv_rows()[: 3 - self.values_from_keys]

    def build(self, builder: Builder[A]) -> None:
        super().build(builder)
        spec = NormSpec(self.head_size, self.qk_norms[0].eps)
        self._v_norm: RMSNorm[A] = builder.ops.get(RMSNorm, spec)
        self._ones = builder.add_table(("ones", spec.size), lambda: np.ones(spec.size, np.float32))

    def attend(self, vectors: Tree, projected: Sequence[A], context: ForwardContext[A]) -> A:
        q, k = projected[:2]
        v = self._v_norm(context.tables[self._ones], projected[-1])
        context.shared[self.kv_key] = self._cache, vectors["k_norm"], k, v
        return super().attend(vectors, (q, k, v), context)


@dataclass(kw_only=True)
class BorrowingAttention(SelfAttention[A]):
    """Attention with queries of its own, over the cache of a `LendingAttention`.

    It writes the lender's keys and values to that cache again, so any attention op can serve it.
    """

    kv_key: Hashable

    @property
    def active_weights(self) -> int:
        return 2 * self.hidden_size * self.num_heads * self.head_size

    def qkv_rows(self) -> list[Rows]:
        return super().qkv_rows()[:1]

    def read_qk_norms(self, reader: WeightReader) -> list[HostArray]:
        return self.qk_norms[0].read(reader)

    def attend(self, vectors: Tree, projected: Sequence[A], context: ForwardContext[A]) -> A:
        cache, k_norm, k, v = context.shared[self.kv_key]
        return self._attend_in(cache, vectors | {"k_norm": k_norm}, (*projected, k, v), context)

    def _add_cache(self, builder: Builder[A]) -> int:
        return -1
