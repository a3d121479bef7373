"""A rank's process: one executor that obeys the engine, and a thread that watches over it."""

import logging
import os
import shutil
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing.connection import Connection
from types import FrameType
from typing import NoReturn
from zlib import crc32

from ferrule.core.config import EngineConfig
from ferrule.core.contract.backend import Backend
from ferrule.core.contract.collectives import Collectives
from ferrule.core.contract.executor import Executor, PendingStep
from ferrule.core.errors import FerruleError
from ferrule.core.gc_control import freeze_gc_heap
from ferrule.core.plugins import Plugins
from ferrule.distributed.tensor_parallel import messages
from ferrule.distributed.tensor_parallel.plugin_set import import_plugins

CreateExecutor = Callable[[Backend, Plugins], Executor]


class _Rank:
    def __init__(self, connection: Connection, create_executor: CreateExecutor) -> None:
        self._connection = connection
        self._create_executor = create_executor
        self._sending = threading.Lock()
        self._assignment = messages.decode_assignment(connection.recv_bytes())
        self.number = self._assignment.placement.rank
        self._executor: Executor | None = None
        self._pending: dict[int, PendingStep] = {}
        self._commands_done = 0
        self._is_idle = False

    def run(self) -> None:
        """Until the engine hangs up."""
        while True:
            self._is_idle = True
            try:
                data = self._connection.recv_bytes()
            except (EOFError, OSError):
                break
            self._is_idle = False
            if done := self._obey(messages.decode_command(data)):
                self.send(done)
            self._commands_done += 1
        if self._executor is not None:
            self._executor.close()

    def send(self, report: messages.Report) -> None:
        with self._sending, suppress(OSError):  # the engine is gone, which the lifeline tells
            self._connection.send_bytes(messages.encode(report))

    def send_status(self) -> None:
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        where = f"{frame.f_code.co_qualname} ({frame.f_code.co_filename}:{frame.f_lineno})"
        waits = _in_collective(traceback.walk_stack(frame))
        self.send(messages.Status(self.number, self._commands_done, self._is_idle, waits, where))

    def send_failure(self, error: BaseException) -> None:
        is_plain = isinstance(error, FerruleError)
        failure = messages.Failed(
            self.number,
            _printable(str(error) if is_plain else f"{type(error).__name__}: {error}"),
            type(error).__name__,
            "" if is_plain else _printable("".join(traceback.format_exception(error))),
            _raised_in_collective(error),
        )
        self.send(failure)

    def _obey(self, command: messages.Command) -> messages.Done | None:
        if isinstance(command, messages.Load):
            return self._load()
        executor = self._executor
        assert executor is not None
        match command:
            case messages.Submit(step, plan):
                self._pending[step] = executor.submit(plan)
                return None
            case messages.Sample(token_masks):
                executor.sample(token_masks)
                return None
            case messages.Collect(step):
                return self._collect(executor, step)
            case messages.PlanMemory():
                return messages.Done(self.number, memory=executor.plan_memory())
            case messages.Allocate(num_blocks, max_model_len):
                executor.allocate(num_blocks, max_model_len)
                return messages.Done(self.number)
            case messages.WarmUp():
                executor.warm_up()
                freeze_gc_heap()
                return messages.Done(
                    self.number,
                    description=executor.describe(),
                    takes_late_masks=executor.takes_late_masks,
                )

    def _load(self) -> messages.Done:
        config = EngineConfig.model_validate_json(self._assignment.config_json)
        plugins = import_plugins(self._assignment.plugins)
        backend = plugins.choose_backend(config.device)(config)
        backend.placement = self._assignment.placement
        self._executor = self._create_executor(backend, plugins)
        self._executor.load()
        return messages.Done(self.number, failed_plugins=plugins.errors)

    def _collect(self, executor: Executor, step: int) -> messages.Done:
        for abandoned in [earlier for earlier in self._pending if earlier < step]:
            del self._pending[abandoned]  # the engine was interrupted, and dropped its requests
        output = self._pending.pop(step).result()
        checksum = crc32(repr(output.token_ids).encode())
        if self.number:
            return messages.Done(self.number, step, checksum=checksum)
        counters = executor.counters()
        return messages.Done(0, step, checksum=checksum, output=output, counters=counters)


class _Forwarder(logging.Handler):
    """The engine's process decides what is shown, as it does for a model that is not split."""

    def __init__(self, rank: _Rank) -> None:
        super().__init__()
        self._rank = rank

    def emit(self, record: logging.LogRecord) -> None:
        text = _printable(self.format(record))
        self._rank.send(messages.Logged(self._rank.number, record.levelno, text))


def _printable(text: str) -> str:
    return text.encode(errors="replace").decode()


def _in_collective(stack: Iterable[tuple[FrameType, int]]) -> bool:
    """Read off the stack, so that a step pays nothing for it and any backend's class counts."""
    return any(isinstance(frame.f_locals.get("self"), Collectives) for frame, _ in stack)


def _raised_in_collective(error: BaseException | None) -> bool:
    return error is not None and (
        _in_collective(traceback.walk_tb(error.__traceback__))
        or _raised_in_collective(error.__cause__)
    )


def _watch(rank: _Rank, lifeline: int, folder: str) -> NoReturn:
    """A byte asks for the status. The read ends when the parent is gone, however it died."""
    with suppress(OSError):
        while os.read(lifeline, 1):
            rank.send_status()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def run_rank(create_executor: CreateExecutor) -> NoReturn:
    """The whole of a program that `RankProcesses` starts."""
    channel, lifeline, folder = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
    # systemd and Slurm signal every process of a job, and the server needs its ranks to drain.
    signal.signal(signal.SIGTERM, lambda *_: None)
    for descriptor in (channel, lifeline):
        os.set_inheritable(descriptor, False)
    rank = _Rank(Connection(channel), create_executor)
    watcher = threading.Thread(target=_watch, args=(rank, lifeline, folder), daemon=True)
    watcher.start()
    logger = logging.getLogger("ferrule")
    logger.addHandler(_Forwarder(rank))
    logger.setLevel(logging.WARNING if rank.number else logging.INFO)
    logger.propagate = False
    try:
        rank.run()
    except BaseException as error:
        rank.send_failure(error)
        watcher.join()  # leaving would break the others' collectives, and bury this error in theirs
    shutil.rmtree(folder, ignore_errors=True)
    sys.stdout.flush()
    os._exit(0)  # tearing a process group down can wait for peers that are gone


def _backends_executor(backend: Backend, plugins: Plugins) -> Executor:
    return backend.create_executor(plugins, backend.placement.local_rank)


if __name__ == "__main__":
    run_rank(_backends_executor)
