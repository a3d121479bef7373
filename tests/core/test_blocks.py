import pytest

from ferrule.core.block_pool import BlockPool, hash_block


def cache(pool, *hashes):
    """Fill a block for each hash and let go of them."""
    blocks = pool.acquire((), len(hashes))
    for block, block_hash in zip(blocks, hashes, strict=True):
        pool.publish(block, block_hash)
    pool.release(blocks)
    return blocks


def test_a_hash_depends_on_the_tokens_their_order_and_the_parent():
    first = hash_block(b"", [1, 2])
    assert first == hash_block(b"", (1, 2))
    others = [hash_block(b"", [2, 1]), hash_block(b"", [1, 2 + 2**16]), hash_block(first, [1, 2])]
    assert len({first, *others}) == 4


def test_released_blocks_are_reused_before_untouched_ones():
    pool = BlockPool(100)
    pool.release(pool.acquire((), 3))
    assert pool.acquire((), 4) == [0, 1, 2, 3]


def test_a_second_release_is_an_error():
    pool = BlockPool(2)
    blocks = cache(pool, b"a")
    with pytest.raises(RuntimeError, match="released twice"):
        pool.release(blocks)
    assert pool.num_free == 2


def test_a_shared_block_is_free_once_its_last_holder_lets_go():
    pool = BlockPool(1)
    blocks = cache(pool, b"a")
    assert pool.acquire(blocks, 0) == pool.acquire(blocks, 0) == blocks
    pool.release(blocks)
    assert pool.num_free == 0
    pool.release(blocks)
    assert pool.num_free == 1


def test_a_prefix_ends_at_the_first_miss():
    pool = BlockPool(3)
    blocks = cache(pool, b"a", b"b", b"c")
    assert pool.find_prefix([b"a", b"x", b"c"]) == blocks[:1]


def test_eviction_takes_empty_blocks_then_the_tail_of_the_least_recently_used():
    pool = BlockPool(5)
    recent = cache(pool, b"a1", b"a2")
    stale = cache(pool, b"b1", b"b2")
    pool.release(pool.acquire(recent, 0))
    assert pool.acquire((), 2) == [4, stale[1]]
    assert pool.find_prefix([b"b1", b"b2"]) == stale[:1]
    assert pool.find_prefix([b"a1", b"a2"]) == recent


def test_a_cached_block_that_nobody_holds_is_not_counted_as_free_too():
    pool = BlockPool(3)
    blocks = cache(pool, b"a", b"b")
    assert pool.shortfall(blocks, 2) == 1
    assert pool.shortfall(blocks, 1) <= 0
    pool.acquire(blocks, 0)
    assert pool.shortfall(blocks, 1) <= 0


def test_a_duplicate_block_leaves_the_first_in_the_cache():
    pool = BlockPool(2)
    first, second = cache(pool, b"a"), cache(pool, b"a")
    assert pool.acquire((), 1) == second
    assert pool.find_prefix([b"a"]) == first


def test_forgetting_prefixes_leaves_held_blocks_held():
    pool = BlockPool(2)
    held = pool.acquire(cache(pool, b"a", b"b")[:1], 0)
    pool.forget_prefixes()
    assert (pool.find_prefix([b"a"]), pool.num_free) == ([], 1)
    pool.release(held)
    assert sorted(pool.acquire((), 2)) == [0, 1]
