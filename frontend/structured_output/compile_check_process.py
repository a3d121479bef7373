"""The process behind a `CompileCheck`. It loads the vocabulary once, and forks for each grammar.

Only the fork reads the grammar, with limits on its CPU time, memory and stack. Losing it costs the
next grammar nothing.
"""

import os
import resource
import signal
import sys
import threading
from contextlib import suppress
from typing import NoReturn

import msgspec
import psutil
from llguidance import LLTokenizer

from ferrule.frontend.structured_output.compile_check import Attempt, Outcome
from ferrule.frontend.structured_output.matcher import GrammarError, Matcher, Vocabulary
from ferrule.frontend.structured_output.translate import translate

_MEMORY_BYTES = 2**30
_STACK_BYTES = 2**20  # at most half of what a thread gets by default, so that a pass has a margin


def _serve_until_the_parent_is_gone() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # sent to a whole job, which then drains
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    vocabulary = msgspec.json.decode(sys.stdin.buffer.readline(), type=Vocabulary)
    tokenizer = vocabulary.load()
    with suppress(GrammarError):  # llguidance sets itself up on first use, which forks inherit
        Matcher.compile(tokenizer, 'start: /./ %json {"format": "date"}', vocabulary.model_size)
    for line in sys.stdin.buffer:
        reading, writing = os.pipe()
        if (fork := os.fork()) == 0:
            os.close(reading)
            _answer_and_exit(line, tokenizer, vocabulary.model_size, writing)
        os.close(writing)
        with open(reading, "rb") as pipe:
            answer = pipe.read()
        if status := os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1]):
            answer = msgspec.json.encode(Outcome(exit_status=status))
        sys.stdout.buffer.write(answer + b"\n")
        sys.stdout.buffer.flush()


def _answer_and_exit(line: bytes, tokenizer: LLTokenizer, model_size: int, pipe: int) -> NoReturn:
    def answer() -> None:
        outcome = _outcome(attempt, tokenizer, model_size)
        with open(pipe, "wb") as file:
            file.write(msgspec.json.encode(outcome))
        os._exit(0)

    try:
        null = os.open(os.devnull, os.O_RDWR)
        # The pipes must close with the parent, and a panic may quote the grammar.
        for stream in range(3):
            os.dup2(null, stream)
        attempt = msgspec.json.decode(line, type=Attempt)
        signal.setitimer(signal.ITIMER_PROF, attempt.cpu_seconds)  # with no handler, it kills
        most = psutil.Process().memory_info().vms + _MEMORY_BYTES
        with suppress(ValueError):  # the hard limit is lower already
            resource.setrlimit(resource.RLIMIT_AS, (most, most))
        thread = threading.Thread(target=answer)
        thread.start()
        thread.join()
    finally:
        os._exit(1)


def _outcome(attempt: Attempt, tokenizer: LLTokenizer, model_size: int) -> Outcome:
    def try_compiling(definition: str) -> None:
        Matcher.compile(tokenizer, definition, model_size).copies(attempt.count)

    try:
        return Outcome(*translate(attempt.source, try_compiling))
    except (GrammarError, UnicodeError) as error:
        return Outcome(refusal=str(error).encode(errors="replace").decode())
    except (MemoryError, RecursionError):
        os.abort()  # as llguidance does
    except Exception as error:
        return Outcome(refusal=ascii(error), exit_status=1)


if __name__ == "__main__":
    _serve_until_the_parent_is_gone()
