"""A backend's collectives, alone and in a model that is split across two processes."""

from collections.abc import Iterator
from contextlib import closing

import numpy as np

from ferrule.conformance.check import (
    Checks,
    Mismatch,
    NotRun,
    Refused,
    case,
    counted,
    require,
)
from ferrule.conformance.compare import OP_TOLERANCE, require_close, require_equal
from ferrule.conformance.engine_rig import EngineRig
from ferrule.conformance.probes import Probe, probes
from ferrule.conformance.target import Target
from ferrule.conformance.traffic import Traffic, greedy, pure_noise
from ferrule.core.config import EngineConfig
from ferrule.core.contract.device import HostArray
from ferrule.core.contract.executor import Executor
from ferrule.core.errors import BackendError, ConfigError
from ferrule.core.plugins import Plugins
from ferrule.distributed.tensor_parallel.executor import TensorParallelExecutor
from ferrule.distributed.tensor_parallel.group import RankGroup
from ferrule.distributed.tensor_parallel.placing import first_placement

checks = Checks("collectives")

_SIZE = 2
_PROGRAM = "ferrule.conformance.probing_rank"


def _config(target: Target) -> EngineConfig:
    usual = target.sizes()["max_num_seqs"]
    sequences = target.profile.pick(min(2, usual), usual)
    return target.config(tensor_parallel_size=_SIZE, max_num_seqs=sequences)


def _serve_split(target: Target) -> str | Exception:
    """One group serves all of these checks, since each rank takes seconds to start."""

    class Split(target.backend_class):  # type: ignore[name-defined,misc]
        def create_executor(self, plugins: Plugins, rank: int) -> Executor:
            group = RankGroup(self.config)
            return TensorParallelExecutor(
                group.start(plugins, first_placement(self.config), _PROGRAM)
            )

    target.stop_engine()
    config, profile = _config(target), target.profile
    try:
        with closing(EngineRig(Split, config, target.plugins)) as rig:
            pool_tokens = rig.plan.num_blocks * target.block_size
            traffic = Traffic(rig, pool_tokens, overlap=target.capabilities.overlap)
            traffic.add(2, pure_noise(profile.output_tokens, seed=1))
            lengths = profile.cases([3], [rig.settings.limits.max_tokens + 2])
            traffic.run(lengths, greedy(profile.output_tokens, prompt_logprobs=1))
            return f"{traffic.summary()}, {counted(traffic.counters().graph_replays, 'replay')}"
    except ConfigError as error:  # one device, say, or a plugin that no other process can import
        return NotRun(str(error))
    except (Refused, BackendError) as error:
        return Mismatch("the ranks to start and serve", str(error))
    except Exception as error:
        return error


def _outcome(target: Target) -> str | Exception:
    if not target.capabilities.collectives:
        target.require_refusal("a split model", tensor_parallel_size=_SIZE)
    return target.once(_serve_split)


def _results(target: Target, name: str) -> Iterator[tuple[Probe, HostArray]]:
    """Rank 0's result of each probe, once all that both collectives promise is seen to hold."""
    outcome, config = _outcome(target), _config(target)
    for probe in probes(target.runner_backend(config)):
        paths = [probe.path(config, rank) for rank in range(_SIZE)]
        if isinstance(outcome, Exception) and not all(path.exists() for path in paths):
            raise outcome
        saved = [dict(np.load(path)) for path in paths]
        for rank, found in enumerate(saved):
            with case(f"{probe}; rank {rank}"):
                cause = "the collective works in place; it must return a new array"
                if (given := found.get(f"{name}'s input")) is not None:
                    require_equal("the input", given, probe.given(rank), cause)
                dtype = found[f"{name}'s type"]
                require(dtype == probe.dtype, f"a result of type {probe.dtype}", dtype)
                cause = "each rank computes its own result, in another order or precision"
                require_equal("as in rank 0, the result", found[name], saved[0][name], cause)
        yield probe, saved[0][name]


@checks.add(
    "all-reduce",
    rule="every rank gets the sum of all inputs, in the same bits and in an array that lasts",
    cause="it takes the mean, leaves a rank out, or returns a buffer that the next call reuses",
)
def all_reduce(target: Target) -> str:
    return _require_sums(target, "sum")


@checks.add(
    "all-reduce-in-place",
    rule="the same holds of `all_reduce_in_place`, which may overwrite its input",
    cause="it returns its input before the sum has landed there",
)
def all_reduce_in_place(target: Target) -> str:
    return _require_sums(target, "sum in place")


def _require_sums(target: Target, name: str) -> str:
    results = list(_results(target, name))
    for probe, result in results:
        with case(str(probe)):
            expected = np.array([probe.given(rank) for rank in range(_SIZE)], np.float64).sum(0)
            require_close("the sum", result, expected, OP_TOLERANCE[probe.dtype])
    return f"{counted(len(results), 'case')} on {_SIZE} ranks"


@checks.add(
    "all-gather",
    rule="every rank gets each rank's leading columns, side by side in order of rank",
    cause="the padding columns are kept, or the parts are joined by rows",
)
def all_gather(target: Target) -> str:
    results = list(_results(target, "gathered"))
    for probe, result in results:
        with case(str(probe)):
            parts = [probe.given(rank)[:, :width] for rank, width in enumerate(probe.widths(_SIZE))]
            require_equal("the result", result, np.hstack(parts))
    return f"{counted(len(results), 'case')} on {_SIZE} ranks"


@checks.add(
    "split-model",
    rule="split across ranks, with graphs and overlap, a model gives the reference's logprobs",
    cause="a graph does not replay its collectives, or the device has no `LocalTokens` op",
)
def split_model(target: Target) -> str:
    if isinstance(outcome := _outcome(target), Exception):
        raise outcome
    return outcome
