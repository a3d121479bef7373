"""The process behind a `CompileCheck`, which loads the vocabulary once and forks for each grammar.

Only the fork reads the grammar, with limits on its CPU time, memory and stack. Losing it costs the
next grammar nothing.
"""

import os
import resource
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
from llguidance import LLTokenizer

from ferrule.distributed.channel import ChildChannel
from ferrule.distributed.child import connect_to_parent, die_with_parent
from ferrule.distributed.codec import decoder, encodable, encode
from ferrule.frontend.structured_output.compile_check import Attempt, Outcome, Setup
from ferrule.frontend.structured_output.matcher import GrammarError, Matcher
from ferrule.frontend.structured_output.translate import translate

_MEMORY_BYTES = 2**30
_STACK_BYTES = 2**20  # at most half of what a thread gets by default, so that a pass has a margin


def main() -> None:
    parent = connect_to_parent(Setup | Attempt)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    ThreadPoolExecutor(1).submit(_serve, parent).result()  # a fork runs on this thread's stack


def _serve(parent: ChildChannel[Setup | Attempt]) -> None:
    setup = parent.receive()
    assert isinstance(setup, Setup)
    vocabulary, pid, decode_outcome = setup.vocabulary, os.getpid(), decoder(Outcome)
    tokenizer = vocabulary.load()
    with suppress(GrammarError):  # llguidance sets itself up on first use, which forks inherit
        Matcher.compile(tokenizer, 'start: /./ %json {"format": "date"}', vocabulary.model_size)
    while isinstance(attempt := parent.receive(), Attempt):
        reading, writing = os.pipe()  # a fork cannot use its parent's ZeroMQ sockets
        if (fork := os.fork()) == 0:
            try:
                os.close(reading)
                die_with_parent(pid)
                _confine(attempt.cpu_seconds)
                with open(writing, "wb") as file:
                    file.write(encode(_compile(attempt, tokenizer, vocabulary.model_size)))
                os._exit(0)
            finally:
                os._exit(1)
        os.close(writing)
        with open(reading, "rb") as pipe:
            answer = pipe.read()
        status = os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])
        parent.send(Outcome(exit_status=status) if status else decode_outcome(answer))


def _confine(cpu_seconds: float) -> None:
    """Silences this fork, and limits its CPU time and memory."""
    # The pipe of stderr must close with the parent, and a panic may quote the grammar.
    null = os.open(os.devnull, os.O_RDWR)
    for stream in range(3):
        os.dup2(null, stream)
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # with no handler, it kills
    limit = psutil.Process().memory_info().vms + _MEMORY_BYTES
    with suppress(ValueError):  # the hard limit is lower already
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def _compile(attempt: Attempt, tokenizer: LLTokenizer, model_size: int) -> Outcome:
    def try_compiling(definition: str) -> None:
        Matcher.compile(tokenizer, definition, model_size).copies(attempt.count)

    try:
        return Outcome(*translate(attempt.source, try_compiling))
    except (GrammarError, UnicodeError) as error:
        return Outcome(refusal=encodable(error))
    except (MemoryError, RecursionError):
        os.abort()  # as llguidance does
    except Exception as error:
        return Outcome(refusal=ascii(error), exit_status=1)


if __name__ == "__main__":
    main()
