"""Words the error that ends a group, naming the rank that caused it."""

from collections.abc import Mapping

from ferrule.core.config import EngineOptions
from ferrule.core.errors import BackendError, ConfigError, FerruleError, ModelError
from ferrule.distributed.tensor_parallel.messages import Failed, Status

_KEPT_TYPES = {kind.__name__: kind for kind in (ConfigError, ModelError)}


def rank_name(options: EngineOptions, rank: int) -> str:
    node = rank * options.nnodes // options.tensor_parallel_size
    return f"rank {rank} on node {node}" if options.nnodes > 1 else f"rank {rank}"


def failure_error(options: EngineOptions, failure: Failed) -> FerruleError:
    kind = _KEPT_TYPES.get(failure.error_type, BackendError)
    return kind(f"{rank_name(options, failure.rank)} failed: {failure.reason}")


def who_hangs(options: EngineOptions, statuses: Mapping[int, Status]) -> str:
    """When one rank hangs, all do. The culprit is the one that is not waiting for another."""
    if silent := [rank for rank in range(options.tensor_parallel_size) if rank not in statuses]:
        return "; ".join(f"{rank_name(options, rank)} does not respond" for rank in silent)
    busy = [status for _, status in sorted(statuses.items()) if not status.is_idle]
    suspects = [status for status in busy if not status.in_collective] or busy
    # On an accelerator the others launch the collective, go on, and wait for the step's result.
    fewest = min((status.commands_done for status in suspects), default=0)
    named = [
        f"{rank_name(options, status.rank)} is in {status.where}"
        for status in suspects
        if status.commands_done == fewest
    ]
    return "; ".join(named) or "every rank is idle"
