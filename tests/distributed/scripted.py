"""A plugin whose ranks need no torch, do as their options say, and write down what they were told.

Its collectives carry nothing: at each step a rank waits for the rest at a barrier of files.
"""

import json
import os
import time
from dataclasses import asdict, replace
from pathlib import Path

from ferrule.core.contract.backend import BackendOptions, Capabilities
from ferrule.core.contract.collectives import Collectives
from ferrule.core.errors import ConfigError
from ferrule.core.hooks import hookimpl
from tests.support.device_free import DeviceFreeBackend, DeviceFreeExecutor


class Barrier(Collectives):
    def __init__(self, folder, placement):
        self._folder, self.rank, self.size = folder, placement.rank, placement.size

    def all_reduce(self, name):
        (self._folder / f"{name}.{self.rank}").touch()
        while not all((self._folder / f"{name}.{rank}").exists() for rank in range(self.size)):
            if (self._folder / "broken").exists():
                raise RuntimeError("connection closed by peer")
            time.sleep(0.001)

    all_gather = None


class ScriptedExecutor(DeviceFreeExecutor):
    def __init__(self, backend, plugins):
        super().__init__(backend)
        self._options, self._rank = backend.options, backend.placement.rank
        self._barrier = Barrier(self._options.folder, backend.placement)
        self._notes = {
            "pid": os.getpid(),
            "config": backend.config.model_dump(mode="json"),
            "placement": asdict(backend.placement),
            "limits": asdict(backend.settings.limits),
            "plugins": list(plugins.loaded()),
            "threads": os.environ.get("OMP_NUM_THREADS"),
        }
        self._write_notes()

    def load(self):
        self._meet("load")
        super().load()

    def plan_memory(self):
        plan = super().plan_memory()
        if self._options.room and not self._backend.config.num_kv_blocks:
            return replace(plan, num_blocks=self._options.room[self._rank])
        return plan

    def allocate(self, num_blocks, max_model_len):
        super().allocate(num_blocks, max_model_len)
        self._write_notes(num_blocks=num_blocks)

    def submit(self, plan):
        self._meet(f"step {len(self.plans)}")
        pending = super().submit(plan)
        if self._options.fault == "stray" and self._rank == self._options.culprit:
            pending.output.token_ids[0][0] += 1
        return pending

    def close(self):
        self._write_notes(closed=True)

    def _write_notes(self, **more):
        self._notes |= more
        (self._options.folder / f"rank-{self._rank}.json").write_text(json.dumps(self._notes))

    def _meet(self, moment):
        if (moment, self._rank) == (self._options.moment, self._options.culprit):
            self._misbehave()
        self._barrier.all_reduce(moment)

    def _misbehave(self):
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


class ScriptedBackend(DeviceFreeBackend):
    name = "scripted"

    class Options(BackendOptions):
        folder: Path
        room: tuple[int, ...] = ()
        """The blocks that each rank finds room for."""
        fault: str | None = None
        late_masks: bool = True
        culprit: int = 1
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
