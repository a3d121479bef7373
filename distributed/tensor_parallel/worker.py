"""A tensor-parallel worker process: runs the engine's commands on the executor of one rank."""

import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import replace
from time import sleep
from typing import NoReturn
from zlib import crc32

from ferrule.core.collective_tracker import collective_tracker
from ferrule.core.config import EngineConfig
from ferrule.core.contract.backend import Backend
from ferrule.core.contract.executor import Executor, PendingStep
from ferrule.core.errors import FerruleError
from ferrule.core.gc_control import freeze_gc_heap, gc_paused
from ferrule.core.plugins import Plugins
from ferrule.distributed.channel import ChildChannel
from ferrule.distributed.child import connect_to_parent
from ferrule.distributed.codec import encodable
from ferrule.distributed.tensor_parallel import messages
from ferrule.distributed.tensor_parallel.plugin_set import import_plugins

CreateExecutor = Callable[[Backend, Plugins], Executor]
_Parent = ChildChannel[messages.Command]


class _Worker:
    """Runs commands on one rank's executor, and records how far it has got."""

    def __init__(self, parent: _Parent, rank: int, create_executor: CreateExecutor) -> None:
        self._parent = parent
        self._rank = rank
        self._create_executor = create_executor
        self._executor: Executor | None = None
        self._pending: dict[int, PendingStep] = {}
        self._commands_done = 0
        self._is_idle = True

    def run(self) -> None:
        """Runs commands until a clean `Shutdown`. After any other, the process is killed."""
        while (command := self._parent.receive()) != messages.Shutdown():
            if command is None or isinstance(command, messages.Heartbeat | messages.Shutdown):
                continue
            self._is_idle = False
            if reply := self._run_command(command):
                self._parent.send(reply)
            self._commands_done += 1
            self._is_idle = True
        if self._executor is not None:
            self._executor.close()

    def send_statuses(self) -> NoReturn:
        """Keeps telling the engine what the main thread is doing, so that a hang can be named."""
        while True:
            sleep(messages.HEARTBEAT_SECONDS)
            progress = self._commands_done, self._is_idle, collective_tracker.is_active
            self._parent.send(messages.Status(self._rank, *progress, _main_thread_location()))

    def _run_command(self, command: messages.Command) -> messages.Reply | None:
        if isinstance(command, messages.Load):
            return self._load(command)
        executor = self._executor
        assert executor is not None
        match command:
            case messages.Submit(step, plan):
                self._pending[step] = executor.submit(plan)
            case messages.Sample(token_masks):
                executor.sample(token_masks)
            case messages.Collect(step):
                return self._collect(executor, step)
            case messages.PlanMemory():
                return messages.Reply(self._rank, memory=executor.plan_memory())
            case messages.Allocate(num_blocks, max_model_len):
                executor.allocate(num_blocks, max_model_len)
                return messages.Reply(self._rank)
            case messages.WarmUp():
                executor.warm_up()
                freeze_gc_heap()
                return messages.Reply(
                    self._rank,
                    description=executor.describe(),
                    takes_late_masks=executor.takes_late_masks,
                )
        return None

    def _load(self, command: messages.Load) -> messages.Reply:
        config = EngineConfig.model_validate_json(command.config_json)
        plugins = import_plugins(command.plugin_sources)
        backend = plugins.choose_backend(config.device)(config)
        first = command.first_placement
        local_rank = first.local_rank + self._rank - first.rank
        backend.placement = replace(first, rank=self._rank, local_rank=local_rank)
        self._executor = self._create_executor(backend, plugins)
        self._executor.load()
        return messages.Reply(self._rank, failed_plugins=plugins.errors)

    def _collect(self, executor: Executor, step: int) -> messages.Reply:
        for abandoned in [earlier for earlier in self._pending if earlier < step]:
            del self._pending[abandoned]  # the engine was interrupted, and dropped its requests
        output = self._pending.pop(step).result()
        checksum = crc32(repr(output.token_ids).encode())
        if self._rank:
            return messages.Reply(self._rank, step, checksum=checksum)
        counters = executor.counters()
        return messages.Reply(0, step, checksum=checksum, output=output, counters=counters)


class _LogForwarder(logging.Handler):
    """Sends log records to the engine's process, whose logging settings decide what is shown."""

    def __init__(self, parent: _Parent, rank: int) -> None:
        super().__init__()
        self._parent, self._rank = parent, rank

    def emit(self, record: logging.LogRecord) -> None:
        self._parent.send(messages.Log(self._rank, record.levelno, encodable(self.format(record))))


def _main_thread_location() -> str:
    with gc_paused():  # Python 3.11 can deadlock if a collection starts inside this call
        frame = sys._current_frames()[threading.main_thread().ident or 0]
    return encodable(f"{frame.f_code.co_qualname} ({frame.f_code.co_filename}:{frame.f_lineno})")


def _describe_failure(rank: int, error: BaseException) -> messages.Failed:
    is_plain = isinstance(error, FerruleError)
    return messages.Failed(
        rank,
        encodable(error if is_plain else f"{type(error).__name__}: {error}"),
        type(error).__name__,
        "" if is_plain else encodable("".join(traceback.format_exception(error))),
        collective_tracker.raised(error),
    )


def run_worker(create_executor: CreateExecutor) -> NoReturn:
    """The main function of a process that `LocalWorkers` starts."""
    parent, rank = connect_to_parent(messages.Command), int(sys.argv[1])
    worker = _Worker(parent, rank, create_executor)
    threading.Thread(target=worker.send_statuses, name="status", daemon=True).start()
    logger = logging.getLogger("ferrule")
    logger.addHandler(_LogForwarder(parent, rank))
    logger.setLevel(logging.WARNING if rank else logging.INFO)
    logger.propagate = False
    try:
        worker.run()
    except BaseException as error:
        parent.send(_describe_failure(rank, error))
        threading.Event().wait()  # exiting would break the others' collectives, hiding this error
    print(end="", flush=True)  # `sys.stdout` is None if it was closed
    os._exit(0)  # tearing a process group down can wait for peers that are gone


if __name__ == "__main__":
    run_worker(
        lambda backend, plugins: backend.create_executor(plugins, backend.placement.local_rank)
    )
