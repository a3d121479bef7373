"""The states of a model's recurrent layers: one for each running sequence, and snapshots.

A state cannot be cut back to an earlier token, so a prefix is cached only where a snapshot was
taken. Snapshots go to the prefix cache at once, so they take only blocks that no sequence needs.

    system prompt      question            reply
    ├────────────────┬───────────────────┬──┼────────────┬────┬──>
                     branch              prompt          the last two

A branch is where a prompt leaves the KV that others have cached. The prompt's snapshot is a little
before its end, which a chat template may write differently in the next turn. The last two follow
the sequence as it grows, for its next turn and for resuming it after a preemption.

In a tool loop the next turn most often repeats all of the prompt, so its snapshot is at its last
whole block. It has the earlier one too only if that block ends among the prompt's last few tokens.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from ferrule.core.block_pool import BlockPool
from ferrule.core.cache_layout import CacheGroup
from ferrule.core.plan import Row, StateMove
from ferrule.core.sequence import Sequence

NO_BLOCK = -1
_MOVING_SNAPSHOTS = 2
"""The latest may cover tokens that the next turn drops, such as a stop string."""
_MIN_BRANCH_BLOCKS = 3
"""The blocks that a branch's snapshot must save, since taking it may cost a step."""
_REWRITTEN_TOKENS = 8
"""The most tokens at a prompt's end that the history may not repeat, such as empty reasoning."""


class _Snapshot(NamedTuple):
    position: int
    block: int


@dataclass(slots=True)
class _State:
    """A running sequence's blocks, and its plans for snapshots."""

    block: int
    source: int
    """The block that its next row reads: at first a cached snapshot or none, and then `block`."""
    kept: list[int]
    """The positions of the snapshots that stay cached, in order. 0 stands for none."""
    is_new: bool = True
    """Whether the executor has yet to be told of `block`."""
    unhashed: list[_Snapshot] = field(default_factory=list)
    """Snapshots whose last token has yet to reach the host."""
    moving: deque[bytes] = field(default_factory=deque)
    """The hashes of its other snapshots, oldest first."""


