"""Tests the KV block pool's reference counts, prefix cache and eviction."""

import pytest

from ferrule.core.block_pool import BlockPool, hash_block


def cache(pool, *hashes):
    """Caches a block under each hash, frees them, and returns their ids."""
    blocks = pool.allocate(len(hashes))
    for block, block_hash in zip(blocks, hashes, strict=True):
        pool.cache_block(block, block_hash)
    pool.free(blocks)
    return blocks


def test_a_hash_depends_on_the_tokens_their_order_and_the_parent():
    first = hash_block(b"", [1, 2])
    assert first == hash_block(b"", (1, 2))
    others = [hash_block(b"", [2, 1]), hash_block(b"", [1, 2 + 2**16]), hash_block(first, [1, 2])]
    assert len({first, *others}) == 4


def test_freed_blocks_are_reused_before_untouched_ones():
    pool = BlockPool(100)
    pool.free(pool.allocate(3))
    assert pool.allocate(4) == [0, 1, 2, 3]


def test_a_second_free_is_an_error():
    pool = BlockPool(2)
    blocks = cache(pool, b"a")
    with pytest.raises(RuntimeError, match="freed twice"):
        pool.free(blocks)
    assert pool.num_free == 2


def test_a_shared_block_is_free_once_its_last_holder_lets_go():
    pool = BlockPool(1)
    blocks = cache(pool, b"a")
    pool.share(blocks * 2)
    pool.free(blocks)
    assert pool.num_free == 0
    pool.free(blocks)
    assert pool.num_free == 1


def test_a_prefix_ends_at_the_first_miss():
    pool = BlockPool(3)
    blocks = cache(pool, b"a", b"b", b"c")
    assert pool.find_prefix([b"a", b"x", b"c"]) == blocks[:1]


def test_eviction_takes_empty_blocks_then_the_tail_of_the_least_recently_used():
    pool = BlockPool(5)
    recent = cache(pool, b"a1", b"a2")
    stale = cache(pool, b"b1", b"b2")
    pool.share(recent)
    pool.free(recent)
    assert pool.allocate(2) == [4, stale[1]]
    assert pool.find_prefix([b"b1", b"b2"]) == stale[:1]
    assert pool.find_prefix([b"a1", b"a2"]) == recent


def test_a_discarded_block_is_reused_before_any_cached_one():
    pool = BlockPool(3)
    first, second, _ = cache(pool, b"a", b"b", b"c")
    pool.discard(b"a")
    pool.discard(b"never cached")
    assert (pool.allocate(1), pool.find_prefix([b"b"])) == ([first], [second])


def test_a_duplicate_block_leaves_the_first_in_the_cache():
    pool = BlockPool(2)
    first, second = cache(pool, b"a"), cache(pool, b"a")
    assert pool.allocate(1) == second
    assert pool.find_prefix([b"a"]) == first


def test_a_prefix_cache_reset_leaves_held_blocks_held():
    pool = BlockPool(2)
    pool.share(held := cache(pool, b"a", b"b")[:1])
    pool.reset_prefix_cache()
    assert (pool.find_prefix([b"a"]), pool.num_free) == ([], 1)
    pool.free(held)
    assert sorted(pool.allocate(2)) == [0, 1]
