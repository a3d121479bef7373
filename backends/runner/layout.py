"""Builds the paged layout of a synthetic step, for testing an attention op with no scheduler."""

from collections.abc import Sequence

import numpy as np

from ferrule.core.contract.attention import PagedMeta
from ferrule.core.contract.device import HostArray


def layout_of(rows: Sequence[tuple[list[int], int, int]], block_size: int) -> PagedMeta[HostArray]:
    """Builds a step's layout from each sequence's block table, start position and end position."""
    width = max((-(-end // block_size) for _, _, end in rows), default=0)
    tables = np.zeros((len(rows), width), np.int32)
    positions: list[int] = []
    slots: list[int] = []
    for table, (blocks, start, end) in zip(tables, rows, strict=True):
        table[: len(blocks)] = blocks[:width]
        positions += range(start, end)
        slots += [blocks[p // block_size] * block_size + p % block_size for p in range(start, end)]
    return PagedMeta(
        positions=np.array(positions, np.int32),
        kv_slots=np.array(slots, np.int32),
        query_starts=np.cumsum([0, *(end - start for _, start, end in rows)], dtype=np.int32),
        lengths=np.array([end for _, _, end in rows], np.int32),
        block_tables=tables,
    )
