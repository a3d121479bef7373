"""The engine process. It deals in token ids only, and imports neither transformers nor FastAPI."""

import importlib
import logging
import os
import shutil
import signal
import sys
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress

import zmq

from ferrule.core.engine import Engine
from ferrule.core.errors import FerruleError, InvalidRequestError, RequestFailedError
from ferrule.core.gc_control import freeze_gc_heap, gc_paused
from ferrule.core.grammar import Grammar
from ferrule.core.logs import show_logs
from ferrule.core.plugins import Plugins
from ferrule.core.request import Constraint, Request
from ferrule.distributed import engine_messages as messages
from ferrule.distributed.launch import launch_engine
from ferrule.frontend.structured_output.compiler import GrammarCompiler
from ferrule.frontend.structured_output.matcher import Matcher

logger = logging.getLogger("ferrule.distributed.engine_process")  # __name__ is "__main__" here

_COMPILE_POLL_MILLISECONDS = 1

_Matchers = Future[list[Matcher]]


class _Front:
    """The engine's end of the two sockets. Neither has a bound, so sending never waits."""

    def __init__(self, folder: str) -> None:
        context = zmq.Context()
        context.setsockopt(zmq.LINGER, 0)
        context.setsockopt(zmq.SNDHWM, 0)
        context.setsockopt(zmq.RCVHWM, 0)
        self._commands = context.socket(zmq.PULL)
        self._commands.connect(messages.commands_address(folder))
        self._reports = context.socket(zmq.PUSH)
        self._reports.connect(messages.reports_address(folder))
        self._sending = threading.Lock()

    def has_command(self, milliseconds: int | None) -> bool:
        """Waits that long for one; None is for ever."""
        return bool(self._commands.poll(milliseconds))

    def receive(self) -> messages.Command:
        return messages.decode_command(self._commands.recv())

    def send(self, report: messages.Report) -> None:
        with self._sending:
            self._reports.send(messages.encode(report))

    def fail(self, reason: object) -> None:
        """Any thread may call it: a rank can die while the loop waits for a command."""
        self.send(messages.Failed(str(reason).encode(errors="replace").decode()))


class _Loop:
    """Takes commands between steps. A constrained request joins once its grammar is compiled."""

    def __init__(self, front: _Front, engine: Engine, compiler: GrammarCompiler) -> None:
        self._front = front
        self._engine = engine
        self._compiler = compiler
        self._compiling: dict[_Matchers, dict[int, Request]] = {}  # the requests not yet aborted
        self._compiled: deque[_Matchers] = deque()  # appended to by the compiler's threads

    def run(self) -> None:
        front, engine = self._front, self._engine
        while True:
            patience = 0 if engine.has_work else self._idle_patience()
            has_news = engine.has_work
            while front.has_command(patience):
                if isinstance(command := front.receive(), messages.Shutdown):
                    return
                self._obey(command)
                patience, has_news = 0, True
            self._add_compiled()
            if has_news or engine.has_work:
                front.send(messages.Progress(engine.step(), engine.stats()))

    def _idle_patience(self) -> int | None:
        return _COMPILE_POLL_MILLISECONDS if self._compiling else None

    def _obey(self, command: messages.Command) -> None:
        match command:
            case messages.Submit(requests, Grammar() as grammar):
                matchers = self._compiler.submit(grammar, len(requests))
                self._compiling[matchers] = {r.request_id: r for r in requests}
                matchers.add_done_callback(self._compiled.append)
            case messages.Submit(requests):
                self._add(requests, [None] * len(requests))
            case messages.Abort(request_ids):
                self._abort(request_ids)
            case messages.Call(call_id, action):
                if action == "reset_prefix_cache":
                    self._engine.reset_prefix_cache()
                self._front.send(messages.Answer(call_id, self._engine.stats()))

    def _abort(self, request_ids: list[int]) -> None:
        for request_id in request_ids:
            self._engine.abort(request_id)
        aborted = set(request_ids)
        for matchers, requests in self._compiling.items():
            for request_id in requests.keys() & aborted:
                del requests[request_id]
            if not requests:
                matchers.cancel()

    def _add_compiled(self) -> None:
        while self._compiled:
            matchers = self._compiled.popleft()
            if not (requests := self._compiling.pop(matchers)):
                continue
            match matchers.exception():
                case None:
                    self._add(list(requests.values()), matchers.result())
                case InvalidRequestError() as error:
                    self._front.send(messages.Refused(min(requests), str(error), error.field))
                case RequestFailedError() as error:
                    logger.error("%s", error)
                    self._front.send(messages.Refused(min(requests), str(error), None))
                case error:
                    logger.error("a grammar could not be compiled", exc_info=error)
                    reason = "the grammar could not be compiled; the log has the details"
                    self._front.send(messages.Refused(min(requests), reason, None))

    def _add(self, requests: list[Request], constraints: Sequence[Constraint | None]) -> None:
        for request, constraint in zip(requests, constraints, strict=False):
            try:
                self._engine.add(request, constraint)
            except InvalidRequestError as error:
                self._front.send(messages.Refused(request.request_id, str(error), error.field))


def main(folder: str, lifeline: int, device: str) -> None:
    # systemd and Slurm signal every process of a job, and the front needs the engine to drain.
    signal.signal(signal.SIGTERM, lambda *_: None)
    os.set_inheritable(lifeline, False)
    watcher = threading.Thread(target=_exit_with_parent, args=(lifeline, folder), daemon=True)
    watcher.start()
    show_logs()
    front = _Front(folder)
    with ExitStack() as opened:
        try:
            engine = opened.enter_context(closing(_start(front, device)))
            compiler = opened.enter_context(closing(_compiler(front)))
            freeze_gc_heap()
            front.send(
                messages.Started(engine.request_limits, engine.stats(), _cache_tokens(engine))
            )
            _Loop(front, engine, compiler).run()
            return
        except FerruleError as error:
            reason = str(error)
        except Exception as error:
            logger.exception("the engine failed")
            reason = f"the engine failed: {type(error).__name__}: {error}"
        front.fail(reason)  # before closing: on a faulted device, freeing may kill the process
    watcher.join()  # leaving first would race the report, and the front would miss the reason


def _exit_with_parent(lifeline: int, folder: str) -> None:
    """Nothing is ever written: the read returns when the parent's end closes, however it died."""
    with suppress(OSError):
        os.read(lifeline, 1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def _start(front: _Front, device: str) -> Engine:
    plugins = Plugins.discover()
    backend = plugins.choose_backend(device)
    front.send(messages.DeviceFound())
    # Seconds that overlap with the front's own imports and downloads.
    if backend.runtime:
        with suppress(ImportError), gc_paused():
            importlib.import_module(backend.runtime)
    command = front.receive()
    assert isinstance(command, messages.Start)
    return launch_engine(command.config, plugins, replica=command.replica, on_failure=front.fail)


def _cache_tokens(engine: Engine) -> int:
    caches = engine.config.enable_prefix_caching and not engine.config.spec.needs_whole_prompts
    return engine.stats().num_blocks * engine.settings.block_size if caches else 0


def _compiler(front: _Front) -> GrammarCompiler:
    """Made before serving, when holding the GIL stalls nobody."""
    command = front.receive()
    assert isinstance(command, messages.GrammarSetup)
    return GrammarCompiler(command.vocabulary, command.cpu_seconds)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3])
