"""A worker that runs test cases through its backend's collectives, and then serves as usual.

It only saves the results. Judging them here could take one rank out of step with the others.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np

from ferrule.backends.runner.backend import RunnerBackend
from ferrule.conformance.collective_cases import CollectiveCase, read_cases
from ferrule.conformance.op_usage import (
    RANK_CALLS_FILE,
    OpUsage,
    TrackedPlugins,
    without_fallback_warnings,
)
from ferrule.core.contract.backend import Backend
from ferrule.core.contract.collectives import Collectives
from ferrule.core.contract.device import Device
from ferrule.core.contract.executor import Executor
from ferrule.core.plugins import Plugins
from ferrule.distributed.tensor_parallel.worker import run_worker


class _SavedCalls(set[str]):
    """The own ops that were called, saved at each new one because a worker may be killed."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def add(self, key: str) -> None:
        if key not in self:
            super().add(key)
            self._path.write_text(json.dumps(sorted(self)))


def _run_case(
    test_case: CollectiveCase, device: Device[Any], collectives: Collectives[Any]
) -> dict[str, Any]:
    def fresh() -> Any:
        return device.store(test_case.given(collectives.rank), test_case.dtype)

    x, y, widths = fresh(), fresh(), test_case.widths(collectives.size)
    results = {"sum": collectives.all_reduce(x), "gathered": collectives.all_gather(y, widths)}
    results["sum in place"] = collectives.all_reduce_in_place(fresh())
    # Results that lie in a buffer which the next call reuses are overwritten by these.
    zeros = device.zeros(test_case.shape, test_case.dtype)
    collectives.all_reduce(zeros)
    collectives.all_reduce_in_place(device.zeros(test_case.shape, test_case.dtype))
    collectives.all_gather(zeros, widths)
    found = device.download(results | {"sum's input": x, "gathered's input": y}).wait()
    types = {f"{name}'s type": str(found[name].dtype) for name in results}
    return types | {name: array.astype(np.float32) for name, array in found.items()}


def _create_executor(backend: Backend, plugins: Plugins) -> Executor:
    if isinstance(backend, RunnerBackend):
        listed = read_cases(backend.config)

        class UnderTest(type(backend)):  # type: ignore[misc]
            def create_collectives(self, device: Any) -> Collectives[Any]:
                collectives: Collectives[Any] = super().create_collectives(device)
                for test_case in listed:
                    path = test_case.path(self.config, self.placement.rank)
                    np.savez(path, **_run_case(test_case, device, collectives))
                return collectives

        placement, backend = backend.placement, UnderTest(backend.config)
        backend.placement = placement
        if placement.rank == 0:
            usage, checkpoint = OpUsage(), Path(backend.config.spec.weight_files[0])
            usage.seen.called = _SavedCalls(checkpoint.with_name(RANK_CALLS_FILE))
            plugins = TrackedPlugins(plugins, usage)
    return backend.create_executor(plugins, backend.placement.local_rank)


if __name__ == "__main__":
    with without_fallback_warnings():
        run_worker(_create_executor)
