"""Checks a backend's collectives, alone and in a tensor-parallel model."""

import shutil
from collections.abc import Callable
from contextlib import closing

import numpy as np

from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.check import (
    Checks,
    Mismatch,
    NotRun,
    Refused,
    case,
    pluralize,
    require,
)
from ferrule.conformance.collective_cases import CollectiveCase, write_cases
from ferrule.conformance.compare import OP_TOLERANCE, require_close, require_equal
from ferrule.conformance.harness.engine import EngineHarness
from ferrule.conformance.harness.traffic import TrafficGenerator, greedy, uniform_sampling
from ferrule.core.config import EngineConfig
from ferrule.core.contract.device import HostArray
from ferrule.core.contract.executor import Executor
from ferrule.core.errors import BackendError, ConfigError
from ferrule.core.plugins import Plugins
from ferrule.distributed.placement import first_placement
from ferrule.distributed.tensor_parallel.executor import TensorParallelExecutor

checks = Checks("collectives")

_SIZE = 2
_LARGER_SIZE = 4
"""Two ranks have one order of summing and one neighbour, so the calls are also tried on more."""
_WORKER_MODULE = "ferrule.conformance.collectives_worker"
_SHAPES = (1, 64), (3, 38), (1, 4096), (5, 4104), (17, 4096), (131, 2050)
"""Libraries change their algorithm with the size, and an odd count does not split over ranks."""
_LARGEST_SHAPE = 257, 8200

_Judge = Callable[[CollectiveCase, int, HostArray], None]
"""Checks a result, given its case and the number of ranks."""


def _cases(target: BackendUnderTest, size: int) -> list[CollectiveCase]:
    """Returns each shape in each type that activations can have, and the largest in one."""
    precisions = filter(None, map(target.precision, target.dtypes))
    dtypes = list(dict.fromkeys(precision.activations for precision in precisions))
    return target.profile.cases(
        [CollectiveCase(dtype, shape) for dtype in dtypes for shape in _SHAPES],
        [CollectiveCase(dtype, _LARGEST_SHAPE) for dtype in dtypes[:1] if size == _SIZE],
    )


def _config(target: BackendUnderTest) -> EngineConfig:
    usual = target.sizes()["max_num_seqs"]
    sequences = target.profile.pick(min(2, usual), usual)
    return target.config(tensor_parallel_size=_SIZE, max_num_seqs=sequences)


def _larger_config(target: BackendUnderTest) -> EngineConfig:
    """Returns a config with a checkpoint of its own, since ranks save their results beside it."""
    config = target.config(tensor_parallel_size=_LARGER_SIZE, max_num_seqs=1)
    (folder := target.folder / "more ranks").mkdir(exist_ok=True)
    files = tuple(str(shutil.copy(path, folder)) for path in config.spec.weight_files)
    spec = config.spec.model_copy(update={"weight_files": files})
    return config.model_copy(update={"spec": spec})


def _start_ranks(target: BackendUnderTest, config: EngineConfig) -> EngineHarness:
    """Starts `collectives_worker`s, which run the cases as they connect."""

    class TensorParallel(target.backend_class):  # type: ignore[name-defined,misc]
        def create_executor(self, plugins: Plugins, rank: int) -> Executor:
            self.placement = first_placement(self.config)
            return TensorParallelExecutor(self, plugins, worker_module=_WORKER_MODULE)

    target.stop_engine()
    write_cases(config, _cases(target, config.tensor_parallel_size))
    return EngineHarness(TensorParallel, config, target.plugins)


def _serve_tensor_parallel(target: BackendUnderTest) -> str | Exception:
    """Serves requests on two ranks. All checks share this one run."""
    profile = target.profile
    try:
        with closing(_start_ranks(target, _config(target))) as harness:
            pool_tokens = harness.plan.num_blocks * target.block_size
            traffic = TrafficGenerator(harness, pool_tokens, overlap=target.capabilities.overlap)
            traffic.add(2, uniform_sampling(profile.output_tokens, seed=1))
            lengths = profile.cases([3], [harness.settings.limits.max_tokens + 2])
            traffic.run(lengths, greedy(profile.output_tokens, prompt_logprobs=1))
            return f"{traffic.summary()}, {pluralize(traffic.counters().graph_replays, 'replay')}"
    except ConfigError as error:  # one device, say, or a plugin that no other process can import
        return NotRun(str(error))
    except (Refused, BackendError) as error:
        return Mismatch("the ranks to start and serve", str(error))
    except Exception as error:
        return error


