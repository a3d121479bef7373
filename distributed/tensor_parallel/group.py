"""All ranks of one model, as the engine sees them: they answer together, or they end together."""

import logging
import shutil
import threading
from collections.abc import Callable
from dataclasses import replace
from queue import Empty, SimpleQueue
from tempfile import mkdtemp
from time import monotonic
from typing import TYPE_CHECKING, NoReturn, Self

from ferrule.core.config import EngineConfig
from ferrule.core.contract.collectives import Placement
from ferrule.core.errors import BackendError, FerruleError
from ferrule.core.plugins import Plugins
from ferrule.distributed.tensor_parallel import blame, messages
from ferrule.distributed.tensor_parallel.placing import assignments, rank_environment
from ferrule.distributed.tensor_parallel.processes import RANK_PROGRAM, RankProcesses

if TYPE_CHECKING:
    from ferrule.distributed.tensor_parallel.nodes import OtherNodes

logger = logging.getLogger(__name__)

GRACE_SECONDS = 2
"""For the ranks to say what they are doing, and for a cause to arrive after its effects."""
EXIT_SECONDS = 3

OnFailure = Callable[[FerruleError], None]


class RankGroup:
    """One thread commands it. `on_failure` is called once, from any thread, even when idle."""

    def __init__(self, config: EngineConfig, on_failure: OnFailure | None = None) -> None:
        self._config = config
        self._on_failure = on_failure
        self._local = RankProcesses(self._take)
        self._nodes: OtherNodes | None = None
        self._folder = ""
        # On a thread of its own, so that Ctrl-C cannot leave a command sent to only some ranks.
        self._sender = threading.Thread(target=self._send_all, name="rank commands", daemon=True)
        self._commands: SimpleQueue[bytes | None] = SimpleQueue()
        self._answers: SimpleQueue[messages.Done | None] = SimpleQueue()
        self._statuses: dict[int, messages.Status] = {}
        self._all_statuses_in = threading.Event()
        self._logged: set[str] = set()
        self._ending = threading.RLock()  # a collection can call `close` on any thread
        self._cleaned_up = threading.Event()
        self._error: FerruleError | None = None

    def start(self, plugins: Plugins, first: Placement, program: str = RANK_PROGRAM) -> Self:
        """If it raises, nothing is left running."""
        try:
            self._start(plugins, first, program)
        except BaseException as error:
            self.close(str(error) or "node 0 was interrupted")
            raise
        return self

    def _start(self, plugins: Plugins, first: Placement, program: str) -> None:
        config = self._config
        self._folder = mkdtemp(prefix="ferrule-ranks-")
        rendezvous = f"file://{self._folder}/store"  # mode 0700, and no port to choose
        if config.nnodes > 1:
            from ferrule.distributed.tensor_parallel.nodes import OtherNodes  # imports torch

            self._nodes = OtherNodes(config, self._take, self._fail)
            rendezvous = self._nodes.gather(plugins)
        tasks = assignments(config, plugins, replace(first, rendezvous=rendezvous))
        self._local.start(tasks, self._folder, rank_environment(config, first), program)
        self._sender.start()

    def send(self, command: messages.Command) -> None:
        if self._error is not None:
            self._raise()
        self._commands.put(messages.encode(command))

    def call(self, command: messages.Command, activity: str) -> list[messages.Done]:
        """Every rank's answer, in order of rank."""
        step = command.step if isinstance(command, messages.Collect) else None
        option = "distributed_timeout_seconds" if step is None else "step_timeout_seconds"
        seconds = getattr(self._config, option)
        deadline = monotonic() + seconds
        self.send(command)
        answers: dict[int, messages.Done] = {}
        while len(answers) < self._config.tensor_parallel_size:
            try:
                answer = self._answers.get(timeout=max(0, deadline - monotonic()))
            except Empty:
                limit = f"{seconds:g} s (--{option.replace('_', '-')})"
                self.abort(f"{activity} took more than {limit}: {self._who_hangs()}")
            if answer is None:
                self._raise()
            if answer.step == step:  # else Ctrl-C interrupted the wait for it
                answers[answer.rank] = answer
        return [answers[rank] for rank in sorted(answers)]

    def abort(self, reason: str) -> NoReturn:
        self._fail(BackendError(reason))
        self._raise()

    def close(self, reason: str | None = None) -> None:
        """With a `reason`, the ranks are killed and the other nodes exit with it."""
        with self._ending:
            if self._error is None:
                self._error = BackendError(reason or "the engine is closed")
                self._cleaned_up.set()  # the caller does the rest
                if self._nodes:
                    self._nodes.dismiss(reason)
        self._commands.put(None)
        self._local.stop(0 if reason else EXIT_SECONDS)
        if self._sender.is_alive() and self._sender is not threading.current_thread():
            self._sender.join()
        self._local.close()
        if self._nodes:
            self._nodes.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _send_all(self) -> None:
        while (command := self._commands.get()) is not None:
            if self._nodes:
                self._nodes.send(command)
            self._local.send(command)

    def _take(self, data: bytes) -> None:
        match report := messages.decode_report(data):
            case messages.Done():
                self._answers.put(report)
            case messages.Failed(in_collective=True):
                timer = threading.Timer(GRACE_SECONDS, self._blame, [report])
                timer.daemon = True
                timer.start()
            case messages.Failed():
                self._blame(report)
            case messages.Status():
                self._statuses[report.rank] = report
                if len(self._statuses) == self._config.tensor_parallel_size:
                    self._all_statuses_in.set()
            case messages.Logged(rank, level, text) if text not in self._logged:
                self._logged.add(text)  # most of what one rank says, all do
                logger.log(level, "%s: %s", blame.rank_name(self._config, rank), text)

    def _blame(self, failure: messages.Failed) -> None:
        self._fail(blame.failure_error(self._config, failure), failure.traceback)

    def _who_hangs(self) -> str:
        self._local.ask_status()
        if self._nodes:
            self._nodes.ask_status()
        self._all_statuses_in.wait(GRACE_SECONDS)
        return blame.who_hangs(self._config, dict(self._statuses))

    def _fail(self, error: FerruleError, traceback: str = "") -> None:
        """The first failure ends the group. Later ones are its effects."""
        with self._ending:
            if self._error is not None:
                return
            self._error = error
            self._local.kill()
            if self._nodes:
                self._nodes.dismiss(str(error))
        if traceback:
            logger.error("%s\n%s", error, traceback.rstrip())
        self._answers.put(None)
        # Reporting the error may get this process killed, so nothing is left for `close` to do.
        self._local.wait(GRACE_SECONDS)
        shutil.rmtree(self._folder, ignore_errors=True)
        if self._nodes:
            self._nodes.await_farewells()
        self._cleaned_up.set()
        if self._on_failure:
            self._on_failure(error)

    def _raise(self) -> NoReturn:
        assert self._error is not None
        self._cleaned_up.wait(GRACE_SECONDS + EXIT_SECONDS)
        raise type(self._error)(str(self._error))  # a new one, or its traceback would grow
