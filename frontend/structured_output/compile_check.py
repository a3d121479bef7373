"""Translates and compiles a grammar in a process that can be lost, before the engine's compiles it.

llguidance recurses as deep as a chain of references is long, so a schema can overflow the stack,
and a regex can take minutes. A thread survives neither and cannot be stopped.
"""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

import msgspec

from ferrule.core.errors import RequestFailedError
from ferrule.frontend.structured_output.matcher import GrammarError, Vocabulary

_START_SECONDS = 20.0


class TooSlowError(GrammarError):
    """A grammar used up its CPU time."""


class Attempt(msgspec.Struct):
    source: str
    count: int
    """How many copies the engine will make."""
    cpu_seconds: float


class Outcome(msgspec.Struct):
    definition: str = ""
    left_out: list[str] = []
    refusal: str | None = None
    exit_status: int = 0
    """That of the fork which made the attempt. A signal's number is negative."""


class CompileCheck:
    """Starts `trial_process` when first needed, and again after losing it. For one thread."""

    def __init__(self, vocabulary: Vocabulary, wall_seconds: float) -> None:
        self._vocabulary = vocabulary
        self._wall_seconds = wall_seconds
        self._child: subprocess.Popen[bytes] | None = None

    def run(self, attempt: Attempt) -> Outcome:
        """Raises `GrammarError` if the grammar is at fault, and `RequestFailedError` if not."""
        try:
            outcome = self._exchange(attempt)
        except BaseException:  # after Ctrl-C, its answer would be taken for the next grammar's
            self.close()
            raise
        status = outcome.exit_status
        if status == -signal.SIGPROF:
            raise TooSlowError(
                f"compiling it takes more than {attempt.cpu_seconds:g} s (--grammar-timeout)"
            )
        if -status in (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT):  # out of stack or memory
            raise GrammarError("it is too large or too deeply nested to compile")
        if status:
            raise _failure(f"ended {_manner(status)}", outcome.refusal)
        if outcome.refusal is not None:
            raise GrammarError(outcome.refusal)
        return outcome

    def close(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            with suppress(BrokenPipeError), child:
                _kill(child)

    def interrupt(self) -> None:
        """Makes a `run` in another thread fail at once."""
        if (child := self._child) is not None:
            _kill(child)

    def _exchange(self, attempt: Attempt) -> Outcome:
        messages: list[object] = [attempt]
        seconds = self._wall_seconds
        if self._child is None or self._child.poll() is not None:
            self.close()
            self._child = _start()
            messages.insert(0, self._vocabulary)
            seconds += _START_SECONDS
        child, is_late = self._child, threading.Event()
        assert child.stdin is not None
        assert child.stdout is not None
        assert child.stderr is not None

        def give_up() -> None:
            is_late.set()
            _kill(child)

        # A process that is stopped or starved uses no CPU time, so its own limit never ends it.
        deadline = threading.Timer(seconds, give_up)
        deadline.daemon = True
        try:
            deadline.start()
            with suppress(BrokenPipeError):
                child.stdin.write(msgspec.json.Encoder().encode_lines(messages))
                child.stdin.flush()
            if (answer := child.stdout.readline()).endswith(b"\n"):
                return msgspec.json.decode(answer, type=Outcome)
            last_words = child.stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
            status = child.wait()
        finally:
            deadline.cancel()
        if is_late.is_set():
            raise _failure(f"timed out: it gave no answer in {seconds:g} s")
        raise _failure(f"ended {_manner(status)}", last_words)


def _start() -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__name__}_process"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            process_group=0,
        )
    except OSError as error:
        raise _failure("cannot start", str(error)) from error


def _kill(child: subprocess.Popen[bytes]) -> None:
    """With its fork. Once it has been waited for, its id may be another's."""
    if child.returncode is None:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)


def _manner(status: int) -> str:
    return f"with status {status}" if status >= 0 else f"by a signal: {signal.strsignal(-status)}"


def _failure(event: str, cause: str | None = None) -> RequestFailedError:
    detail = f" ({cause:.300})" if cause else ""
    return RequestFailedError(f"the process that compiles grammars {event}{detail}")
