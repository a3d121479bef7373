"""Starts the engine process, carries messages to and from it, and notices when it dies."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Mapping
from contextlib import ExitStack, suppress
from typing import Self

import zmq
import zmq.asyncio

from ferrule.core.config import EngineConfig
from ferrule.core.errors import FerruleError
from ferrule.distributed import engine_messages as messages

_EXIT_SECONDS = 5
_PING_SECONDS = 5
_DIAGNOSIS_SECONDS = 10
_LONGEST_TEMP_FOLDER = 70  # a socket's whole path has about 100 bytes


class EngineError(FerruleError):
    """The engine process could not start, or has stopped."""


class EngineClient:
    """The child starts at once and imports its runtime while the caller finds the checkpoint."""

    def __init__(self, device: str, environment: Mapping[str, str] | None = None) -> None:
        self._patience = 0.0
        self._is_running = False
        with ExitStack() as stack:
            is_short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_FOLDER
            # Mode 0700: nobody else can reach the sockets.
            folder = stack.enter_context(
                tempfile.TemporaryDirectory(
                    prefix="ferrule-", dir=None if is_short else "/tmp", ignore_cleanup_errors=True
                )
            )
            context = zmq.Context()
            stack.callback(context.destroy, linger=0)
            context.setsockopt(zmq.SNDHWM, 0)
            context.setsockopt(zmq.RCVHWM, 0)
            self._commands = context.socket(zmq.PUSH)
            self._commands.bind(messages.commands_address(folder))
            self._reports = context.socket(zmq.PULL)
            self._reports.bind(messages.reports_address(folder))

            # Each process holds one end, and reads end-of-file once the other is gone.
            self._lifeline, childs_end = socket.socketpair()
            stack.enter_context(self._lifeline)
            with childs_end:
                arguments = [folder, str(childs_end.fileno()), device]
                self._child = subprocess.Popen(
                    # -P keeps the working directory's files from shadowing modules.
                    [sys.executable, "-P", "-m", "ferrule.distributed.engine_process", *arguments],
                    stdin=subprocess.DEVNULL,
                    env=environment,
                    pass_fds=[childs_end.fileno()],
                    process_group=0,  # Ctrl-C is for the front, which drains first
                )
            stack.callback(self._stop_child)
            self._cleanup = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def wait_for_device(self) -> None:
        report = self._wait_for_report()
        assert isinstance(report, messages.DeviceFound)

    def load(self, config: EngineConfig, replica: int) -> None:
        """Returns at once; `wait_until_started` has the outcome."""
        # A split engine times its own steps, and can name the rank.
        is_split = config.tensor_parallel_size > 1
        self._patience = config.step_timeout_seconds + _DIAGNOSIS_SECONDS * is_split
        # The child may still be connecting, and `send` would drop the message.
        self._wait_for(self._commands, zmq.POLLOUT)
        self.send(messages.Start(config, replica))

    def wait_until_started(self) -> messages.Started:
        report = self._wait_for_report()
        assert isinstance(report, messages.Started)
        self._is_running = True
        return report

    def send(self, command: messages.Command) -> None:
        with suppress(zmq.Again):  # the child is gone, which `reports` tells
            self._commands.send(messages.encode(command), zmq.NOBLOCK)

    async def reports(self) -> AsyncIterator[messages.Report]:
        """Ends only by raising `EngineError`."""
        reports = zmq.asyncio.Socket.from_socket(self._reports)
        poller = zmq.asyncio.Poller()
        poller.register(reports, zmq.POLLIN)
        poller.register(self._lifeline.fileno(), zmq.POLLIN)
        while True:
            if not (ready := await poller.poll(1000 * min(_PING_SECONDS, self._patience))):
                self.send(messages.Call(-1, "stats"))  # tells an idle engine from a hung one
                ready = await poller.poll(1000 * self._patience)
            if reports not in dict(ready):
                raise self._died() if ready else self._hangs()
            yield self._unless_failed(await reports.recv())

    def _wait_for_report(self) -> messages.Report:
        self._wait_for(self._reports, zmq.POLLIN)
        return self._unless_failed(self._reports.recv())

    def _wait_for(self, channel: zmq.Socket[bytes], event: int) -> None:
        poller = zmq.Poller()
        poller.register(channel, event)
        poller.register(self._lifeline.fileno(), zmq.POLLIN)
        if channel not in dict(poller.poll()):
            raise self._died()

    def _unless_failed(self, data: bytes) -> messages.Report:
        report = messages.decode_report(data)
        if isinstance(report, messages.Failed):
            raise self._give_up(report.reason)
        return report

    def _hangs(self) -> EngineError:
        limit = f"{self._patience:g} s (--step-timeout-seconds)"
        return self._give_up(f"the engine has not answered for {limit}")

    def _give_up(self, reason: str) -> EngineError:
        self._is_running = False
        self._child.kill()  # other replicas may serve on, and it must not keep its device
        return EngineError(reason)

    def _died(self) -> EngineError:
        self._is_running = False
        try:
            code = self._child.wait(timeout=1)
        except subprocess.TimeoutExpired:  # a device may take long to let go of its memory
            return EngineError("the engine process died")
        if code >= 0:
            return EngineError(f"the engine process exited with status {code}")
        hint = ", as happens when memory runs out" if -code == signal.SIGKILL else ""
        return EngineError(f"the engine process was killed by signal {-code}{hint}")

    def _stop_child(self) -> None:
        try:
            if self._is_running:
                self.send(messages.Shutdown())
                with suppress(subprocess.TimeoutExpired):
                    self._child.wait(_EXIT_SECONDS)
        finally:
            self._child.kill()
            self._child.wait()
