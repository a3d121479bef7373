"""Rotary position embeddings (rope), as tables of cosines and sines."""

from functools import partial
from math import inf
from typing import Generic

import numpy as np

from ferrule.core.contract.attention import pad
from ferrule.core.contract.device import A, HostArray
from ferrule.core.contract.model import TokenBatch
from ferrule.core.contract.ops import Rope
from ferrule.core.contract.optional import Multiply
from ferrule.core.contract.quantized import Matrix
from ferrule.core.errors import ModelError
from ferrule.models.layers.base import Builder, ForwardContext, check_positive
from ferrule.models.layers.positions import padded_positions, per_token
from ferrule.models.layers.rope_scaling import SCALINGS, RopeParameters

_NO_ROTATION = {"rope_theta": 1, "partial_rotary_factor": 0}


class RotaryEmbedding(Generic[A]):
    """Provides the table with which the attention op rotates queries and keys.

    Ops rotate whole heads. Features that must not rotate get an angle of zero, and `permute` moves
    the others to where the ops pair them.
    """

    is_fused = True
    """Whether the rotation happens inside the attention op."""

    def __init__(self, parameters: RopeParameters, head_size: int) -> None:
        check_positive(head_size=head_size)
        if head_size % 2:
            raise ModelError(f"the head size must be even, and this model's is {head_size}")
        self._parameters, self._head_size = parameters, head_size
        self._kind = parameters.get("rope_type", "default")
        if self._kind not in SCALINGS:
            known = ", ".join(SCALINGS)
            raise ModelError(f"rope_type {self._kind!r} is not supported; these are: {known}")
        try:
            rotary_dim = int(head_size * parameters.get("partial_rotary_factor", 1))
            if self._kind == "proportional":  # it keeps the pairs of a whole head, and stills some
                rotary_dim = head_size
            if rotary_dim % 2 or not 0 <= rotary_dim <= head_size:
                raise ValueError(
                    f"partial_rotary_factor turns {rotary_dim} of {head_size} features"
                )
            self._pairs = rotary_dim // 2
            for length in (1, 2**31):  # longrope reads different settings for each
                self._frequencies(length)
        except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
            reason = f"has a missing or bad setting: {error}"
            raise ModelError(f"rope_type {self._kind!r} {reason}") from None
        self.is_partial = 0 < rotary_dim < head_size
        self._key = repr(parameters), head_size

    def build(self, builder: Builder[A]) -> None:
        make = partial(self._make_table, builder.settings.max_model_len)
        self._table = builder.add_table(self._key, make)

    def __call__(self, q: A, k: A, context: ForwardContext[A]) -> tuple[A, A, A]:
        """Returns the queries, the keys and the table to give to the attention op."""
        return q, k, context.tables[self._table]

    def table(self, context: ForwardContext[A]) -> A:
        """Returns the table of a rope that `is_fused`."""
        return context.tables[self._table]

    def permute(self, array: Matrix) -> Matrix:
        """Reorders each head's rows in the weight, bias or norm of queries or keys."""
        if not self.is_partial:
            return array
        first, second, rest = np.split(np.arange(self._head_size), [self._pairs, 2 * self._pairs])
        order = np.concatenate([first, rest[: len(rest) // 2], second, rest[len(rest) // 2 :]])
        return array[np.arange(len(array)).reshape(-1, self._head_size)[:, order].ravel()]

    def _make_table(self, num_positions: int) -> HostArray:
        frequencies, factor = self._frequencies(num_positions)
        # The products are float32, as in the code that the models were trained with.
        angles = np.outer(np.arange(num_positions, dtype=np.float32), frequencies)
        table = np.zeros((num_positions, 2, self._head_size // 2), np.float32)
        table[:, 0] = 1
        table[..., : self._pairs] = np.stack([np.cos(angles), np.sin(angles)], 1) * factor
        return table.reshape(num_positions, -1)

    def _frequencies(self, length: int) -> tuple[HostArray, np.float32]:
        exponents = np.linspace(0, -1, self._pairs, endpoint=False)
        plain = float(self._parameters["rope_theta"]) ** exponents
        scaled, factor = SCALINGS[self._kind](plain, {**self._parameters, "length": length})
        return scaled.astype(np.float32), np.float32(factor)


class LongRotaryEmbedding(RotaryEmbedding[A]):
    """Longrope, which has one set of angles for short sequences and another for long ones.

    The attention op indexes its table by position alone. So if sequences of both kinds can occur,
    this layer rotates before attention, and gives the op a table that rotates nothing.
    """

    def build(self, builder: Builder[A]) -> None:
        self._long = builder.settings.max_model_len
        self._short = builder.spec.short_context or self._long
        self.is_fused = self._short >= self._long
        if self.is_fused:
            super().build(builder)
            return
        self._rope: Rope[A] = builder.ops.get(Rope, self._head_size)
        self._both_tables = builder.add_table(self._key, self._make_both_tables)
        self._rows = builder.add_input("longrope rows", self._prepare)
        self._identity: RotaryEmbedding[A] = get_rope(None, self._head_size)
        self._identity.build(builder)

    def __call__(self, q: A, k: A, context: ForwardContext[A]) -> tuple[A, A, A]:
        if self.is_fused:
            return super().__call__(q, k, context)
        table, rows = context.tables[self._both_tables], context.inputs[self._rows]
        return self._identity(self._rope(table, rows, q), self._rope(table, rows, k), context)

    def _make_both_tables(self) -> HostArray:
        return np.concatenate([self._make_table(self._short), self._make_table(self._long)])

    def _prepare(self, batch: TokenBatch) -> HostArray:
        is_long = per_token(batch, batch.admitted_lengths > self._short)
        rows = batch.attention.layout.positions + is_long * np.int32(self._short)
        return pad(rows, batch.attention.shape.tokens)


class QueryScale(Generic[A]):
    """Llama 4's scaling of queries, which grows with each trained length that they are past."""

    def __init__(self, parameters: RopeParameters) -> None:
        self._beta = parameters.get("llama_4_scaling_beta") or 0
        self._trained = parameters["original_max_position_embeddings"] if self._beta else inf

    def build(self, builder: Builder[A]) -> None:
        self._multiply: Multiply[A] | None = None
        if builder.settings.max_model_len > self._trained:
            self._multiply = builder.ops.get(Multiply)
            self._factors = builder.add_input(
                ("query scale", self._beta, self._trained), self._prepare
            )

    def __call__(self, q: A, context: ForwardContext[A]) -> A:
        return self._multiply(q, context.inputs[self._factors]) if self._multiply else q

    def _prepare(self, batch: TokenBatch) -> HostArray:
        factors: HostArray = 1 + self._beta * np.log1p(padded_positions(batch) // self._trained)
        return factors.astype(np.float32)[:, None]


def get_rope(
    parameters: RopeParameters | None, head_size: int, *, allow_partial: bool = False
) -> RotaryEmbedding[A]:
    """Makes the rope that a config's `rope_parameters` describe. With None, nothing rotates."""
    parameters = parameters or _NO_ROTATION
    kind = LongRotaryEmbedding if parameters.get("rope_type") == "longrope" else RotaryEmbedding
    rope: RotaryEmbedding[A] = kind(parameters, head_size)
    if rope.is_partial and not allow_partial:
        raise ModelError("a partial_rotary_factor is not supported in this family")
    return rope
