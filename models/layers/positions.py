"""Learned position embeddings, which are added to the token embeddings."""

from dataclasses import dataclass

import numpy as np

from ferrule.core.contract.attention import pad
from ferrule.core.contract.device import A, HostArray
from ferrule.core.contract.model import TokenBatch
from ferrule.core.contract.ops import Add, TakeRows
from ferrule.core.tree import Tree
from ferrule.models.layers.base import Builder, ForwardContext, InputLayer
from ferrule.models.layers.norm import Norm
from ferrule.models.loader.reader import WeightReader
from ferrule.models.loader.shard import Shard


def per_token(batch: TokenBatch, values: HostArray) -> HostArray:
    """Repeats each sequence's value once for every token that the sequence has in the step."""
    return values.repeat(np.diff(batch.attention.layout.query_starts))


def padded_positions(batch: TokenBatch) -> HostArray:
    """Returns the position of each token in the step, and 0 for padding."""
    return pad(batch.attention.layout.positions, batch.attention.shape.tokens)


@dataclass
class LearnedPositions(InputLayer[A]):
    """Adds the row of a learned table that belongs to each token's position, as GPT-2 does."""

    name: str
    num_positions: int
    hidden_size: int

    def build(self, builder: Builder[A]) -> None:
        self._device, self._dtype = builder.ops.device, builder.ops.precision.activations
        self._take_rows: TakeRows[A] = builder.ops.get(TakeRows)
        self._add: Add[A] = builder.ops.get(Add)
        self._rows = builder.add_input("positions", padded_positions)

    def load(self, reader: WeightReader) -> A:
        shards = Shard.whole(self.num_positions), Shard.whole(self.hidden_size)
        return self._device.store(reader.read(f"{self.name}.weight", *shards), self._dtype)

    def __call__(self, params: A, x: A, context: ForwardContext[A]) -> A:
        return self._add(x, self._take_rows(params, context.inputs[self._rows]))


@dataclass(kw_only=True)
class BertPositions(InputLayer[A]):
    """Adds BERT's position and token-type embeddings, then normalises.

    The two are summed at load into one table: every position with the first type, then every
    position with the second.
    """

    num_positions: int
    num_types: int = 0
    """The number of token types, or 0 in a family that has none."""
    norm: Norm[A]
    padding_id: int | None = None
    """RoBERTa's padding token. Positions count up from its id, and skip it in the text."""

    def build(self, builder: Builder[A]) -> None:
        self._device, self._dtype = builder.ops.device, builder.ops.precision.activations
        self._take_rows: TakeRows[A] = builder.ops.get(TakeRows)
        self.norm.build(builder)
        self._rows = builder.add_input("typed positions", self._prepare)

    def load(self, reader: WeightReader) -> Tree:
        def read(name: str, rows: int) -> HostArray:
            shards = Shard.whole(rows), Shard.whole(self.norm.size)
            return reader.read(f"embeddings.{name}_embeddings.weight", *shards).astype(np.float32)

        table = read("position", self.num_positions)
        if self.num_types:
            table = np.concatenate(read("token_type", self.num_types)[:2, None] + table)
        return self._device.store(table, self._dtype), self.norm.load(reader)

    def __call__(self, params: Tree, x: A, context: ForwardContext[A]) -> A:
        table, norm = params
        return self.norm.add(norm, x, self._take_rows(table, context.inputs[self._rows]))[0]

    def _prepare(self, batch: TokenBatch) -> HostArray:
        layout = batch.attention.layout
        rows = layout.positions
        if self.padding_id is not None:
            is_text = batch.token_ids != self.padding_id
            counts = np.insert(is_text.cumsum(dtype=np.int32), 0, 0)
            rows = (counts[1:] - per_token(batch, counts[layout.query_starts[:-1]])) * is_text
            rows += np.int32(self.padding_id)
        if self.num_types > 1:
            is_second = layout.positions >= per_token(batch, batch.second_segments)
            rows = rows + is_second * np.int32(self.num_positions)
        return pad(rows, batch.attention.shape.tokens)
