"""The thinking budget, which makes a request end its reasoning after a number of tokens.

The engine follows the reasoning in the sampled tokens, and forces its ending with the masks that
grammars use. Until the budget is one token away, the request needs no mask.
"""

from codecs import utf_8_decode
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

Marker = tuple[int | str, ...]
"""What opens or closes reasoning: ids of tokens that count only as themselves, and plain text."""

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
_MAX_UNFINISHED_BYTES = 3


@dataclass(frozen=True, slots=True)
class ThinkingBudget:
    """A limit on a request's reasoning, with the markers of its model's format."""

    num_tokens: int
    start: Marker
    ends: tuple[Marker, ...]
    ending: tuple[int, ...]
    """The tokens to force once the budget is spent. They hold one of `ends`."""
    is_begun: bool = False
    """Whether the prompt has opened the reasoning."""
    may_resume: bool = False
    """Whether reasoning may start anywhere, and not only as the output does. Spans add up."""
    restart_id: int | None = None
    """The token that would start to reason again straight after `ending`, and is banned there."""


class TokenBytes:
    """The bytes that each of a model's tokens adds to a text."""

    def __init__(self, by_id: Sequence[bytes]) -> None:
        self.by_id = by_id
        self._continuations = [
            token_id
            for token_id, piece in enumerate(by_id)
            if piece and not piece.lstrip(_CONTINUATION_BYTES)
        ]

    def continuing(self, text: bytes) -> list[int]:
        """Returns the tokens that go on with `text`'s unfinished character, and add no other."""
        tail = text[-_MAX_UNFINISHED_BYTES:]
        if not (unfinished := tail[utf_8_decode(tail, "ignore", False)[1] :]):
            return []
        return [i for i in self._continuations if _starts_utf8(unfinished + self.by_id[i])]


class ThinkingTracker:
    """Counts one sequence's reasoning tokens, and gives the masks that end its reasoning."""

    def __init__(self, budget: ThinkingBudget, token_bytes: TokenBytes) -> None:
        self._budget = budget
        self._token_bytes = token_bytes
        self._start = _encode(budget.start)
        self._ends = list(map(_encode, budget.ends))
        parts = (part for marker in (budget.start, *budget.ends) for part in marker)
        self._marker_bytes = {part: _encode([part]) for part in parts if isinstance(part, int)}
        self._tail_length = max(_MAX_UNFINISHED_BYTES, len(self._start), *map(len, self._ends))
        self._tail = b""  # enough of the latest text to hold a marker
        self._num_left = budget.num_tokens
        self._is_reasoning = budget.is_begun
        self._may_start = budget.may_resume or not budget.is_begun
        self._ending: deque[int] = deque()  # the tokens that are yet to be forced
        self._allowed = 0  # a bit for each token that may come next, or 0 if it is left free
        self._was_masked = False
        self._plan_next_token(has_just_ended=False)

    @property
    def may_mask(self) -> bool:
        """Whether the next token needs a mask, or the one after it may.

        A step can be planned while the token before it is still on the device.
        """
        if self._allowed or self._was_masked:
            return True
        return self._num_left <= 1 if self._is_reasoning else self._may_start and not self._num_left

    def allowed_tokens(self, grammar_mask: bytes | None) -> bytes | None:
        """Returns the next token's mask, within the grammar's. None leaves the token free."""
        # A slot keeps its last mask, so the token after a forced one needs a mask that allows all.
        if not self._allowed and (grammar_mask or not self._was_masked):
            return grammar_mask
        vocab_size = len(self._token_bytes.by_id)
        possible = (1 << vocab_size) - 1
        if grammar_mask:
            possible &= int.from_bytes(grammar_mask, "little")
        return (possible & self._allowed or possible).to_bytes(-(-vocab_size // 8), "little")

    def accept_token(self, token_id: int) -> None:
        self._was_masked = bool(self._allowed)
        has_just_ended = len(self._ending) == 1
        if self._ending and self._ending.popleft() != token_id:
            self._ending.clear()  # the grammar goes another way
        if self._is_reasoning or self._may_start:
            self._read(self._bytes_of(token_id))
        self._plan_next_token(has_just_ended=has_just_ended)

    def _bytes_of(self, token_id: int) -> bytes:
        return self._marker_bytes.get(token_id) or self._token_bytes.by_id[token_id]

    def _read(self, piece: bytes) -> None:
        text = self._tail + piece
        if self._is_reasoning:
            self._num_left = max(0, self._num_left - 1)
            for end in self._ends:
                if end in text:
                    self._is_reasoning, text = False, text.partition(end)[2]
                    break
        elif self._budget.may_resume:
            self._is_reasoning = self._start in text
        else:
            text = text.lstrip()
            self._is_reasoning = text.startswith(self._start)
            self._may_start = self._start.startswith(text) and not self._is_reasoning
        self._tail = text[-self._tail_length :]

    def _plan_next_token(self, *, has_just_ended: bool) -> None:
        self._allowed = 0
        if self._is_reasoning and not self._num_left and not self._ending:
            self._allowed = sum(1 << i for i in self._token_bytes.continuing(self._tail))
            if not self._allowed:
                self._ending.extend(self._unwritten_ending())
        if self._ending:
            self._allowed = 1 << self._ending[0]
        elif has_just_ended and not self._is_reasoning and self._budget.restart_id is not None:
            self._allowed = ~(1 << self._budget.restart_id)

    def _unwritten_ending(self) -> tuple[int, ...]:
        """Returns the ending, less its first tokens if the model has just written them itself."""
        ending = self._budget.ending
        for count in range(len(ending) - 1, 0, -1):
            if self._tail.endswith(b"".join(map(self._bytes_of, ending[:count]))):
                return ending[count:]
        return ending


def _encode(marker: Iterable[int | str]) -> bytes:
    """Returns a marker as bytes. A token's id stands between bytes that no UTF-8 text has."""
    return b"".join(b"\xff%d\xfe" % p if isinstance(p, int) else p.encode() for p in marker)


def _starts_utf8(text: bytes) -> bool:
    try:
        utf_8_decode(text, "strict", False)
    except UnicodeDecodeError:
        return False
    return True
