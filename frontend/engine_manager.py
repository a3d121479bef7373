"""Starts an engine process for each replica."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ferrule.core.config import EngineConfig, EngineOptions
from ferrule.core.request import RequestLimits
from ferrule.distributed import engine_messages as messages
from ferrule.distributed.engine_client import EngineClient, EngineError
from ferrule.distributed.launch import check_leads
from ferrule.distributed.replicas import Replica
from ferrule.distributed.tensor_parallel.placing import first_placement, shared_cores_environment
from ferrule.frontend.options import TextOptions
from ferrule.frontend.structured_output.matcher import Vocabulary


class EngineManager:
    """They start at once, and import their runtime while `load` finds the checkpoint."""

    def __init__(self, options: EngineOptions) -> None:
        check_leads(options)
        self._options = options
        workers = first_placement(options).local_size
        environment = shared_cores_environment(workers) if workers > 1 else None
        with ExitStack() as stack:
            self._processes = [
                stack.enter_context(EngineClient(options.device, environment))
                for _ in range(options.data_parallel_size)
            ]
            self.close = stack.pop_all().close

    def load(self, text: TextOptions | None = None) -> EngineConfig:
        """Finds the checkpoint and starts the load; `wait_until_started` has the outcome."""
        from ferrule.frontend.checkpoint.resolve import (
            resolve_config,  # seconds, beside the others' imports
        )

        for process in self._processes:
            process.wait_for_device()  # a mistyped device should cost no download
        config = resolve_config(self._options, text=text)
        for replica, process in enumerate(self._processes):
            with self._naming(replica):
                process.load(_with_own_seed(config, replica), replica)
        return config

    def wait_until_started(
        self, vocabulary: Vocabulary | None, grammar_seconds: float
    ) -> tuple[list[Replica], RequestLimits]:
        """With the limits that all of them meet: their pools may differ."""
        for process in self._processes:
            process.send(messages.GrammarSetup(vocabulary, grammar_seconds))
        replicas, limits = [], []
        for replica, process in enumerate(self._processes):
            with self._naming(replica):
                started = process.wait_until_started()
            replicas.append(Replica(process, started.stats, started.cache_tokens))
            limits.append(started.limits)
        return replicas, min(limits, key=lambda each: each.max_model_len)

    @contextmanager
    def _naming(self, replica: int) -> Iterator[None]:
        try:
            yield
        except EngineError as error:
            if len(self._processes) == 1:
                raise
            raise EngineError(f"replica {replica}: {error}") from None


def _with_own_seed(config: EngineConfig, replica: int) -> EngineConfig:
    """With one seed, replicas would answer equal unseeded prompts with equal samples."""
    if config.seed is None or replica == 0:
        return config
    return config.model_copy(update={"seed": (config.seed + replica) % 2**64})
