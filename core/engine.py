"""The engine loop: schedule a step, launch it, collect the oldest result."""

from collections import deque
from dataclasses import asdict, dataclass
from hashlib import blake2b
from itertools import count
from random import Random

from ferrule.core.batch import ScheduledStep
from ferrule.core.config import EngineConfig
from ferrule.core.constraint import CachedGrammarMask
from ferrule.core.contract.backend import Settings
from ferrule.core.contract.executor import Executor, PendingStep
from ferrule.core.errors import InvalidRequestError
from ferrule.core.request import Constraint, Request, RequestLimits, RequestUpdate
from ferrule.core.scheduler import Scheduler
from ferrule.core.sequence import Sequence


@dataclass(frozen=True, slots=True)
class EngineStats:
    """The load now, and totals since start-up."""

    num_running: int
    num_waiting: int
    num_blocks: int
    num_blocks_held: int
    prefix_cache_queries: int
    prefix_cache_hits: int
    preemptions: int
    graph_replays: int
    graph_misses: int


class Engine:
    """Drives a warmed-up executor; `start_engine` builds one. Use it from one thread at a time."""

    def __init__(
        self, config: EngineConfig, settings: Settings, executor: Executor, num_blocks: int
    ) -> None:
        self.config = config
        self.settings = settings
        self.executor = executor
        self.request_limits = RequestLimits(
            config.spec.vocab_size, settings.max_model_len, settings.max_logprobs, config.spec.task
        )
        self._scheduler = Scheduler(
            settings.limits,
            num_blocks=num_blocks,
            block_size=settings.block_size,
            prefix_caching=config.enable_prefix_caching and not config.spec.needs_whole_prompts,
            keeps_kv=config.spec.keeps_kv,
            late_masks=executor.takes_late_masks,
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

    def add(self, request: Request, constraint: Constraint | None = None) -> None:
        """Queue a request, or raise `InvalidRequestError`."""
        self.request_limits.check(request.prompt_token_ids, request.params)
        if not isinstance(request.priority, int):
            raise InvalidRequestError(
                f"priority: {request.priority!r:.40} is not an integer", "priority"
            )
        if request.request_id in self._scheduler:
            raise InvalidRequestError(f"request id {request.request_id} is in use", "request_id")
        try:
            masks = None
            if constraint is not None and request.params is not None:
                masks = CachedGrammarMask(constraint, request.params, self._eos_token_ids)
        except Exception as error:
            raise InvalidRequestError(f"constraint: {error}", "constraint") from error
        self._scheduler.add(
            Sequence(
                request,
                arrival=next(self._arrivals),
                seed=self._seed_for(request),
                max_model_len=self.settings.max_model_len,
                eos_token_ids=self._eos_token_ids,
                constraint=masks,
                short_context=self.config.spec.short_context,
            )
        )

    def abort(self, request_id: int) -> None:
        """End a request with no further update. An unknown or ended id is ignored."""
        self._scheduler.abort(request_id)

    def step(self) -> list[RequestUpdate]:
        """Advance by one step. If it raises, Ctrl-C included, every request has been dropped."""
        try:
            step = self._scheduler.schedule()
            if step is not None:
                self._in_flight.append((step, self.executor.submit(step.plan)))
                if self.settings.overlap and len(self._in_flight) == 1:
                    return []
            if not self._in_flight:
                return []
            oldest, pending = self._in_flight.popleft()
            # This makes the next masks, while the device runs the model for the new step.
            updates = self._scheduler.complete(oldest, pending.result())
            if step is not None and step.plan.masks_follow:
                self.executor.sample(step.samples.token_masks())
            return updates
        except BaseException:
            # The prefix cache already offers blocks that the broken step never wrote.
            self._drop_everything()
            raise

    def reset_prefix_cache(self) -> None:
        self._scheduler.pool.forget_prefixes()

    def stats(self) -> EngineStats:
        scheduler, pool = self._scheduler, self._scheduler.pool
        return EngineStats(
            num_running=scheduler.num_running,
            num_waiting=scheduler.num_waiting,
            num_blocks=pool.num_blocks,
            num_blocks_held=pool.num_blocks - pool.num_free,
            **asdict(scheduler.counters),
            **asdict(self.executor.counters()),
        )

    def close(self) -> None:
        self._drop_everything()
        self.executor.close()

    def _drop_everything(self) -> None:
        self._in_flight.clear()
        self._scheduler.drop_everything()

    def _seed_for(self, request: Request) -> int:
        if request.params is None or request.params.seed is None:
            return self._seeds.getrandbits(64)
        # Hashed, so that sample 1 of seed 7 is not sample 0 of seed 8.
        name = f"{request.params.seed}/{request.sample_index}".encode()
        return int.from_bytes(blake2b(name, digest_size=8).digest())
