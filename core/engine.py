"""The engine loop: schedule a step, launch it, collect the oldest result."""

from collections import deque
from dataclasses import asdict, dataclass
from hashlib import blake2b
from itertools import count
from random import Random

from ferrule.core.cache_layout import ONE_GROUP, CacheLayout
from ferrule.core.config import EngineConfig, caches_prefixes
from ferrule.core.contract.backend import Settings
from ferrule.core.contract.executor import Executor, PendingStep
from ferrule.core.errors import InvalidRequestError
from ferrule.core.grammar_mask import CachedGrammarMask
from ferrule.core.kv_cache_manager import KVCacheManager
from ferrule.core.request import Constraint, Request, RequestLimits, RequestUpdate
from ferrule.core.scheduler import Scheduler
from ferrule.core.sequence import Sequence
from ferrule.core.step_builder import ScheduledStep, token_masks
from ferrule.core.thinking_budget import ThinkingTracker, TokenBytes


@dataclass(frozen=True, slots=True)
class EngineStats:
    """An engine's current load, and its totals since start-up."""

    num_running: int
    num_waiting: int
    num_blocks: int
    num_blocks_held: int
    """With cache groups, the share of `num_blocks` that is in use in the fullest pool."""
    prefix_cache_queries: int
    prefix_cache_hits: int
    preemptions: int
    graph_replays: int
    graph_misses: int


class Engine:
    """Runs tokenized requests by stepping a scheduler and an executor.

    `start_engine` builds one. It is not thread-safe.
    """

    def __init__(
        self,
        config: EngineConfig,
        settings: Settings,
        executor: Executor,
        num_blocks: int,
        layout: CacheLayout = ONE_GROUP,
    ) -> None:
        self.config = config
        self.settings = settings
        self.executor = executor
        self.request_limits = RequestLimits(
            config.spec.vocab_size, settings.max_model_len, settings.max_logprobs, config.spec.task
        )
        self._kv_cache = KVCacheManager(
            settings.limits,
            num_blocks=num_blocks,
            block_size=settings.block_size,
            enable_prefix_caching=caches_prefixes(config),
            keeps_kv=config.spec.keeps_kv,
            layout=layout,
        )
        self._scheduler = Scheduler(
            settings.limits, self._kv_cache, late_masks=executor.takes_late_masks
        )
        self._in_flight: deque[tuple[ScheduledStep, PendingStep]] = deque()
        # Some checkpoints name an EOS that they cannot sample. An executor would index with it.
        self._eos_token_ids = frozenset(
            token_id
            for token_id in config.spec.eos_token_ids
            if 0 <= token_id < config.spec.vocab_size
        )
        self._arrivals = count()
        self._seeds = Random(config.seed)

    @property
    def has_work(self) -> bool:
        return bool(self._in_flight or self._scheduler.num_running or self._scheduler.num_waiting)

    def add(
        self,
        request: Request,
        constraint: Constraint | None = None,
        token_bytes: TokenBytes | None = None,
    ) -> None:
        """Queues a request, or raises `InvalidRequestError`.

        Only a request with a thinking budget needs `token_bytes`.
        """
        self.request_limits.check(request.prompt_token_ids, request.params)
        if not isinstance(request.priority, int):
            raise InvalidRequestError(
                f"priority: {request.priority!r:.40} is not an integer", "priority"
            )
        if request.request_id in self._scheduler:
            raise InvalidRequestError(f"request id {request.request_id} is in use", "request_id")
        try:
            mask = None
            if constraint is not None and request.params is not None:
                mask = CachedGrammarMask(constraint, request.params, self._eos_token_ids)
        except Exception as error:
            raise InvalidRequestError(f"constraint: {error}", "constraint") from error
        thinking = None
        if request.thinking_budget is not None:
            assert token_bytes is not None
            thinking = ThinkingTracker(request.thinking_budget, token_bytes)
        self._scheduler.add(
            Sequence(
                request,
                arrival=next(self._arrivals),
                seed=self._seed_for(request),
                max_model_len=self.settings.max_model_len,
                eos_token_ids=self._eos_token_ids,
                grammar_mask=mask,
                thinking=thinking,
                recompute_after=self.config.spec.short_context,
            )
        )

    def abort(self, request_id: int) -> None:
        """Ends a request with no further update. An unknown or finished id is ignored."""
        self._scheduler.abort(request_id)

    def step(self) -> list[RequestUpdate]:
        """Launches the next step, and returns the updates of the oldest one in flight.

        If it raises, Ctrl-C included, every request has been dropped.
        """
        try:
            step = self._scheduler.schedule()
            if step is not None:
                self._in_flight.append((step, self.executor.submit(step.plan)))
                if self.settings.overlap and len(self._in_flight) == 1:
                    return []
            if not self._in_flight:
                return []
            oldest, pending = self._in_flight.popleft()
            # This computes the next grammar masks while the device runs the new step.
            updates = self._scheduler.update_from_output(oldest, pending.result())
            if step is not None and step.plan.masks_follow:
                self.executor.sample(token_masks(step.sampled))
            return updates
        except BaseException:
            # The prefix cache already offers blocks that the broken step never wrote.
            self._drop_all_requests()
            raise

    def reset_prefix_cache(self) -> None:
        self._kv_cache.reset_prefix_cache()

    def audit(self) -> None:
        """Raises `RuntimeError` if a slot or KV block has leaked. Slow: it visits every block."""
        self._scheduler.audit()

    def stats(self) -> EngineStats:
        scheduler, kv_cache = self._scheduler, self._kv_cache
        return EngineStats(
            num_running=scheduler.num_running,
            num_waiting=scheduler.num_waiting,
            num_blocks=kv_cache.num_blocks,
            num_blocks_held=kv_cache.num_blocks_held,
            **asdict(scheduler.counters),
            **asdict(self.executor.counters()),
        )

    def close(self) -> None:
        self._drop_all_requests()
        self.executor.close()

    def _drop_all_requests(self) -> None:
        self._in_flight.clear()
        self._scheduler.reset()

    def _seed_for(self, request: Request) -> int:
        if request.params is None or request.params.seed is None:
            return self._seeds.getrandbits(64)
        # Hashed, so that sample 1 of seed 7 is not sample 0 of seed 8.
        name = f"{request.params.seed}/{request.sample_index}".encode()
        return int.from_bytes(blake2b(name, digest_size=8).digest())
