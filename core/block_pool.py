"""The KV pool as the core sees it: block ids, reference counts and the prefix cache."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from hashlib import sha256

_NO_HASH = b""


def hash_block(parent_hash: bytes, token_ids: Sequence[int]) -> bytes:
    """Names a full block by all tokens up to its end. Strong: a collision would leak a prompt."""
    return sha256(parent_hash + array("i", token_ids).tobytes()).digest()


class BlockPool:
    """Hands out block ids. A released block that has a hash stays findable until it is needed."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._references = [0] * num_blocks
        # A stack, so that memory which is mapped on first use stays as small as the load.
        self._empty = list(reversed(range(num_blocks)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_of_hash: dict[bytes, int] = {}
        self._hash_of_block = [_NO_HASH] * num_blocks

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._evictable)

    def find_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        """The cached blocks for the longest leading run of `hashes`."""
        blocks = []
        for block_hash in hashes:
            block = self._block_of_hash.get(block_hash)
            if block is None:
                break
            blocks.append(block)
        return blocks

    def shortfall(self, cached: Sequence[int], num_new: int) -> int:
        """How many more free blocks `acquire` would need. Not above 0 if it can be called."""
        revived = sum(block in self._evictable for block in cached)
        return revived + num_new - self.num_free

    def num_holders(self, block: int) -> int:
        return self._references[block]

    def acquire(self, cached: Sequence[int], num_new: int) -> list[int]:
        """Hold the `cached` blocks and `num_new` others, in that order."""
        for block in cached:
            self._evictable.pop(block, None)
            self._references[block] += 1
        return [*cached, *(self.acquire_new() for _ in range(num_new))]

    def acquire_new(self) -> int:
        """Hold an empty block, or else the cached one that was used longest ago."""
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._evictable.popitem(last=False)
            self._forget_hash(block)
        self._references[block] = 1
        return block

    def release(self, blocks: Sequence[int]) -> None:
        # Tail first, so that a prefix outlives the blocks that are useless without it.
        for block in reversed(blocks):
            if self._references[block] == 0:
                raise RuntimeError(f"KV block {block} was released twice")
            self._references[block] -= 1
            if self._references[block] > 0:
                continue
            if self._hash_of_block[block]:
                self._evictable[block] = None
            else:
                self._empty.append(block)

    def publish(self, block: int, block_hash: bytes) -> None:
        """Offer a full block for reuse, unless another already holds the same prefix."""
        if self._block_of_hash.setdefault(block_hash, block) == block:
            self._hash_of_block[block] = block_hash

    def withdraw(self, blocks: Iterable[int]) -> None:
        """Stop offering these blocks, which must be held."""
        for block in blocks:
            if self._hash_of_block[block]:
                self._forget_hash(block)

    def forget_prefixes(self) -> None:
        self._block_of_hash.clear()
        self._hash_of_block = [_NO_HASH] * self.num_blocks
        self._empty.extend(self._evictable)
        self._evictable.clear()

    def _forget_hash(self, block: int) -> None:
        del self._block_of_hash[self._hash_of_block[block]]
        self._hash_of_block[block] = _NO_HASH
