"""Data parallelism: the frontend's record of each replica, and the routing of requests."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import astuple
from itertools import takewhile

from ferrule.core.engine import EngineStats
from ferrule.core.request import Request
from ferrule.distributed.engine_client import EngineClient

_CHUNK_TOKENS = 16
_TOKENS_PER_SEQUENCE = 128
"""The cached prefix tokens that outweigh one more open sequence when a replica is chosen."""
_MAX_LOAD_RATIO, _MAX_EXTRA_LOAD = 1.25, 4
"""How far a replica's load may exceed the least, however much of a prompt it has cached."""


class Replica:
    """One engine's connection and load, and an estimate of what its prefix cache holds."""

    def __init__(self, link: EngineClient, stats: EngineStats, cache_tokens: int = 0) -> None:
        self.link = link
        self.stats = stats
        self.is_up = True
        self.num_open = 0
        """The number of unfinished sequences. `stats` would lag behind a burst of requests."""
        # Hashes of the prompts sent, least recently used first. A stale one only costs a prefill.
        self._chunks: OrderedDict[int, None] = OrderedDict()
        self._max_chunks = cache_tokens // _CHUNK_TOKENS

    def cached_tokens(self, chunks: Iterable[int]) -> int:
        return _CHUNK_TOKENS * sum(1 for _ in takewhile(self._chunks.__contains__, chunks))

    def record_prompt(self, chunks: Sequence[int]) -> None:
        for chunk in reversed(chunks):  # so that a prefix outlives what follows it
            self._chunks[chunk] = None
            self._chunks.move_to_end(chunk)
        while len(self._chunks) > self._max_chunks:
            self._chunks.popitem(last=False)

    def forget(self) -> None:
        """Clears the estimate of the replica's prefix cache, when that cache is reset."""
        self._chunks.clear()


def route(replicas: Sequence[Replica], request: Request) -> Replica:
    """Picks the least loaded of these live replicas, unless another has the prompt cached."""
    if len(replicas) == 1:
        return replicas[0]
    chunks = _chunk_hashes(request)
    max_open = _MAX_LOAD_RATIO * min(replica.num_open for replica in replicas) + _MAX_EXTRA_LOAD
    chosen = min(
        (replica for replica in replicas if replica.num_open <= max_open),
        key=lambda replica: (
            replica.num_open * _TOKENS_PER_SEQUENCE - replica.cached_tokens(chunks),
            replica.stats.prefix_cache_queries,  # spreads new prefixes over idle replicas
        ),
    )
    chosen.record_prompt(chunks)
    return chosen


def total_stats(each: Sequence[EngineStats]) -> EngineStats:
    if len(each) == 1:
        return each[0]
    return EngineStats(*map(sum, zip(*map(astuple, each), strict=True)))


def _chunk_hashes(request: Request) -> list[int]:
    """Hashes each whole chunk of the prompt together with its prefix, as block hashes do."""
    tokens, hashes = request.prompt_token_ids, [hash(request.cache_salt)]
    for stop in range(_CHUNK_TOKENS, len(tokens) + 1, _CHUNK_TOKENS):
        hashes.append(hash((hashes[-1], *tokens[stop - _CHUNK_TOKENS : stop])))
    return hashes[1:]
