"""Describes which part of a tensor's axis a tensor-parallel rank holds."""

from collections.abc import Sequence
from itertools import accumulate
from math import gcd
from typing import Any, NamedTuple

import numpy as np

from ferrule.core.contract.device import HostArray
from ferrule.core.contract.ops import Ops
from ferrule.core.weight_format import WeightFormat


class Shard(NamedTuple):
    """The entries from `start` to `stop` of an axis that has `total` entries."""

    start: int
    stop: int
    total: int

    @classmethod
    def whole(cls, total: int) -> "Shard":
        return cls(0, total, total)

    @classmethod
    def for_rank(cls, ops: Ops[Any], units: int, unit_size: int = 1) -> "Shard":
        """Returns this rank's run of whole units. If ranks outnumber units, they replicate them."""
        rank, size = (ops.collectives.rank, ops.collectives.size) if ops.collectives else (0, 1)
        first = units * rank // size
        last = max(first + 1, units * (rank + 1) // size)
        return cls(first * unit_size, last * unit_size, units * unit_size)

    @classmethod
    def of_inputs(cls, ops: Ops[Any], size: int, format: WeightFormat | None) -> "Shard":
        """Returns this rank's inputs of a matrix: whole groups, if there are enough to go round."""
        ranks, alignment = ops.collectives.size if ops.collectives else 1, 1
        if format:
            choices = format.alignment, gcd(format.alignment, 32), 1
            fitting = (each for each in choices if size % each == 0 and size // each >= ranks)
            alignment = next(fitting, 1)
        return cls.for_rank(ops, size // alignment, alignment)

    @classmethod
    def stacked(cls, shards: Sequence["Shard"]) -> list["Shard"]:
        """Locates shards of separate axes within the concatenation of those axes."""
        *offsets, total = 0, *accumulate(shard.total for shard in shards)
        pairs = zip(offsets, shards, strict=True)
        return [cls(offset + shard.start, offset + shard.stop, total) for offset, shard in pairs]

    @property
    def size(self) -> int:
        return self.stop - self.start

    def of(self, array: HostArray) -> HostArray:
        """Returns this shard of an array's first axis."""
        return array[self.start : self.stop]


class Rows(NamedTuple):
    """Some rows of a linear module's weight and bias, in the order in which a layer wants them."""

    module: str
    total: int
    indices: HostArray

    @classmethod
    def of(cls, module: str, shard: Shard) -> "Rows":
        return cls(module, shard.total, np.arange(shard.start, shard.stop))

    @property
    def span(self) -> Shard:
        """The run of rows that holds them all."""
        return Shard(int(self.indices.min()), int(self.indices.max()) + 1, self.total)


def head_parallel_sizes(num_heads: int, num_shared_heads: int) -> set[int]:
    """Returns the rank counts at which each gets whole heads, and whole shared heads or a copy."""
    divisors = (size for size in range(1, num_heads + 1) if num_heads % size == 0)
    return {size for size in divisors if not num_shared_heads % size or not size % num_shared_heads}
