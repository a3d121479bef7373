"""The block tables of one group of attention layers."""

from dataclasses import dataclass, field

from ferrule.core.block_pool import BlockPool
from ferrule.core.cache_layout import CacheGroup
from ferrule.core.plan import TableWrite
from ferrule.core.sequence import Sequence


@dataclass(slots=True)
class _BlockTable:
    """The entries of a block table from `start` on. Those before it are behind the window."""

    start: int = 0
    blocks: list[int] = field(default_factory=list)
    num_sent: int = 0
    """The index of the first entry that the executor has not been told of."""
    resume_points: list[int] = field(default_factory=list)
    """The positions that a later prompt may well start from. Empty if that could be any."""

    @property
    def end(self) -> int:
        return self.start + len(self.blocks)


class PagedBlocks:
    """Gives each running sequence its blocks in one group.

    With no window, a sequence gets those of its whole prompt at once. With one it gets enough for a
    step, and trades the blocks that fall behind the window for blocks further on.
    """

    def __init__(
        self, index: int, group: CacheGroup, pool: BlockPool, block_size: int, step_tokens: int
    ) -> None:
        self.group, self.pool = group, pool
        self._index, self._block_size = index, block_size
        self._tag = str(index or "").encode()  # groups in one pool hold different KV of a prefix
        self._lookback = 2**31 if group.window is None else group.lookback(block_size)
        self._max_blocks = group.peak_blocks(2**31, block_size, step_tokens)
        self._tables: dict[Sequence, _BlockTable] = {}

    def longest_hit(self, sequence: Sequence, limit: int) -> tuple[int, list[int]]:
        """Returns how many blocks, up to `limit`, a sequence could skip, and the ones it needs."""
        while True:
            first = self._first_needed(limit * self._block_size)
            found = self.pool.find_prefix(self._key(sequence, i) for i in range(first, limit))
            if first + len(found) == limit or not first:
                return first + len(found), found
            limit = first + len(found)  # any longer prefix needs the block that is missing

    def num_new(self, sequence: Sequence, num_skipped: int, cached: list[int]) -> int:
        """Returns how many blocks an admission takes besides the cached ones."""
        return self._prefill_end(num_skipped - len(cached), len(sequence.token_ids)) - num_skipped

    def admit(self, sequence: Sequence, num_skipped: int, cached: list[int]) -> None:
        """Starts a table with `cached`, whose references the caller has taken, and new blocks."""
        first = num_skipped - len(cached)
        new = self.pool.allocate(self.num_new(sequence, num_skipped, cached))
        self._tables[sequence] = _BlockTable(first, cached + new, num_sent=first)

    def note_branch(self, sequence: Sequence, num_shared: int) -> None:
        """Notes which of the blocks that a sequence will leave behind are worth keeping.

        They are the windows before its hit, before the end of the `num_shared` blocks that full
        attention had cached, and before each of its prompt's last blocks.
        """
        size, last = self._block_size, sequence.num_prompt_tokens // self._block_size
        counts = sequence.num_hit_blocks, num_shared, last - 1, last
        self._tables[sequence].resume_points = [count * size for count in counts]

    def held(self, sequence: Sequence) -> list[int]:
        return self._tables[sequence].blocks

    def num_lacking(self, prefilling: Sequence) -> int:
        """Returns how many blocks a prompt needs in place of those that it has left behind."""
        table = self._tables[prefilling]
        return max(0, self._prefill_end(table.start, prefilling.prefill_length) - table.end)

    def append(self, sequence: Sequence, count: int) -> list[int]:
        """Adds new blocks to a sequence's table, and returns them."""
        new = self.pool.allocate(count)
        self._tables[sequence].blocks += new
        return new

    def advance(self, sequence: Sequence) -> TableWrite | None:
        """Returns a scheduled sequence's new entries, and frees what its next step will not see.

        Steps run in order, so a freed block can be given out for any later step.
        """
        table, write = self._tables[sequence], None
        if table.num_sent < table.end:
            assert sequence.slot is not None
            new = tuple(table.blocks[table.num_sent - table.start :])
            write = TableWrite(sequence.slot, self._index, table.num_sent, new)
            table.num_sent = table.end
        if count := self._first_needed(sequence.num_computed_tokens) - table.start:
            self.pool.free(table.blocks[:count])
            for index in range(table.start, min(table.start + count, sequence.num_hashed_blocks)):
                if not self._is_worth_keeping(table, index):  # or it would evict others' windows
                    self.pool.demote(self._key(sequence, index))
            del table.blocks[:count]
            table.start += count
        return write

    def free(self, sequence: Sequence) -> None:
        self.pool.free(self._tables.pop(sequence).blocks)

    def cache_blocks(self, sequence: Sequence, start: int, end: int) -> None:
        """Adds a sequence's blocks from `start` up to `end` to the prefix cache."""
        table = self._tables[sequence]
        for index in range(max(start, table.start), end):
            self.pool.cache_block(table.blocks[index - table.start], self._key(sequence, index))

    def uncache(self, sequence: Sequence) -> None:
        """Removes from the prefix cache all that a sequence holds or has left behind."""
        table = self._tables[sequence]
        self.pool.uncache_blocks(table.blocks)
        for index in range(min(table.start, sequence.num_hashed_blocks)):
            self.pool.discard(self._key(sequence, index))

    def _is_worth_keeping(self, table: _BlockTable, index: int) -> bool:
        return not table.resume_points or any(
            self._first_needed(position) <= index < position // self._block_size
            for position in table.resume_points
        )

    def _key(self, sequence: Sequence, index: int) -> bytes:
        return sequence.block_hash(index, self._block_size) + self._tag

    def _first_needed(self, position: int) -> int:
        return max(0, position - self._lookback) // self._block_size

    def _prefill_end(self, first: int, length: int) -> int:
        return min(-(-length // self._block_size), first + self._max_blocks)
