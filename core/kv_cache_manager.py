"""Hands slots and KV blocks to sequences, through the prefix cache."""

from math import lcm

from ferrule.core.block_pool import BlockPool
from ferrule.core.limits import StepLimits
from ferrule.core.plan import Admission
from ferrule.core.sequence import Sequence


class KVCacheManager:
    """Knows what is free and what a sequence needs. Who gets it is the scheduler's business."""

    def __init__(
        self,
        limits: StepLimits,
        *,
        num_blocks: int,
        block_size: int,
        prefix_caching: bool,
        keeps_kv: bool,
    ) -> None:
        self.pool = BlockPool(num_blocks)
        self.free_slots = list(reversed(range(limits.capacity)))
        self.block_size = block_size
        self.caches_prefixes = prefix_caching
        self._chunk_alignment = limits.chunk_alignment
        self._keeps_kv = keeps_kv

    def acquire(self, sequence: Sequence, cached: list[int], num_new: int) -> Admission:
        blocks = self.pool.acquire(cached, num_new)
        return sequence.admit(self.free_slots.pop(), blocks, len(cached), self.block_size)

    def release(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        self.free_slots.append(sequence.slot)
        self.pool.release(sequence.block_ids)
        sequence.slot, sequence.block_ids = None, []

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size) if self._keeps_kv else 0

    def blocks_wanted(self, generating: list[Sequence]) -> int:
        """For the next token of each."""
        size = self.block_size
        return sum(sequence.num_scheduled_tokens % size == 0 for sequence in generating)

    def num_uncomputed(self, sequence: Sequence) -> int:
        """Prompt tokens that are neither scheduled nor, for a waiting sequence, in the cache."""
        if sequence.slot is not None:
            return sequence.prefill_length - sequence.num_scheduled_tokens
        return len(sequence.token_ids) - len(self.find_cached_prefix(sequence)) * self.block_size

    def find_cached_prefix(self, sequence: Sequence) -> list[int]:
        if not (self.caches_prefixes and sequence.trusts_cache) or sequence.scores_prompt:
            return []
        size = self.block_size
        usable = (len(sequence.token_ids) - 1) // size  # the last token must run, for its logits
        blocks = self.pool.find_prefix(sequence.block_hash(i, size) for i in range(usable))
        aligned_run = lcm(size, self._chunk_alignment) // size
        return blocks[: len(blocks) - len(blocks) % aligned_run]

    def publish_full_blocks(self, sequence: Sequence) -> None:
        """A block is offered once its tokens are on the host and its last write is scheduled."""
        size = self.block_size
        full = min(sequence.num_scheduled_tokens, len(sequence.token_ids)) // size
        while (index := sequence.num_published_blocks) < full:
            self.pool.publish(sequence.block_ids[index], sequence.block_hash(index, size))
            sequence.num_published_blocks += 1
