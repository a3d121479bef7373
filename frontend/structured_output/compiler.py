"""Turns a request's grammar into a constraint for each of its samples, in the engine's process."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from itertools import count as counter
from queue import PriorityQueue

from ferrule.core.errors import InvalidRequestError
from ferrule.core.grammar import Grammar
from ferrule.frontend.structured_output.compile_check import Attempt, CompileCheck, TooSlowError
from ferrule.frontend.structured_output.matcher import GrammarError, MaskBudget, Matcher, Vocabulary

logger = logging.getLogger(__name__)

_QUICK_SECONDS = 0.25
_WALL_SLACK_SECONDS = 10.0
_MOST_WARNINGS = 8


class _Lane:
    """A thread with a `CompileCheck` of its own. It takes the smallest waiting job first."""

    def __init__(self, trial: CompileCheck, cpu_seconds: float) -> None:
        self.trial = trial
        self.cpu_seconds = cpu_seconds
        self._thread = ThreadPoolExecutor(1, "grammar")
        self._waiting: PriorityQueue[tuple[int, int, Callable[[], None]]] = PriorityQueue()
        self._arrivals = counter()

    def submit(self, size: int, job: Callable[[], None]) -> None:
        self._waiting.put((size, next(self._arrivals), job))
        self._thread.submit(lambda: self._waiting.get()[2]())

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        self.trial.interrupt()
        self._thread.shutdown()
        self.trial.close()


class GrammarCompiler:
    """Use `compile` or `submit`, from one thread. Making one holds the GIL for up to a second.

    Both fail with `InvalidRequestError`, or `RequestFailedError` if the grammar is not at fault.
    """

    def __init__(self, vocabulary: Vocabulary | None, cpu_seconds: float) -> None:
        self._why_not = "the model has no tokenizer"
        self._lanes: list[_Lane] = []
        # An agent sends the same tools with each turn.
        self._warn_once = lru_cache(1024)(lambda text: logger.warning("%s", text))
        if vocabulary is None:
            return
        try:
            self._tokenizer, self._model_size = vocabulary.load(), vocabulary.model_size
        except GrammarError as error:  # unconstrained requests still work
            self._why_not = str(error)
            return
        wall_seconds = _WALL_SLACK_SECONDS + 3 * cpu_seconds
        limits = sorted({min(_QUICK_SECONDS, cpu_seconds), cpu_seconds})
        self._lanes = [_Lane(CompileCheck(vocabulary, wall_seconds), limit) for limit in limits]

    def compile(self, grammar: Grammar, count: int) -> list[Matcher]:
        """For a caller that has the engine to itself, so its masks may take any time."""
        try:
            if not self._lanes:
                raise GrammarError(self._why_not)
            return self._first_matcher(self._lanes[-1], grammar, count).copies(count)
        except GrammarError as error:
            raise _refusal(grammar, error) from None

    def submit(self, grammar: Grammar, count: int) -> Future[list[Matcher]]:
        """Compiles in the background, for an engine that clients share. It can be cancelled.

        Each grammar first gets a short turn. One that needs more waits among its like, so that slow
        grammars do not hold up quick ones.
        """
        future: Future[list[Matcher]] = Future()
        if self._lanes:
            self._queue(self._lanes, grammar, count, future)
        else:
            future.set_exception(_refusal(grammar, self._why_not))
        return future

    def close(self) -> None:
        for lane in self._lanes:
            lane.close()

    def _queue(
        self, lanes: list[_Lane], grammar: Grammar, count: int, future: Future[list[Matcher]]
    ) -> None:
        lane, *later = lanes

        # It must not name itself: that cycle would keep the matchers until the next collection.
        def take_turn() -> None:
            if future.cancelled():
                return
            try:
                first = self._first_matcher(lane, grammar, count)
                matchers = first.copies(count, MaskBudget(count))
            except Exception as error:
                if later and isinstance(error, TooSlowError):
                    self._queue(later, grammar, count, future)
                elif future.set_running_or_notify_cancel():
                    is_refused = isinstance(error, GrammarError)
                    future.set_exception(_refusal(grammar, error) if is_refused else error)
            else:
                if future.set_running_or_notify_cancel():
                    future.set_result(matchers)

        lane.submit(len(grammar.source), take_turn)

    def _first_matcher(self, lane: _Lane, grammar: Grammar, count: int) -> Matcher:
        outcome = lane.trial.run(Attempt(grammar.source, count, lane.cpu_seconds))
        for sentence in outcome.left_out[:_MOST_WARNINGS]:
            self._warn_once(f"{grammar.field}: {sentence!r}"[:1000])
        # A matcher cannot cross processes. This repeats only work that just kept to the limits.
        return Matcher.compile(self._tokenizer, outcome.definition, self._model_size)


def _refusal(grammar: Grammar, reason: object) -> InvalidRequestError:
    return InvalidRequestError(f"{grammar.field}: {reason}", grammar.field)
