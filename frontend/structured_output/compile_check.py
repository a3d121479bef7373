"""Tries each grammar in a disposable process, before the engine's process compiles it.

llguidance recurses as deep as a chain of references is long, so a schema can overflow the stack,
and a regex can take minutes. A thread survives neither and cannot be stopped.
"""

import signal
import subprocess
import weakref
from contextlib import ExitStack
from time import monotonic
from typing import TYPE_CHECKING

from msgspec import field

from ferrule.core.errors import RequestFailedError
from ferrule.distributed.codec import Exited, Message
from ferrule.frontend.structured_output.matcher import GrammarError, Vocabulary

if TYPE_CHECKING:
    from ferrule.distributed.channel import ParentChannel
    from ferrule.distributed.child import Child

_START_SECONDS = 20.0


class TooSlowError(GrammarError):
    """A grammar used up its CPU time."""


class Setup(Message):
    """Gives the compile check's process the vocabulary. It is the first message."""

    vocabulary: Vocabulary


class Attempt(Message):
    """A grammar to translate and compile within a limit on CPU time."""

    source: str
    count: int
    """How many copies the engine will make."""
    cpu_seconds: float


class Outcome(Message):
    """The result of an `Attempt`: the translated grammar, or why there is none."""

    definition: str = ""
    left_out: list[str] = field(default_factory=list)
    refusal: str | None = None
    exit_status: int = 0
    """The exit status of the fork that made the attempt. A signal's number is negative."""


class CompileCheck:
    """Runs attempts in `compile_check_process`, which it starts and restarts as needed.

    Only `interrupt` is thread-safe.
    """

    def __init__(self, vocabulary: Vocabulary, wall_seconds: float) -> None:
        self._vocabulary = vocabulary
        self._wall_seconds = wall_seconds
        self._process: tuple[Child, ParentChannel[Outcome | Exited]] | None = None

    def run(self, attempt: Attempt) -> Outcome:
        """Tries a grammar. Raises `GrammarError` if it is at fault, else `RequestFailedError`."""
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
            raise _failure(Exited(0, status).describe(), outcome.refusal)
        if outcome.refusal is not None:
            raise GrammarError(outcome.refusal)
        return outcome

    def close(self) -> None:
        if self._process is not None:
            self._process = None
            self._finalizer()

    def interrupt(self) -> None:
        """Makes a `run` in another thread fail at once."""
        if (process := self._process) is not None:
            process[0].kill()

    def _exchange(self, attempt: Attempt) -> Outcome:
        if self._process is not None and self._process[0].exited.is_set():
            self.close()
        is_new = self._process is None
        # A process that is stopped or starved uses no CPU time, so its own limit never ends it.
        timeout = self._wall_seconds + _START_SECONDS * is_new
        deadline = monotonic() + timeout
        child, channel = self._process = self._process or self._start_process()
        if is_new:
            channel.wait_for_children(1, lambda: child.exited.is_set() or monotonic() > deadline)
            channel.send(Setup(self._vocabulary))
        channel.send(attempt)
        reply = channel.receive(max(0, deadline - monotonic()))
        if reply is None:
            raise _failure(f"timed out: it gave no answer in {timeout:g} s")
        if isinstance(reply, Exited):
            assert child.process.stderr is not None
            stderr = child.process.stderr.read().decode(errors="replace")
            raise _failure(reply.describe(), stderr.strip().rpartition("\n")[2])
        return reply

    def _start_process(self) -> "tuple[Child, ParentChannel[Outcome | Exited]]":
        # Imported here, so that an `LLM` that gets no grammar never loads zmq.
        from zmq import ZMQError

        from ferrule.distributed.channel import ParentChannel
        from ferrule.distributed.child import Child

        with ExitStack() as stack:
            try:
                channel = ParentChannel[Outcome | Exited](Outcome | Exited)
                stack.callback(channel.close)
                child = Child(f"{__name__}_process", channel, stderr=subprocess.PIPE)
            except (OSError, ZMQError) as error:
                raise _failure("cannot start", str(error)) from error
            stack.callback(child.stop)
            self._finalizer = weakref.finalize(self, stack.pop_all().close)
        return child, channel


def _failure(event: str, cause: str | None = None) -> RequestFailedError:
    detail = f" ({cause:.300})" if cause else ""
    return RequestFailedError(f"the process that compiles grammars {event}{detail}")
