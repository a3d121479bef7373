"""The pool of KV blocks as the core sees it: ids, reference counts and the prefix cache."""

from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from hashlib import sha256

_NO_HASH = b""


def hash_block(parent_hash: bytes, token_ids: Sequence[int]) -> bytes:
    """Hashes a full block's tokens together with all that come before them.

    The hash is cryptographic, because a collision would give one prompt another's KV.
    """
    return sha256(parent_hash + array("i", token_ids).tobytes()).digest()


class BlockPool:
    """Allocates KV block ids, and finds cached blocks by their hash.

    A freed block that has a hash stays in the prefix cache until its space is needed:

        empty ── allocate ──> in use ── free, with a hash ──> evictable
          ^                   │    ^                              │
          └─ free, no hash ───┘    └── prefix hit, or eviction ───┘
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._ref_counts = [0] * num_blocks
        # A stack, so that memory which is mapped on first use stays as small as the load.
        self._empty = list(reversed(range(num_blocks)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_of_hash: dict[bytes, int] = {}
        self._hash_of_block = [_NO_HASH] * num_blocks

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._evictable)

    def ref_count(self, block: int) -> int:
        return self._ref_counts[block]

    def find_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        """Returns the cached blocks for the longest leading run of `hashes`."""
        blocks = []
        for block_hash in hashes:
            block = self._block_of_hash.get(block_hash)
            if block is None:
                break
            blocks.append(block)
        return blocks

    def share(self, cached: Sequence[int]) -> None:
        """Takes a reference to blocks that were found in the prefix cache."""
        for block in cached:
            self._evictable.pop(block, None)
            self._ref_counts[block] += 1

    def allocate(self, count: int) -> list[int]:
        return [self.allocate_one() for _ in range(count)]

    def allocate_one(self) -> int:
        """Takes an empty block, or else evicts the least recently used cached one."""
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._evictable.popitem(last=False)
            self._remove_hash(block)
        self._ref_counts[block] = 1
        return block

    def free(self, blocks: Sequence[int]) -> None:
        """Drops one reference to each block of a block table."""
        # Tail first, so that a prefix outlives the blocks that are useless without it.
        for block in reversed(blocks):
            if self._ref_counts[block] == 0:
                raise RuntimeError(f"KV block {block} was freed twice")
            self._ref_counts[block] -= 1
            if self._ref_counts[block] > 0:
                continue
            if self._hash_of_block[block]:
                self._evictable[block] = None
            else:
                self._empty.append(block)

    def cache_block(self, block: int, block_hash: bytes) -> bool:
        """Adds a full block to the prefix cache, or returns False if another has that prefix."""
        if is_added := self._block_of_hash.setdefault(block_hash, block) == block:
            self._hash_of_block[block] = block_hash
        return is_added

    def discard(self, block_hash: bytes) -> None:
        """Removes a hash from the prefix cache, if it is there."""
        if (block := self._block_of_hash.get(block_hash)) is None:
            return
        self._remove_hash(block)
        if block in self._evictable:
            del self._evictable[block]
            self._empty.append(block)

    def demote(self, block_hash: bytes) -> None:
        """Makes a cached block that nobody holds the next to be evicted."""
        if (block := self._block_of_hash.get(block_hash, -1)) in self._evictable:
            self._evictable.move_to_end(block, last=False)

    def uncache_blocks(self, blocks: Iterable[int]) -> None:
        """Removes blocks from the prefix cache. They must be in use."""
        for block in blocks:
            if self._hash_of_block[block]:
                self._remove_hash(block)

    def reset_prefix_cache(self) -> None:
        self._block_of_hash.clear()
        self._hash_of_block = [_NO_HASH] * self.num_blocks
        self._empty.extend(self._evictable)
        self._evictable.clear()

    def audit(self, block_tables: Iterable[Sequence[int]]) -> None:
        """Raises `RuntimeError` unless the pool's records agree with all live block tables."""
        references = Counter(block for table in block_tables for block in table)
        listed_free = Counter([*self._empty, *self._evictable])
        for block, block_hash in enumerate(self._hash_of_block):
            count, expected = self._ref_counts[block], references[block]
            if count != expected:
                problem = f"has {count} references and is in {expected} block tables"
            elif listed_free[block] != (count == 0):
                problem = f"has {count} references and is listed as free {listed_free[block]} times"
            elif (block in self._evictable) != (count == 0 and bool(block_hash)):
                problem = "is in the wrong free list"
            elif block_hash and self._block_of_hash.get(block_hash) != block:
                problem = "has a hash that does not lead to it"
            else:
                continue
            raise RuntimeError(f"KV block {block} {problem}")
        for block_hash, block in self._block_of_hash.items():
            if self._hash_of_block[block] != block_hash:
                raise RuntimeError(f"KV block {block} is cached under a hash that it does not have")

    def _remove_hash(self, block: int) -> None:
        del self._block_of_hash[self._hash_of_block[block]]
        self._hash_of_block[block] = _NO_HASH