def _run_more_ranks(target: BackendUnderTest) -> tuple[EngineConfig, Exception | None]:
    """Runs the cases on more ranks. Returns their config, and any error of their start."""
    config = _larger_config(target)
    try:
        _start_ranks(target, config).close()
    except Exception as error:
        return config, error
    return config, None


def _outcome(target: BackendUnderTest) -> str | Exception:
    if not target.capabilities.collectives:
        target.require_refusal("tensor parallelism", tensor_parallel_size=_SIZE)
    return target.cached(_serve_tensor_parallel)


def _judge_calls(target: BackendUnderTest, name: str, judge: _Judge) -> str:
    """Judges one call's results on two ranks, and in the full profile on more if they connect."""
    outcome, config = _outcome(target), _config(target)
    target.runner_backend(config)  # or there is no `Collectives` to call
    detail = _judge_ranks(target, config, outcome, name, judge)
    if not target.profile.is_full:
        return detail
    config, error = target.cached(_run_more_ranks)
    # Too few devices may show as any error, so only ranks that ran a case are held to the rest.
    if error and not _cases(target, _LARGER_SIZE)[0].path(config, rank=0).exists():
        reason = str(error).partition("\n")[0]
        return f"{detail}; {_LARGER_SIZE} ranks did not start: {reason}"
    with case(f"{_LARGER_SIZE} ranks"):
        return f"{detail}, {_judge_ranks(target, config, error, name, judge)}"


def _judge_ranks(
    target: BackendUnderTest, config: EngineConfig, outcome: object, name: str, judge: _Judge
) -> str:
    """Checks each case's input, its type and that the ranks agree, and then judges its result."""
    size = config.tensor_parallel_size
    cases = _cases(target, size)
    for test_case in cases:
        paths = [test_case.path(config, rank) for rank in range(size)]
        if isinstance(outcome, Exception) and not all(path.exists() for path in paths):
            raise outcome
        saved = [dict(np.load(path)) for path in paths]
        for rank, found in enumerate(saved):
            with case(f"{test_case}; rank {rank}"):
                cause = "the collective works in place; it must return a new array"
                if (given := found.get(f"{name}'s input")) is not None:
                    require_equal("the input", given, test_case.given(rank), cause)
                dtype = found[f"{name}'s type"]
                require(dtype == test_case.dtype, f"a result of type {test_case.dtype}", dtype)
                cause = (
                    "each rank computes its own result, in another order or precision, or the "
                    "exchange leaves some values out"
                )
                require_equal("as in rank 0, the result", found[name], saved[0][name], cause)
        with case(str(test_case)):
            judge(test_case, size, saved[0][name])
    return f"{pluralize(len(cases), 'case')} on {size} ranks"


@checks.add(
    "all-reduce",
    rule="every rank gets the sum of all inputs, in the same bits and in an array that lasts",
    cause="it takes the mean, leaves a rank out, or returns a buffer that the next call reuses",
)
def all_reduce(target: BackendUnderTest) -> str:
    return _judge_calls(target, "sum", _require_sum)


@checks.add(
    "all-reduce-in-place",
    rule="the same holds of `all_reduce_in_place`, which may overwrite its input",
    cause="it returns its input before the sum has landed there",
)
def all_reduce_in_place(target: BackendUnderTest) -> str:
    return _judge_calls(target, "sum in place", _require_sum)


def _require_sum(test_case: CollectiveCase, size: int, result: HostArray) -> None:
    expected = np.array([test_case.given(rank) for rank in range(size)], np.float64).sum(0)
    require_close("the sum", result, expected, OP_TOLERANCE[test_case.dtype])


@checks.add(
    "all-gather",
    rule="every rank gets each rank's leading columns, side by side in order of rank",
    cause="the padding columns are kept, or the parts are joined by rows",
)
def all_gather(target: BackendUnderTest) -> str:
    def judge(test_case: CollectiveCase, size: int, result: HostArray) -> None:
        widths = enumerate(test_case.widths(size))
        parts = [test_case.given(rank)[:, :width] for rank, width in widths]
        require_equal("the result", result, np.hstack(parts))

    return _judge_calls(target, "gathered", judge)


@checks.add(
    "split-model",
    rule="sharded over ranks, with graphs and overlap, a model gives the reference's logprobs",
    cause="a graph does not replay its collectives, or the device has no `LocalTokens` op",
)
def split_model(target: BackendUnderTest) -> str:
    if isinstance(outcome := _outcome(target), Exception):
        raise outcome
    return outcome
