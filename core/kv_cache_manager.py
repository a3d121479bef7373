"""The KV cache manager, which gives sequences their slots and blocks."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from math import lcm

from ferrule.core.block_pool import BlockPool
from ferrule.core.limits import StepLimits
from ferrule.core.sequence import Sequence


class KVCacheManager:
    """Allocates and frees each sequence's slot and KV blocks, reusing cached prefixes.

    It knows what is free and what a sequence needs; the scheduler decides who gets it. A slot is a
    sequence's row in the executor's per-request state. `keeps_kv` is false for an encoder, whose
    sequences take a slot and no blocks.
    """

    def __init__(
        self,
        limits: StepLimits,
        *,
        num_blocks: int,
        block_size: int,
        enable_prefix_caching: bool,
        keeps_kv: bool = True,
    ) -> None:
        self.num_blocks = num_blocks
        self.block_size = block_size
        self.enable_prefix_caching = enable_prefix_caching
        self._limits = limits
        self._keeps_kv = keeps_kv
        self.reset()

    def reset(self) -> None:
        """Frees every slot and block, and empties the prefix cache."""
        self._pool = BlockPool(self.num_blocks)
        self._free_slots = list(reversed(range(self._limits.capacity)))

    def reset_prefix_cache(self) -> None:
        self._pool.reset_prefix_cache()

    @property
    def num_free_blocks(self) -> int:
        return self._pool.num_free

    @property
    def num_free_slots(self) -> int:
        return len(self._free_slots)

    def num_blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size) if self._keeps_kv else 0

    def num_decode_blocks(self, decoding: list[Sequence]) -> int:
        """Returns how many new blocks these sequences need to decode one more token each."""
        size = self.block_size
        return sum(sequence.num_computed_tokens % size == 0 for sequence in decoding)

    def num_missing_blocks(self, cached: list[int], num_new: int) -> int:
        """Returns how many more free blocks an allocation needs: 0 or less if it fits."""
        return self._pool.num_missing(cached, num_new)

    def num_uncomputed_tokens(self, sequence: Sequence) -> int:
        """Returns how many tokens are left to prefill, less a waiting sequence's cached prefix."""
        if sequence.slot is not None:
            return sequence.prefill_length - sequence.num_computed_tokens
        return len(sequence.token_ids) - len(self.find_cached_prefix(sequence)) * self.block_size

    def find_cached_prefix(self, sequence: Sequence) -> list[int]:
        """Returns the cached blocks that a waiting sequence can start from."""
        if not self.enable_prefix_caching or sequence.skips_prefix_cache or sequence.scores_prompt:
            return []
        size = self.block_size
        usable = (len(sequence.token_ids) - 1) // size  # the last token must run, for its logits
        blocks = self._pool.find_prefix(sequence.block_hash(i, size) for i in range(usable))
        aligned_run = lcm(size, self._limits.chunk_alignment) // size
        return blocks[: len(blocks) - len(blocks) % aligned_run]

    def blocks_freed_by(
        self, victims: Iterable[Sequence], keep: list[int]
    ) -> Iterator[tuple[Sequence, int]]:
        """Yields each victim with the number of blocks that preempting it would free.

        Nothing changes. Each count assumes that the victims before it are preempted too, and
        leaves out the blocks in `keep`.
        """
        kept, ref_count = set(keep), self._pool.ref_count
        dropped: Counter[int] = Counter()
        for victim in victims:
            dropped.update(victim.block_ids)
            freed = {block for block in victim.block_ids if dropped[block] == ref_count(block)}
            yield victim, len(freed - kept)

    def allocate(self, sequence: Sequence, cached: list[int], num_new: int) -> None:
        """Gives a waiting sequence a slot, its `cached` prefix and `num_new` more blocks."""
        sequence.slot = self._free_slots.pop()
        sequence.block_ids = self._pool.allocate(cached, num_new)
        sequence.num_hit_blocks = len(cached)
        sequence.num_hashed_blocks = 0

    def append_block(self, sequence: Sequence) -> int:
        """Adds a new block to a running sequence's block table, and returns it."""
        block = self._pool.allocate_one()
        sequence.block_ids.append(block)
        return block

    def free(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        self._free_slots.append(sequence.slot)
        self._pool.free(sequence.block_ids)
        sequence.slot, sequence.block_ids = None, []

    def cache_full_blocks(self, sequence: Sequence) -> None:
        """Adds a sequence's newly filled blocks to the prefix cache.

        A block counts as full once its tokens are on the host and its last write is scheduled, so
        sequences can share it within the step that writes it.
        """
        size = self.block_size
        full = min(sequence.num_computed_tokens, len(sequence.token_ids)) // size
        while (index := sequence.num_hashed_blocks) < full:
            self._pool.cache_block(sequence.block_ids[index], sequence.block_hash(index, size))
            sequence.num_hashed_blocks += 1

    def uncache_blocks(self, sequence: Sequence) -> None:
        """Removes all of a running sequence's blocks from the prefix cache."""
        self._pool.uncache_blocks(sequence.block_ids)

    def audit(self, sequences: Collection[Sequence]) -> None:
        """Raises `RuntimeError` if a slot or block is leaked, or held without being allocated.

        `sequences` are all the live ones. It visits every block, so it is for tests and debugging.
        """
        held = [sequence.slot for sequence in sequences if sequence.slot is not None]
        slots = Counter([*held, *self._free_slots])
        for slot in range(self._limits.capacity):
            if slots[slot] != 1:
                raise RuntimeError(f"slot {slot} is held or free {slots[slot]} times")
        self._pool.audit(sequence.block_ids for sequence in sequences)
