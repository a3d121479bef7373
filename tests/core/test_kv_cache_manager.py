"""Tests the KV cache manager with no scheduler, and that its audit notices each kind of leak."""

import pytest

from ferrule.core.extra_inputs import ExtraInputs
from ferrule.core.kv_cache_manager import KVCacheManager
from ferrule.core.limits import StepLimits
from ferrule.core.request import Request
from ferrule.core.sequence import Sequence

PROMPT = [1, 2, 3, 4, 5]


def sequence_of(token_ids, recompute_after=None, **fields):
    request = Request(0, token_ids, None, **fields)
    return Sequence(request, arrival=0, seed=0, max_model_len=16, recompute_after=recompute_after)


def prefill(manager, sequence):
    manager.allocate(sequence, manager.find_cached_prefix(sequence))
    sequence.num_computed_tokens = len(sequence.token_ids)
    manager.cache_full_blocks(sequence)
    return sequence


@pytest.fixture
def manager():
    limits = StepLimits(max_sequences=3)
    return KVCacheManager(limits, num_blocks=8, block_size=2, enable_prefix_caching=True)


@pytest.mark.parametrize(
    "difference",
    [{"cache_salt": ""}, {"extra_inputs": ExtraInputs(second_segment=2)}, {"recompute_after": 4}],
)
def test_equal_tokens_share_no_prefix_when_another_input_differs(manager, difference):
    prefill(manager, sequence_of(PROMPT))
    assert manager.find_cached_prefix(sequence_of(PROMPT, **difference)).cached == [[]]
    prefill(manager, sequence_of(PROMPT, **difference))
    assert manager.find_cached_prefix(sequence_of(PROMPT, **difference)).cached == [[3, 4]]


def test_a_cached_block_that_nobody_holds_is_not_counted_as_free_too(manager):
    first, second = prefill(manager, sequence_of(PROMPT)), sequence_of(PROMPT)
    assert manager.admission_blocks(second, manager.find_cached_prefix(second)) == {0: 1}
    manager.free(first)
    assert manager.admission_blocks(second, manager.find_cached_prefix(second)) == {0: 3}


def test_a_shared_block_is_freed_only_by_its_last_victim(manager):
    victims = [prefill(manager, sequence_of(PROMPT)) for _ in range(2)]
    for prompt, expected in ([9], [1, 3]), (PROMPT[:3], [1, 2]):
        kept = manager.find_cached_prefix(sequence_of(prompt))
        assert [freed[0] for _, freed in manager.blocks_freed_by(victims, kept)] == expected
    manager.audit(victims)


@pytest.mark.parametrize(
    ("corrupt", "complaint"),
    [
        (lambda pool, live: live.pop(), "slot 1 is held or free 0 times"),
        (lambda pool, live: setattr(live[1], "slot", 0), "slot 0 is held or free 2 times"),
        (lambda pool, live: pool.allocate_one(), "1 references and is in 0 block tables"),
        (lambda pool, live: pool.free([0]), "1 references and is in 2 block tables"),
        (lambda pool, live: pool._empty.pop(), "listed as free 0 times"),
        (lambda pool, live: pool._empty.append(0), "listed as free 1 times"),
        (lambda pool, live: pool.cache_block(7, b"free"), "wrong free list"),
        (lambda pool, live: pool._block_of_hash.clear(), "does not lead to it"),
        (lambda pool, live: pool.cache_block(0, b"second"), "a hash that it does not have"),
    ],
)
def test_the_audit_names_what_is_corrupt(manager, corrupt, complaint):
    live = [prefill(manager, sequence_of(PROMPT)) for _ in range(2)]
    manager.audit(live)
    corrupt(manager._pools[0], live)
    with pytest.raises(RuntimeError, match=complaint):
        manager.audit(live)
