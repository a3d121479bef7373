"""How a model's cache is divided: into groups of layers, which take their blocks from pools.

Each group has a block table of its own. Groups whose blocks are alike share a pool, so what one
frees another can take. For 2 layers of full attention and 4 with a window:

    pool 0      array 0   array 1
    group 0     layer 2   layer 5     keeps every block
    group 1     layer 0   layer 1     frees those behind the window
    group 2     layer 3   layer 4     frees those behind the window
"""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass
from typing import TypeAlias

BlockCounts: TypeAlias = Counter[int]
"""A number of blocks for each pool, by the pool's index."""


@dataclass(frozen=True, slots=True)
class CacheGroup:
    """Layers that need the same blocks of a sequence."""

    pool: int = 0
    window: int | None = None
    """The sliding window of the layers' attention. None if they see every position."""
    is_recurrent: bool = False
    """Whether the layers keep a state, which is one block however long the sequence is."""

    def lookback(self, block_size: int) -> int:
        """Returns how many positions before its next token a group with a window keeps.

        They include a full block, for the entries of freed blocks to repeat.
        """
        assert self.window is not None
        return max(self.window - 1, block_size)

    def peak_blocks(self, length: int, block_size: int, step_tokens: int) -> int:
        """Returns the most blocks that a sequence holds on its way to `length` tokens."""
        if self.is_recurrent:
            return 1
        if self.window is not None:  # its ends may each fall inside a block
            length = min(length, self.lookback(block_size) + step_tokens + block_size)
        return -(-length // block_size)


@dataclass(frozen=True, slots=True)
class CachePool:
    """The size of a pool, as `base + ratio * num_blocks`, so that one number sizes all pools."""

    ratio: float = 1.0
    base: int = 0


@dataclass(frozen=True, slots=True)
class CacheLayout:
    """A model's cache groups and their pools. Only the last group may be recurrent."""

    groups: tuple[CacheGroup, ...] = (CacheGroup(),)
    pools: tuple[CachePool, ...] = (CachePool(),)

    def pool_sizes(self, num_blocks: int) -> list[int]:
        return [pool.base + int(pool.ratio * num_blocks) for pool in self.pools]

    def peak_blocks(self, length: int, block_size: int, step_tokens: int) -> BlockCounts:
        """Returns the most blocks of each pool that a sequence of `length` tokens holds."""
        counts: BlockCounts = Counter()
        for group in self.groups:
            counts[group.pool] += group.peak_blocks(length, block_size, step_tokens)
        return counts

    def max_length(self, num_blocks: int, block_size: int, step_tokens: int) -> int:
        """Returns the length of the longest sequence that the pools hold."""
        sizes = Counter(dict(enumerate(self.pool_sizes(num_blocks))))

        def overflows(length: int) -> bool:
            return bool(self.peak_blocks(length, block_size, step_tokens) - sizes)

        return bisect_left(range(1, 2**31), True, key=overflows)


ONE_GROUP = CacheLayout()
"""The layout in which all layers share one block table, and keep every block."""
