"""Plans split-KV attention on the host: cuts a step's work into splits of similar length."""

from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from ferrule.backends.cuda.tiles import Tiles
from ferrule.backends.sdk import HostArray

A = TypeVar("A")

_MERGE_VALUES_PER_WARP = 1024
"""The number of partial results that a warp holds in registers while it merges splits."""


class Splits(NamedTuple):
    """A table of splits, by column. A split is a tile of queries with a range of its keys.

    An int stands for a column that has that value in every row.
    """

    first_token: HostArray
    num_tokens: HostArray | int
    """The number of queries. 0 marks the unused rows at the end of the table."""
    position: HostArray
    """The position of the first query."""
    table_offset: HostArray | int
    """The index that the sequence's block 0 would have in the step's flat list of blocks."""
    kv_slot: HostArray | int
    """The KV slot that a tile of one token writes its key and value to, or -1."""
    start: HostArray
    """The first KV position of the split's range, which stops before `end`."""
    end: HostArray
    split_index: HostArray | int = 0
    num_splits: HostArray | int = 1
    """The number of splits of the tile, this one included."""
    scratch_offset: HostArray | int = 0
    """Where the tile's partial results begin in scratch memory, if it has several splits."""


class SplitPolicy(NamedTuple):
    """The rule for cutting tiles into splits."""

    target_splits: int
    """The splits wanted in a step. A tile with over 1/target_splits of the step's keys is cut."""
    alignment: int
    """The number of positions that a split's length is a multiple of."""
    min_length: int
    """The length up to which a tile is never cut, because the merge would cost more."""
    max_splits: int
    """The most splits of one tile. One program must merge them all."""
    programs: int = 1
    """The programs that serve each split, such as one for each KV head."""

    def max_extra_splits(self, tiles: int, max_length: int) -> int:
        """Returns the most rows that splitting adds to `tiles` tiles of up to `max_length` keys."""
        return min(
            self.target_splits - 1,
            tiles * min(self.max_splits - 1, (max_length - 1) // self.min_length),
        )


class WorkList(NamedTuple, Generic[A]):
    """The split-KV work items of one attention launch."""

    splits: A
    """The table that `list_splits` returns."""
    counters: A
    """Counts of each tile's finished splits. They are zeros before and after each launch."""


def list_work(
    tiles: Splits, policy: SplitPolicy, max_tiles: int, max_length: int
) -> WorkList[HostArray]:
    """Lists the splits, padded for up to `max_tiles` tiles of up to `max_length` keys."""
    extra = policy.max_extra_splits(max_tiles, max(max_length, 1))
    partials = max(1, extra + min(extra, max_tiles))  # a cut tile has at least one extra split
    counters = np.zeros(partials * policy.programs, np.int32)
    return WorkList(list_splits(tiles, policy, max_tiles + extra), counters)


def merge_rows(tiles: Tiles, splits: int, padded_head: int) -> int:
    """Returns how many rows fit the registers in a merge that reads `splits` at a time."""
    return max(1, tiles.warps * _MERGE_VALUES_PER_WARP // (splits * padded_head))


def list_blocks(
    block_tables: HostArray, firsts: HostArray, ends: HostArray
) -> tuple[HostArray, HostArray]:
    """Concatenates blocks `firsts` to `ends` of each table. Also returns each `table_offset`."""
    counts = ends - firsts
    sequences, indices = _expand_counts(counts)
    return block_tables[sequences, firsts[sequences] + indices], counts.cumsum() - ends


def tile_queries(
    query_starts: HostArray, counts: HostArray, tile_tokens: int
) -> tuple[HostArray, HostArray, HostArray]:
    """Cuts `counts` queries of each sequence into tiles: their sequences, first tokens, sizes."""
    sequences, indices = _expand_counts(-(-counts // tile_tokens))
    skipped = indices * tile_tokens
    sizes = np.minimum(counts[sequences] - skipped, tile_tokens)
    return sequences, query_starts[sequences] + skipped, sizes


def list_splits(tiles: Splits, policy: SplitPolicy, capacity: int) -> HostArray:
    """Splits the tiles, and returns the kernel's table, int32 `[capacity, fields]`.

    The longest splits come first, so that the short ones even out the programs' finishing times.
    """
    lengths = tiles.end - tiles.start
    max_length = max(policy.min_length, -(-int(lengths.sum()) // policy.target_splits))
    splits = (
        _split_tiles(tiles, max_length, policy) if lengths.max(initial=0) > max_length else tiles
    )
    order = np.argsort(splits.start - splits.end, kind="stable")
    rows = np.zeros((capacity, len(splits)), np.int32)
    for index, column in enumerate(splits):
        rows[: len(order), index] = _take(column, order)
    return rows


def _split_tiles(tiles: Splits, max_length: int, policy: SplitPolicy) -> Splits:
    lengths, alignment = np.maximum(tiles.end - tiles.start, 1), policy.alignment
    counts = np.minimum(-(-lengths // max_length), policy.max_splits)
    sizes = -(-lengths // (counts * alignment)) * alignment
    counts = -(-lengths // sizes)  # rounding the size up may have emptied the last
    partials = np.where(counts > 1, counts, 0)
    tiles = tiles._replace(num_splits=counts, scratch_offset=partials.cumsum() - partials)
    owners, indices = _expand_counts(counts)
    splits = Splits._make(_take(column, owners) for column in tiles)
    starts = splits.start + indices * sizes[owners]
    ends = np.minimum(starts + sizes[owners], splits.end)
    return splits._replace(start=starts, end=ends, split_index=indices)


def _take(column: Any, indices: HostArray) -> Any:
    return column if isinstance(column, int) else column[indices]


def _expand_counts(counts: HostArray) -> tuple[HostArray, HostArray]:
    """Returns each item's owner and index: for counts [2, 0, 1], [0, 0, 2] and [0, 1, 0]."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