class StateBlocks:
    """Gives each running sequence a state, and decides where snapshots are taken.

    `interval` is the multiple of `block_size` at which a sequence can be resumed.
    """

    def __init__(
        self, group: CacheGroup, pool: BlockPool, block_size: int, interval: int, is_cached: bool
    ) -> None:
        self.group, self.pool = group, pool
        self._block_size, self._interval, self._is_cached = block_size, interval, is_cached
        self._states: dict[Sequence, _State] = {}
        self._promised: set[bytes] = set()  # snapshots of the step that is being planned

    def longest_hit(self, sequence: Sequence, limit: int) -> tuple[int, list[int]]:
        """Returns how many blocks, up to `limit`, a sequence could skip, and the snapshot there."""
        for count in range(limit, 0, -1):
            if found := self.pool.find_prefix([sequence.block_hash(count - 1, self._block_size)]):
                return count, found
        return 0, []

    def is_promised(self, sequence: Sequence, counts: range) -> bool:
        """Whether the step that is being planned takes a snapshot after any of these blocks."""
        hashes = (sequence.block_hash(count - 1, self._block_size) for count in counts)
        return bool(self._promised) and not self._promised.isdisjoint(hashes)

    def num_new(self, sequence: Sequence, num_skipped: int, cached: list[int]) -> int:
        """Returns 1, or 0 if the only free block is the snapshot, which the sequence then takes."""
        return int(not cached or self.pool.num_free != 1 or self.pool.ref_count(cached[0]) > 0)

    def admit(self, sequence: Sequence, num_skipped: int, cached: list[int]) -> None:
        """Gives a sequence a state. The caller has taken a reference to any `cached` snapshot."""
        source = cached[0] if cached else NO_BLOCK
        if self.pool.num_free:
            block = self.pool.allocate_one()
        else:
            self.pool.uncache_blocks([block := source])
        margins = (0, _REWRITTEN_TOKENS) if sequence.may_call_tools else (1 + self._block_size,)
        kept = {self._round_down(sequence.num_prompt_tokens - margin) for margin in margins}
        self._states[sequence] = _State(block, source, sorted(kept))

    def note_branch(self, sequence: Sequence, num_shared: int) -> None:
        """Plans a snapshot after the blocks whose KV was cached, if they are computed again."""
        state, position = self._states[sequence], self._round_down(num_shared * self._block_size)
        if num_shared - sequence.num_hit_blocks >= _MIN_BRANCH_BLOCKS and position < state.kept[0]:
            state.kept.insert(0, position)

    def held(self, sequence: Sequence) -> list[int]:
        state = self._states[sequence]
        borrowed = [] if state.source in (state.block, NO_BLOCK) else [state.source]
        return [state.block, *borrowed, *(snapshot.block for snapshot in state.unhashed)]

    def plan_chunk(self, sequence: Sequence, length: int) -> int:
        """Returns the length of a prompt's next chunk, which can take only one snapshot."""
        state, start = self._states[sequence], sequence.num_computed_tokens
        inside = [position for position in state.kept if start < position <= start + length]
        if len(inside) > 1:
            length = inside[0] - start
        if position := self._snapshot_position(state, start, start + length):
            self._promised.add(self._key(sequence, position))
        return length

    def advance(self, rows: list[tuple[Sequence, Row]]) -> tuple[StateMove, ...]:
        """Returns the moves of a step's rows, and hands their snapshots to the prefix cache."""
        moves = [(sequence, move) for sequence, row in rows if (move := self._move(sequence, row))]
        # Only now may blocks be freed, or one row would write a block that another uses.
        for sequence, _ in moves:
            state = self._states[sequence]
            if state.source not in (state.block, NO_BLOCK):
                self.pool.free([state.source])
            state.source, state.is_new = state.block, False
            self.cache_snapshots(sequence)
        self._promised.clear()
        return tuple(move for _, move in moves)

    def cache_snapshots(self, sequence: Sequence) -> None:
        """Adds the snapshots whose tokens are all on the host to the prefix cache."""
        state = self._states[sequence]
        while state.unhashed and state.unhashed[0].position <= len(sequence.token_ids):
            position, block = state.unhashed.pop(0)
            key = self._key(sequence, position)
            if self.pool.cache_block(block, key) and position not in state.kept:
                state.moving.append(key)
            self.pool.free([block])

    def free(self, sequence: Sequence) -> None:
        self.pool.free(self.held(sequence))
        for key in list(self._states.pop(sequence).moving)[:-1]:
            self.pool.demote(key)

    def uncache(self, sequence: Sequence) -> None:
        """Removes the snapshots of all of a sequence's prefixes from the prefix cache."""
        for index in range(sequence.num_hashed_blocks):
            self.pool.discard(sequence.block_hash(index, self._block_size))

    def _move(self, sequence: Sequence, row: Row) -> StateMove | None:
        """Takes a block for the row's snapshot. Returns None if it only updates its own state."""
        state, snapshot = self._states[sequence], NO_BLOCK
        position = self._snapshot_position(state, row.start, row.start + row.length)
        if position and len(state.moving) >= _MOVING_SNAPSHOTS:
            self.pool.discard(state.moving.popleft())
        if position and self.pool.num_free:
            snapshot = self.pool.allocate_one()
            state.unhashed.append(_Snapshot(position, snapshot))
        elif state.source == state.block and not state.is_new:
            return None
        length = 0 if snapshot == NO_BLOCK else position - row.start
        return StateMove(row.slot, state.source, state.block, snapshot, length)

    def _snapshot_position(self, state: _State, start: int, end: int) -> int:
        """Returns where a row from `start` to `end` takes its snapshot, or 0 for nowhere."""
        if self._is_cached:
            for position in *state.kept, self._round_down(end):
                if start < position <= end:
                    return position
        return 0

    def _round_down(self, position: int) -> int:
        return max(0, position - position % self._interval)

    def _key(self, sequence: Sequence, position: int) -> bytes:
        return sequence.block_hash(position // self._block_size - 1, self._block_size)
