"""The engines behind one front, and the choice of one for each request."""

from collections import OrderedDict
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import astuple
from itertools import takewhile
from typing import Protocol

from ferrule.core.engine import EngineStats
from ferrule.core.request import Request
from ferrule.distributed import engine_messages as messages

_CHUNK_TOKENS = 16
_TOKENS_PER_SEQUENCE = 128
"""A cached prefix this long makes up for one more open sequence."""
_MOST_LEAD_RATIO, _MOST_LEAD = 1.25, 4
"""No prefix draws work to a replica that has this much more than the least loaded."""


class EngineLink(Protocol):
    def send(self, command: messages.Command) -> None: ...

    def reports(self) -> AsyncIterator[messages.Report]: ...


class Replica:
    """One engine as the front knows it. `cache_tokens` is what its prefix cache can hold."""

    def __init__(self, link: EngineLink, stats: EngineStats, cache_tokens: int = 0) -> None:
        self.link = link
        self.stats = stats
        self.is_up = True
        self.num_open = 0
        """Counted here, since `stats` lags behind a burst of requests."""
        # A guess at its cache from what it was sent, least recently used first. A wrong one only
        # costs a prefill.
        self._chunks: OrderedDict[int, None] = OrderedDict()
        self._most_chunks = cache_tokens // _CHUNK_TOKENS

    def cached_tokens(self, chunks: Iterable[int]) -> int:
        return _CHUNK_TOKENS * sum(1 for _ in takewhile(self._chunks.__contains__, chunks))

    def remember(self, chunks: Sequence[int]) -> None:
        for chunk in reversed(chunks):  # so that a prefix outlives what follows it
            self._chunks[chunk] = None
            self._chunks.move_to_end(chunk)
        while len(self._chunks) > self._most_chunks:
            self._chunks.popitem(last=False)

    def forget(self) -> None:
        self._chunks.clear()


def route(replicas: Sequence[Replica], request: Request) -> Replica:
    """One of these, which are all up: the least loaded, unless another has more of the prompt."""
    if len(replicas) == 1:
        return replicas[0]
    chunks = _chunk_hashes(request)
    most_open = _MOST_LEAD_RATIO * min(replica.num_open for replica in replicas) + _MOST_LEAD
    chosen = min(
        (replica for replica in replicas if replica.num_open <= most_open),
        key=lambda replica: (
            replica.num_open * _TOKENS_PER_SEQUENCE - replica.cached_tokens(chunks),
            replica.stats.prefix_cache_queries,  # spreads new prefixes over idle replicas
        ),
    )
    chosen.remember(chunks)
    return chosen


def total_stats(each: Sequence[EngineStats]) -> EngineStats:
    return (
        each[0] if len(each) == 1 else EngineStats(*map(sum, zip(*map(astuple, each), strict=True)))
    )


def _chunk_hashes(request: Request) -> list[int]:
    """Each names a whole chunk by all that comes before it too, as the engine's own hashes do."""
    tokens, hashes = request.prompt_token_ids, [hash(request.cache_salt)]
    for stop in range(_CHUNK_TOKENS, len(tokens) + 1, _CHUNK_TOKENS):
        hashes.append(hash((hashes[-1], *tokens[stop - _CHUNK_TOKENS : stop])))
    return hashes[1:]
