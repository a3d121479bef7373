"""Lists a step's runs of tokens for the recurrent kernels, on the host."""

from typing import NamedTuple

import numpy as np

from ferrule.backends.cuda.split_kv import tile_queries
from ferrule.backends.sdk import HostArray, StateMeta, pad


class Runs(NamedTuple):
    """A table of runs, by column. A run is one sequence's tokens in a step.

    Its blocks are as in `StateMeta`, and -1 stands for none.
    """

    first_token: HostArray
    num_tokens: HostArray
    """0 marks the unused rows at the end of the table."""
    source: HostArray
    target: HostArray
    snapshot: HostArray
    snapshot_length: HostArray
    offset: HostArray
    """In a table of tiles, where in its run the tile begins."""

    def take(self, rows: HostArray) -> "Runs":
        return Runs._make(column[rows] for column in self)

    def table(self, capacity: int) -> HostArray:
        """Returns the kernels' table, int32 `[capacity, fields]`."""
        return pad(np.stack(self, 1).astype(np.int32), capacity, len(self))


def list_runs(meta: StateMeta[HostArray]) -> Runs:
    starts, blocks = meta.query_starts, (meta.sources, meta.targets, meta.snapshots)
    counts = np.diff(starts)
    return Runs(starts[:-1], counts, *blocks, meta.snapshot_lengths, np.zeros_like(counts))


def with_padding_run(meta: StateMeta[HostArray], tokens: int) -> StateMeta[HostArray]:
    """Adds the padding up to `tokens` as one more sequence, which reads and writes no state."""
    return StateMeta(
        query_starts=np.append(meta.query_starts, tokens),
        sources=np.append(meta.sources, -1),
        targets=np.append(meta.targets, -1),
        snapshots=np.append(meta.snapshots, -1),
        snapshot_lengths=np.append(meta.snapshot_lengths, 0),
    )


def tile_runs(runs: Runs, size: int) -> Runs:
    """Repeats each run for each of its tiles of `size` tokens, with the tile's `offset`."""
    owners, offsets, _ = tile_queries(runs.offset, runs.num_tokens, size)
    return runs.take(owners)._replace(offset=offsets)


def chunk_runs(runs: Runs, size: int) -> Runs:
    """Cuts runs into runs of up to `size` tokens: up to the snapshot, and then from it."""
    cuts = runs.snapshot_length
    starts = np.concatenate([runs.first_token, runs.first_token + cuts])
    owners, firsts, sizes = tile_queries(
        starts, np.concatenate([cuts, runs.num_tokens - cuts]), size
    )
    return runs.take(owners % max(1, len(cuts)))._replace(first_token=firsts, num_tokens=sizes)
