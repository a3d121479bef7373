"""llguidance's matcher as a `Constraint`. Its own methods never raise: they allow only EOS."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

_LIMITS = LLParserLimits(verbose_errors=False)
# Positions are those of the grammar that Ferrule wrote, which the user has never seen.
_NOISE = re.compile(r"^at \d+\(\d+\): |\n *\d+ \| .*|\n<(backtrace|non-verbose/)>.*", re.DOTALL)
_PLAIN_WORDS = {
    r"regex parse error:.*\nerror: ": "regex parse error: ",  # it quotes the whole regex
    r"NoExtensionBias": "no text can satisfy it",
    r"oneOf constraints are not.*": "oneOf cannot be enforced: its alternatives may overlap",
}

_STEP_SECONDS, _FEWEST_MASK_SECONDS, _MOST_MASK_SECONDS = 0.25, 0.002, 0.05
_RESERVE_SECONDS = 1.0


class GrammarError(Exception):
    """A grammar cannot be compiled, or cannot be followed any further."""


@dataclass(frozen=True, slots=True)
class Vocabulary:
    """What llguidance needs to know of a model."""

    tokenizer_json: str
    tokenizer_size: int
    model_size: int
    eos_token_ids: tuple[int, ...]

    def load(self) -> LLTokenizer:
        """Holds the GIL for up to a second."""
        if not self.eos_token_ids:
            raise GrammarError("the model has no end token to finish constrained output with")
        try:
            size = max(self.tokenizer_size, self.model_size)
            return LLTokenizer(self.tokenizer_json, size, list(self.eos_token_ids))
        except ValueError as error:
            raise GrammarError(f"llguidance cannot use this tokenizer ({error!s:.200})") from None


class MaskBudget:
    """The CPU time that the masks of one request's samples may take. Every other request waits.

    Each mask earns its share of a step's allowance. A reserve pays for the odd slow one.
    """

    def __init__(self, count: int) -> None:
        self._allowance = min(max(_STEP_SECONDS / count, _FEWEST_MASK_SECONDS), _MOST_MASK_SECONDS)
        self._reserve = _RESERVE_SECONDS

    @contextmanager
    def charging(self) -> Iterator[None]:
        """Raises `GrammarError` in place of the block, if the masks before it overdrew."""
        if self._reserve < 0:
            raise GrammarError(
                f"its token masks keep taking more than {self._allowance * 1000:.0f} ms each; "
                "simplify it, or ask for fewer samples"
            )
        start = time.thread_time()
        try:
            yield
        finally:
            spent = time.thread_time() - start
            self._reserve = min(self._reserve + self._allowance - spent, _RESERVE_SECONDS)


class Matcher:
    def __init__(
        self, matcher: LLMatcher, model_size: int, mask: bytes, budget: MaskBudget | None = None
    ) -> None:
        self._matcher = matcher
        self._model_size = model_size
        self._mask = mask
        self._budget = budget

    @classmethod
    def compile(cls, tokenizer: LLTokenizer, definition: str, model_size: int) -> "Matcher":
        """Lets go of the GIL, once the definition's JSON is read."""
        matcher = LLMatcher(tokenizer, definition, log_level=0, limits=_LIMITS)
        return cls(matcher, model_size, _next_mask(matcher, model_size))

    def copies(self, count: int, budget: MaskBudget | None = None) -> list["Matcher"]:
        """They share the budget."""
        return [
            Matcher(self._matcher.deep_copy(), self._model_size, self._mask, budget)
            for _ in range(count)
        ]

    def allowed_tokens(self) -> bytes:
        return self._mask

    def advance(self, token_id: int) -> None:
        # Once the grammar is complete only end tokens come, again and again under `ignore_eos`.
        if not self._matcher.is_stopped():
            with self._budget.charging() if self._budget else nullcontext():
                self._matcher.consume_token(token_id)
                self._mask = _next_mask(self._matcher, self._model_size)


def explain(error: str) -> str:
    """llguidance's message, as one short line for a user."""
    error = _NOISE.sub("", error)
    for pattern, words in _PLAIN_WORDS.items():
        error = re.sub(pattern, words, error, flags=re.DOTALL)
    return " ".join(error.split())[:300]


def _next_mask(matcher: LLMatcher, model_size: int) -> bytes:
    mask = matcher.compute_bitmask()
    if matcher.is_error():
        raise GrammarError(explain(matcher.get_error()))
    if not _allows_any(mask, model_size):
        raise GrammarError("it allows only tokens that the model does not have")
    return mask


def _allows_any(mask: bytes, model_size: int) -> bool:
    """Compares bytes: as one Python integer, a mask costs more to test than to compute."""
    whole, bits = divmod(model_size, 8)
    return not mask.startswith(bytes(whole)) or bool(bits and mask[whole] % (1 << bits))
