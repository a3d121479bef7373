"""A backend that needs no torch, fails as its options say, and saves each worker's state.

Its collectives carry nothing: at each step a rank waits for the rest at a barrier of files.
"""

import json
import os
import sys
import time
from dataclasses import asdict, replace
from pathlib import Path

from ferrule.core.collective_tracker import collective_tracker
from ferrule.core.contract.backend import BackendOptions, Capabilities
from ferrule.core.errors import ConfigError
from ferrule.core.hooks import hookimpl
from tests.distributed.echo_child import hang_holding_the_gil
from tests.support.device_free import DeviceFreeBackend, DeviceFreeExecutor


class Barrier:
    """Stands in for a collective: waits until every rank has made a file."""

    def __init__(self, folder, placement):
        self._folder, self.rank, self.size = folder, placement.rank, placement.size

    def wait(self, name):
        (self._folder / f"{name}.{self.rank}").touch()
        while not all((self._folder / f"{name}.{rank}").exists() for rank in range(self.size)):
            if (self._folder / "broken").exists():
                raise RuntimeError("connection closed by peer")
            time.sleep(0.001)


class ScriptedExecutor(DeviceFreeExecutor):
    """Meets the other ranks at the load and at each step, where one of them may fail."""

    def __init__(self, backend, plugins):
        super().__init__(backend)
        self._options, self._rank = backend.options, backend.placement.rank
        self._barrier = Barrier(self._options.folder, backend.placement)
        self._state = {
            "pid": os.getpid(),
            "config": backend.config.model_dump(mode="json"),
            "placement": asdict(backend.placement),
            "limits": asdict(backend.settings.limits),
            "plugins": list(plugins.loaded()),
            "modules": list(sys.modules),
        }
        self._write_state()

    def load(self):
        self._synchronize("load")
        super().load()

    def plan_memory(self):
        plan = super().plan_memory()
        if self._options.room and not self._backend.config.num_kv_blocks:
            return replace(plan, num_blocks=self._options.room[self._rank])
        return plan

    def allocate(self, num_blocks, max_model_len):
        super().allocate(num_blocks, max_model_len)
        self._write_state(num_blocks=num_blocks)

    def submit(self, plan):
        self._synchronize(f"step {len(self.plans)}")
        pending = super().submit(plan)
        if self._options.fault == "diverge" and self._rank == self._options.faulty_rank:
            pending.output.token_ids[0][0] += 1
        return pending

    def close(self):
        self._write_state(closed=True)

    def _write_state(self, **more):
        self._state |= more
        (self._options.folder / f"rank-{self._rank}.json").write_text(json.dumps(self._state))

    def _synchronize(self, moment):
        if (moment, self._rank) == (self._options.moment, self._options.faulty_rank):
            self._inject_fault()
        with collective_tracker:
            self._barrier.wait(moment)

    def _inject_fault(self):
        match self._options.fault:
            case "raise":
                raise ZeroDivisionError("its own error")
            case "refuse":
                raise ConfigError("its own refusal")
            case "die":  # the others notice first, and have errors of their own
                (self._options.folder / "broken").touch()
                time.sleep(0.3)
                os._exit(7)
            case "hang":
                time.sleep(3600)
            case "hold the GIL":
                (self._options.folder / "holding").touch()
                hang_holding_the_gil()


class ScriptedBackend(DeviceFreeBackend):
    name = "scripted"
    reads_quantized = True

    class Options(BackendOptions):
        folder: Path
        room: tuple[int, ...] = ()
        """The number of KV blocks that each rank finds room for."""
        fault: str | None = None
        late_masks: bool = True
        layout: str = "plain"
        faulty_rank: int = 1
        moment: str | None = None

    def capabilities(self):
        return Capabilities(collectives=True, quantizations=("int8",))

    def step_limits(self):
        return super(DeviceFreeBackend, self).step_limits()

    def create_executor(self, plugins, rank):
        return ScriptedExecutor(self, plugins)


@hookimpl
def ferrule_register_backends():
    return [ScriptedBackend]
