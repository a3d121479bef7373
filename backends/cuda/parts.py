"""Lists a step's attention work on the host, in parts of about equal length."""

from typing import Any, NamedTuple

import numpy as np

from ferrule.backends.sdk import HostArray


class Part(NamedTuple):
    """The columns of a list of parts. A part is a tile of queries with a range of its keys."""

    first_token: HostArray
    tokens: HostArray | int
    """0 in the unused rows at the end of a list."""
    position: HostArray
    """Of the first query."""
    table: HostArray | int
    """Where the sequence's block 0 would stand in the step's list of blocks."""
    kv_slot: HostArray | int
    """Where a tile of one token writes its key and value, or -1."""
    start: HostArray
    end: HostArray
    ordinal: HostArray | int = 0
    siblings: HostArray | int = 1
    """The tile's parts, this one included."""
    scratch: HostArray | int = 0
    """If it has several, the first of their places for partial results."""


class Splitting(NamedTuple):
    """How tiles are cut into parts."""

    target: int
    """A tile is split if it has more than this fraction of the step's keys. With 1, none is."""
    unit: int
    """Parts are multiples of this many positions."""
    shortest: int
    """A tile up to this length is not worth a join."""
    most: int
    """Parts of one tile, which one program must join."""

    def extra_parts(self, tiles: int, longest: int) -> int:
        """The most that splitting adds, if no tile has more than `longest` keys."""
        return min(self.target - 1, tiles * min(self.most - 1, (longest - 1) // self.shortest))


def list_blocks(
    block_tables: HostArray, firsts: HostArray, ends: HostArray
) -> tuple[HostArray, HostArray]:
    """Blocks `firsts` to `ends` of each table, one table after another, and each `Part.table`."""
    counts = ends - firsts
    sequences, ordinals = _enumerate(counts)
    return block_tables[sequences, firsts[sequences] + ordinals], counts.cumsum() - ends


def cut_into_tiles(
    query_starts: HostArray, counts: HostArray, tile_tokens: int
) -> tuple[HostArray, HostArray, HostArray]:
    """Each tile's sequence, first token and size, for `counts` queries of each sequence."""
    sequences, ordinals = _enumerate(-(-counts // tile_tokens))
    skipped = ordinals * tile_tokens
    sizes = np.minimum(counts[sequences] - skipped, tile_tokens)
    return sequences, query_starts[sequences] + skipped, sizes


def list_parts(tiles: Part, splitting: Splitting, capacity: int) -> HostArray:
    """int32 [capacity, fields], the longest first, so that short parts even out the finish."""
    lengths = tiles.end - tiles.start
    longest = max(splitting.shortest, -(-int(lengths.sum()) // splitting.target))
    parts = _split(tiles, longest, splitting) if lengths.max(initial=0) > longest else tiles
    order = np.argsort(parts.start - parts.end, kind="stable")
    listed = np.zeros((capacity, len(parts)), np.int32)
    for index, column in enumerate(parts):
        listed[: len(order), index] = _take(column, order)
    return listed


def _split(tiles: Part, longest: int, splitting: Splitting) -> Part:
    lengths, unit = np.maximum(tiles.end - tiles.start, 1), splitting.unit
    counts = np.minimum(-(-lengths // longest), splitting.most)
    sizes = -(-lengths // (counts * unit)) * unit
    counts = -(-lengths // sizes)  # rounding the size up may have emptied the last
    joined = np.where(counts > 1, counts, 0)
    tiles = tiles._replace(siblings=counts, scratch=joined.cumsum() - joined)
    owners, ordinals = _enumerate(counts)
    parts = Part._make(_take(column, owners) for column in tiles)
    starts = parts.start + ordinals * sizes[owners]
    ends = np.minimum(starts + sizes[owners], parts.end)
    return parts._replace(start=starts, end=ends, ordinal=ordinals)


def _take(column: Any, indices: HostArray) -> Any:
    return column if isinstance(column, int) else column[indices]


def _enumerate(counts: HostArray) -> tuple[HostArray, HostArray]:
    """For counts [2, 0, 1]: the owners [0, 0, 2] and the ordinals [0, 1, 0]."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
