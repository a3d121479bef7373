"""The frontend's handle on an engine process: starts it, talks to it, and notices its death."""

from collections.abc import AsyncIterator, Mapping

import zmq.asyncio

from ferrule.core.config import EngineConfig
from ferrule.core.errors import FerruleError
from ferrule.distributed import engine_messages as messages
from ferrule.distributed.channel import ParentChannel
from ferrule.distributed.child import Child
from ferrule.distributed.codec import Exited

_EXIT_SECONDS = 5
_PING_SECONDS = 5
_DIAGNOSIS_SECONDS = 10
"""The extra time for a tensor-parallel engine, which times its own steps and names the rank."""


class EngineError(FerruleError):
    """The engine process could not start, or has stopped."""


class EngineClient:
    """Starts an engine process and exchanges messages with it. `module` calls `run_engine`."""

    def __init__(self, module: str, device: str, env: Mapping[str, str] | None = None) -> None:
        self._timeout = 0.0
        self._is_running = False
        self._channel = ParentChannel[messages.Report | Exited](messages.Report | Exited)
        self._child = Child(module, self._channel, [device], env=env)

    def wait_for_device(self) -> None:
        report = self._check(self._channel.receive())
        assert isinstance(report, messages.DeviceFound)

    def load(self, config: EngineConfig, replica: int) -> None:
        """Has the engine load the model. `wait_until_started` raises if that fails."""
        has_workers = config.tensor_parallel_size > 1
        self._timeout = config.step_timeout_seconds + _DIAGNOSIS_SECONDS * has_workers
        self._channel.wait_for_children(1, self._child.exited.is_set)
        self.send(messages.Start(config, replica))

    def wait_until_started(self) -> messages.Started:
        report = self._check(self._channel.receive())
        assert isinstance(report, messages.Started)
        self._is_running = True
        return report

    def send(self, command: messages.Command) -> None:
        """Queues a command. If the engine is dead it is dropped, and `reports` raises."""
        self._channel.send(command.packed() if isinstance(command, messages.Submit) else command)

    async def reports(self) -> AsyncIterator[messages.Report]:
        """Yields the engine's reports until it fails, dies or hangs, and raises `EngineError`."""
        # An asyncio socket around the inbox would stay registered with the loop after `close`.
        poller = zmq.asyncio.Poller()
        poller.register(self._channel.inbox, zmq.POLLIN)
        while True:
            if not await poller.poll(int(1000 * min(_PING_SECONDS, self._timeout))):
                self.send(messages.Call(-1, "stats"))  # tells an idle engine from a hung one
                if not await poller.poll(int(1000 * self._timeout)):
                    limit = f"{self._timeout:g} s (--step-timeout-seconds)"
                    raise self._kill(f"the engine has not answered for {limit}")
            yield self._check(self._channel.receive())

    def close(self) -> None:
        try:
            if self._is_running:
                self.send(messages.Shutdown())
            self._child.stop(_EXIT_SECONDS if self._is_running else 0)
        finally:
            self._channel.close()

    def _check(self, report: messages.Report | Exited | None) -> messages.Report:
        assert report is not None
        if isinstance(report, messages.Failed):
            raise self._kill(report.reason)
        if isinstance(report, Exited):
            raise self._kill(f"the engine process {report.describe()}")
        return report

    def _kill(self, reason: str) -> EngineError:
        self._is_running = False
        self._child.kill()  # other replicas may serve on, and it must not keep its device
        return EngineError(reason)
