"""The token embedding and the head, split across ranks by token."""

from collections.abc import Sequence
from typing import Generic

import numpy as np

from ferrule.core.contract.device import A, HostArray
from ferrule.core.contract.exchange import AllGather
from ferrule.core.contract.ops import Embedding, EmbeddingSpec, Linear, LinearSpec, Ops
from ferrule.core.contract.optional import LocalTokens, TokenRange
from ferrule.core.tree import Tree
from ferrule.models.layers import sum_over_ranks
from ferrule.models.tensors import Share, Tensors

_ROW_ALIGNMENT = 16


class Vocabulary(Generic[A]):
    """Split tables are padded to one length with rows of zeros, which others' tokens look up."""

    def __init__(self, size: int, hidden_size: int, ops: Ops[A], *, head: bool) -> None:
        self._share, self._hidden = Share.of(ops, size), Share.whole(hidden_size)
        self._rows = size
        self._local: LocalTokens[A] | None = None
        self._gather: AllGather[A] | None = None
        if ops.collectives:
            ranks = ops.collectives.size
            widths = tuple(size * (i + 1) // ranks - size * i // ranks for i in range(ranks))
            self._rows = (max(widths) // _ROW_ALIGNMENT + 1) * _ROW_ALIGNMENT
            self._local = ops.get(LocalTokens, TokenRange(self._share.start, self._share.size))
            self._gather = ops.get(AllGather, widths)
        self._sum = sum_over_ranks(ops)
        self._embedding: Embedding[A] = ops.get(Embedding, EmbeddingSpec(self._rows, hidden_size))
        if head:
            spec = LinearSpec(hidden_size, (self._rows,), logits=True)
            self._head: Linear[A] = ops.get(Linear, spec)

    def load_embedding(self, tensors: Tensors, name: str) -> Tree:
        return self._embedding.pack(self._read(tensors, name))

    def load_head(self, tensors: Tensors, name: str) -> Tree:
        return self._head.pack([self._read(tensors, name)])

    def load_tied(self, stored: Sequence[tuple[Tensors, str]]) -> tuple[Tree, Tree]:
        """The embedding, from the first stored table, and the head, from the last."""
        tables = [self._read(tensors, name) for tensors, name in stored]
        table, head = tables[0], self._head.pack(tables[-1:])
        is_tied = len(tables) == 1 or np.array_equal(table.view(np.uint8), tables[1].view(np.uint8))
        shared = self._embedding.share(self._head, head) if is_tied else None
        return self._embedding.pack(table) if shared is None else shared, head

    def embed(self, params: Tree, token_ids: A) -> A:
        local_ids = self._local(token_ids) if self._local else token_ids
        return self._sum(self._embedding(params, local_ids))

    def logits(self, params: Tree, hidden: A) -> A:
        (logits,) = self._head(params, hidden)
        return self._gather(logits) if self._gather else logits

    def _read(self, tensors: Tensors, name: str) -> HostArray:
        table = tensors.read(f"{name}.weight", self._share, self._hidden)
        missing = self._rows - len(table)
        return np.pad(table, [(0, missing), (0, 0)]) if missing else table
