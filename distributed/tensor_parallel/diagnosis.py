"""Works out which rank or node made a worker group fail, and words the error."""

from collections.abc import Mapping
from time import monotonic

from ferrule.core.config import EngineOptions
from ferrule.core.errors import BackendError, ConfigError, FerruleError, ModelError
from ferrule.distributed.tensor_parallel.messages import HEARTBEAT_SECONDS, Failed, Status

_KEPT_ERROR_TYPES = {kind.__name__: kind for kind in (ConfigError, ModelError)}
_MAX_SILENCE_SECONDS = 30


def rank_name(options: EngineOptions, rank: int) -> str:
    node = rank * options.nnodes // options.tensor_parallel_size
    return f"rank {rank} on node {node}" if options.nnodes > 1 else f"rank {rank}"


def worker_error(options: EngineOptions, failure: Failed) -> FerruleError:
    kind = _KEPT_ERROR_TYPES.get(failure.error_type, BackendError)
    return kind(f"{rank_name(options, failure.rank)} failed: {failure.reason}")


def describe_hang(options: EngineOptions, statuses: Mapping[int, Status]) -> str:
    """Names the ranks that hang, and where. The others only wait for them in a collective."""
    if silent := [rank for rank in range(options.tensor_parallel_size) if rank not in statuses]:
        return "; ".join(f"{rank_name(options, rank)} does not respond" for rank in silent)
    busy = [status for _, status in sorted(statuses.items()) if not status.is_idle]
    suspects = [status for status in busy if not status.in_collective] or busy
    # On an accelerator the others launch the collective, go on, and wait for the step's result.
    fewest = min((status.commands_done for status in suspects), default=0)
    named = [
        f"{rank_name(options, status.rank)} is in {status.location}"
        for status in suspects
        if status.commands_done == fewest
    ]
    return "; ".join(named) or "every rank is idle"


def heartbeat_timeout(options: EngineOptions) -> float:
    return min(_MAX_SILENCE_SECONDS, options.step_timeout_seconds)


def check_heartbeat(options: EngineOptions, node: int, last_heard: float) -> None:
    """Raises if a node has been silent for too long."""
    timeout = heartbeat_timeout(options)
    if monotonic() - last_heard > timeout + 2 * HEARTBEAT_SECONDS:
        raise BackendError(f"node {node} is lost: it has been silent for {timeout:g} s")
