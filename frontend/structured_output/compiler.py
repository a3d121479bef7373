"""Compiles a request's grammar to a matcher for each of its samples, in the engine's process."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from itertools import count
from queue import PriorityQueue

from ferrule.core.errors import InvalidRequestError
from ferrule.core.grammar import Grammar
from ferrule.core.thinking_budget import TokenBytes
from ferrule.frontend.structured_output.compile_check import Attempt, CompileCheck, TooSlowError
from ferrule.frontend.structured_output.matcher import GrammarError, MaskBudget, Matcher, Vocabulary

logger = logging.getLogger(__name__)

_FIRST_ATTEMPT_SECONDS = 0.25
_WALL_SLACK_SECONDS = 10.0
_MAX_WARNINGS = 8


class _CompileQueue:
    """Runs jobs, smallest first, on one thread with its own `CompileCheck` and CPU limit."""

    def __init__(self, check: CompileCheck, cpu_seconds: float) -> None:
        self.check = check
        self.cpu_seconds = cpu_seconds
        self._thread = ThreadPoolExecutor(1, "grammar")
        self._waiting: PriorityQueue[tuple[int, int, Callable[[], None]]] = PriorityQueue()
        self._arrivals = count()

    def submit(self, size: int, job: Callable[[], None]) -> None:
        self._waiting.put((size, next(self._arrivals), job))
        self._thread.submit(lambda: self._waiting.get()[2]())

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        self.check.interrupt()
        self._thread.shutdown()
        self.check.close()


class GrammarCompiler:
    """Compiles grammars that pass the compile check, at once or in the background.

    Use either `compile` or `submit`, from one thread. Both fail with `InvalidRequestError`, or with
    `RequestFailedError` if the grammar is not at fault. The constructor holds the GIL for up to a
    second.
    """

    def __init__(self, vocabulary: Vocabulary | None, cpu_seconds: float) -> None:
        self._unsupported_reason = "the model has no tokenizer"
        self._queues: list[_CompileQueue] = []
        self._token_bytes: TokenBytes | None = None
        # An agent sends the same tools with each turn.
        self._warn_once = lru_cache(1024)(lambda text: logger.warning("%s", text))
        if vocabulary is None:
            return
        try:
            self._tokenizer, self._model_size = vocabulary.load(), vocabulary.model_size
        except GrammarError as error:  # unconstrained requests still work
            self._unsupported_reason = str(error)
            return
        wall_seconds = _WALL_SLACK_SECONDS + 3 * cpu_seconds
        limits = sorted({min(_FIRST_ATTEMPT_SECONDS, cpu_seconds), cpu_seconds})
        self._queues = [_CompileQueue(CompileCheck(vocabulary, wall_seconds), s) for s in limits]

    def compile(self, grammar: Grammar, num_samples: int) -> list[Matcher]:
        """Compiles and waits. The masks get no time budget, since the caller owns the engine."""
        try:
            if not self._queues:
                raise GrammarError(self._unsupported_reason)
            return self._compile_checked(self._queues[-1], grammar, num_samples).copies(num_samples)
        except GrammarError as error:
            raise _refusal(grammar, error) from None

    def submit(self, grammar: Grammar, num_samples: int) -> Future[list[Matcher]]:
        """Compiles in the background, for an engine that clients share. The future is cancellable.

        Each grammar first gets a short attempt. One that needs longer moves to a second queue, so
        that slow grammars do not hold up quick ones.
        """
        future: Future[list[Matcher]] = Future()
        if self._queues:
            self._enqueue(self._queues, grammar, num_samples, future)
        else:
            future.set_exception(_refusal(grammar, self._unsupported_reason))
        return future

    def token_bytes(self) -> TokenBytes:
        """Returns each token's bytes, in which a thinking budget follows the reasoning."""
        if not self._queues:
            field = "thinking_token_budget"
            raise InvalidRequestError(f"{field}: {self._unsupported_reason}", field)
        if self._token_bytes is None:
            decode = self._tokenizer.decode_bytes
            self._token_bytes = TokenBytes([decode([i]) for i in range(self._model_size)])
        return self._token_bytes

    def close(self) -> None:
        for queue in self._queues:
            queue.close()

    def _enqueue(
        self,
        queues: list[_CompileQueue],
        grammar: Grammar,
        num_samples: int,
        future: Future[list[Matcher]],
    ) -> None:
        queue, *later = queues

        # It must not refer to itself: the cycle would keep the matchers until the next collection.
        def attempt() -> None:
            if future.cancelled():
                return
            try:
                matcher = self._compile_checked(queue, grammar, num_samples)
                matchers = matcher.copies(num_samples, MaskBudget(num_samples))
            except Exception as error:
                if later and isinstance(error, TooSlowError):
                    self._enqueue(later, grammar, num_samples, future)
                elif future.set_running_or_notify_cancel():
                    is_refused = isinstance(error, GrammarError)
                    future.set_exception(_refusal(grammar, error) if is_refused else error)
            else:
                if future.set_running_or_notify_cancel():
                    future.set_result(matchers)

        queue.submit(len(grammar.source), attempt)

    def _compile_checked(self, queue: _CompileQueue, grammar: Grammar, num_samples: int) -> Matcher:
        outcome = queue.check.run(Attempt(grammar.source, num_samples, queue.cpu_seconds))
        for warning in outcome.left_out[:_MAX_WARNINGS]:
            self._warn_once(f"{grammar.field}: {warning!r}"[:1000])
        # A matcher cannot cross processes. This repeats work that just passed the check.
        return Matcher.compile(self._tokenizer, outcome.definition, self._model_size)


def _refusal(grammar: Grammar, reason: object) -> InvalidRequestError:
    return InvalidRequestError(f"{grammar.field}: {reason}", grammar.field)
