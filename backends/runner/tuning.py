"""Implements `ferrule tune`: chooses a model's ops, and hands them to the backend to tune."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import closing
from typing import Any, NoReturn

from ferrule.backends.runner.backend import RunnerBackend
from ferrule.backends.runner.memory import explain_oom
from ferrule.backends.runner.model_runner import ModelRunner
from ferrule.backends.runner.op_table import OpTable
from ferrule.backends.runner.self_check.ops import OpChecker, describe_error
from ferrule.core.config import EngineConfig
from ferrule.core.contract.collectives import Collectives
from ferrule.core.contract.device import HostArray
from ferrule.core.contract.ops import Op
from ferrule.core.errors import BackendError, ConfigError
from ferrule.core.plugins import Plugins


class _UnconnectedRank(Collectives[Any]):
    """Stand-in collectives that give the ops rank 0's shapes. No step is run, so none is called."""

    def __init__(self, size: int) -> None:
        self.rank, self.size = 0, size

    def all_reduce(self, x: Any) -> NoReturn:
        raise BackendError("the ranks are not connected while tuning")

    def all_gather(self, x: Any, widths: Sequence[int]) -> NoReturn:
        self.all_reduce(x)


class _TuningContext:
    """The runner's `TuningContext`."""

    def __init__(self, ops: OpTable[Any], checker: OpChecker) -> None:
        self.ops, self.chosen, self._checker = ops, ops.built, checker
        self._expected: dict[Hashable, list[HostArray]] = {}  # of the last op only

    def check(self, op: Op[Any, Any]) -> str | None:
        if (key := (op.kind, op.spec)) not in self._expected:
            self._expected = {key: self._checker.expected(type(op), op.spec)}
        try:
            return self._checker.check(op, self.ops, self._expected[key])
        except Exception as error:
            if self.ops.device.is_out_of_memory(error):
                raise
            return describe_error(error)


def tune(config: EngineConfig, plugins: Plugins) -> Iterator[str]:
    """Tunes the backend's kernels for a model without loading weights. Yields lines to print."""
    backend, ranks = plugins.choose_backend(config.device)(config), config.tensor_parallel_size
    with closing(backend.create_executor(plugins, rank=0)) as runner:
        if not (isinstance(backend, RunnerBackend) and isinstance(runner, ModelRunner)):
            raise ConfigError(f"device {backend.name!r} has nothing to tune")
        ops = runner.choose_ops(_UnconnectedRank(ranks) if ranks > 1 else None, check_op=None)
        checker = OpChecker(backend, plugins, ops.device, ops.collectives)
        with explain_oom(ops.device, "tuning", "Stop whatever else is using the device"):
            yield from backend.tune(_TuningContext(ops, checker))
