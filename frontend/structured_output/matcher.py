"""Wraps llguidance's matcher as a `Constraint`, which gives the tokens allowed at each step."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

_LIMITS = LLParserLimits(verbose_errors=False)
# Positions are those of the grammar that Ferrule wrote, which the user has never seen.
_NOISE = re.compile(r"^at \d+\(\d+\): |\n *\d+ \| .*|\n<(backtrace|non-verbose/)>.*", re.DOTALL)
_REWORDINGS = {
    r"regex parse error:.*\nerror: ": "regex parse error: ",  # it quotes the whole regex
    r"NoExtensionBias": "no text can satisfy it",
    r"oneOf constraints are not.*": "oneOf cannot be enforced: its alternatives may overlap",
}

_STEP_SECONDS, _MIN_MASK_SECONDS, _MAX_MASK_SECONDS = 0.25, 0.002, 0.05
_RESERVE_SECONDS = 1.0


class GrammarError(Exception):
    """A grammar cannot be compiled, or cannot be followed any further."""


@dataclass(frozen=True, slots=True)
class Vocabulary:
    """A model's tokenizer and EOS tokens, as plain data that can be sent to another process."""

    tokenizer_json: str
    tokenizer_size: int
    model_size: int
    """The model's `vocab_size`, which may differ from the tokenizer's."""
    eos_token_ids: tuple[int, ...]

    def load(self) -> LLTokenizer:
        """Builds llguidance's tokenizer, which holds the GIL for up to a second."""
        if not self.eos_token_ids:
            raise GrammarError("the model has no end token to finish constrained output with")
        try:
            size = max(self.tokenizer_size, self.model_size)
            return LLTokenizer(self.tokenizer_json, size, list(self.eos_token_ids))
        except ValueError as error:
            raise GrammarError(f"llguidance cannot use this tokenizer ({error!s:.200})") from None


class MaskBudget:
    """Limits the CPU time of one request's token masks, during which all other requests wait.

    Each mask adds an allowance to a reserve, and takes the time that it used from it.
    """

    def __init__(self, num_samples: int) -> None:
        per_sample = _STEP_SECONDS / num_samples
        self._allowance = min(max(per_sample, _MIN_MASK_SECONDS), _MAX_MASK_SECONDS)
        self._reserve = _RESERVE_SECONDS

    @contextmanager
    def charge(self) -> Iterator[None]:
        """Times the block. Raises `GrammarError` first if earlier masks used up the reserve."""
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
    """Follows one sample through its grammar.

    llguidance's own matcher never raises, and after an error allows only EOS. This one raises
    `GrammarError`.
    """

    def __init__(
        self, matcher: LLMatcher, model_size: int, mask: bytes, budget: MaskBudget | None = None
    ) -> None:
        self._matcher = matcher
        self._model_size = model_size
        self._mask = mask
        self._budget = budget

    @classmethod
    def compile(cls, tokenizer: LLTokenizer, definition: str, model_size: int) -> "Matcher":
        """Compiles a translated grammar, releasing the GIL once its JSON is parsed."""
        matcher = LLMatcher(tokenizer, definition, log_level=0, limits=_LIMITS)
        return cls(matcher, model_size, _next_mask(matcher, model_size))

    def copies(self, count: int, budget: MaskBudget | None = None) -> list["Matcher"]:
        """Returns independent copies of this matcher, which share one `budget`."""
        return [
            Matcher(self._matcher.deep_copy(), self._model_size, self._mask, budget)
            for _ in range(count)
        ]

    def allowed_tokens(self) -> bytes:
        return self._mask

    def advance(self, token_id: int) -> None:
        # Once the grammar is complete only end tokens come, again and again under `ignore_eos`.
        if not self._matcher.is_stopped():
            with self._budget.charge() if self._budget else nullcontext():
                self._matcher.consume_token(token_id)
                self._mask = _next_mask(self._matcher, self._model_size)


def explain(error: str) -> str:
    """Shortens llguidance's error message to one line for a user."""
    error = _NOISE.sub("", error)
    for pattern, words in _REWORDINGS.items():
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
    """Whether the mask allows one of the model's tokens. Comparing bytes beats one big integer."""
    whole, bits = divmod(model_size, 8)
    return not mask.startswith(bytes(whole)) or bool(bits and mask[whole] % (1 << bits))
