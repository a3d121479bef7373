"""Finds a request's stop strings in streaming text, with constant work for each character."""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ferrule.core.sampling import SamplingParams
from ferrule.frontend.tokenizer import Tokenizer


class StopPrefix:
    """A state of an Aho-Corasick automaton: the longest start of a stop string that ends the text.

    `StopPrefix(stops)` is the first state. The others are made when text first reaches them, so
    setting up costs almost nothing, and all choices of a request share them.
    """

    __slots__ = ("_children", "_fallback", "_unbuilt", "length", "match")

    def __init__(
        self, stops: Iterable[str], length: int = 0, fallback: "StopPrefix | None" = None
    ) -> None:
        """Makes the state for the first `length` characters, which all of `stops` share.

        `fallback` is the failure link: the longest shorter prefix that this one ends with.
        """
        self.length = length
        self.match: str | None = None if fallback is None else fallback.match
        """The longest stop string that ends here."""
        self._fallback = fallback
        self._children: dict[str, StopPrefix] = {}
        self._unbuilt: dict[str, list[str]] = {}
        for stop in stops:
            if len(stop) == length:
                self.match = stop
            else:
                self._unbuilt.setdefault(stop[length], []).append(stop)

    def after(self, character: str) -> "StopPrefix":
        """Returns the state that the next character leads to."""
        prefix, parents = self, []
        while (found := prefix._children.get(character)) is None:
            if character in prefix._unbuilt:
                parents.append(prefix)
            if prefix._fallback is None:
                found = prefix
                break
            prefix = prefix._fallback
        for parent in reversed(parents):  # shortest first: each is the fallback of the next
            found = StopPrefix(parent._unbuilt.pop(character), parent.length + 1, found)
            parent._children[character] = found
        return found


class Stops:
    """A request's stops, sorted by where they apply. All of its choices share them.

    A stop that names a special token or one of the reply's `markers` applies to all that the model
    writes. Any other applies to the answer alone, and not to reasoning or tool calls.
    """

    def __init__(
        self,
        params: SamplingParams,
        tokenizer: Tokenizer,
        markers: Sequence[str] = (),
        *,
        has_grammar: bool = False,
    ) -> None:
        self.special_tokens = _special_tokens_in(params.stop, tokenizer)
        """The text of each special token that a stop string names, by id."""
        names = [*markers, *self.special_tokens.values()]
        anywhere = {stop for stop in params.stop if any(name in stop for name in names)}
        in_answer = set(params.stop) - anywhere
        self.anywhere = StopPrefix(anywhere) if anywhere else None
        self.in_answer = StopPrefix(in_answer) if in_answer else None
        # A grammar cannot end inside reasoning or a call, and the engine knows where it can.
        token_ids = params.stop_token_ids if markers and not has_grammar else ()
        self.answer_token_ids = frozenset(i for i in token_ids if _is_text(i, tokenizer))
        """Stop tokens that the frontend applies, since they count only in the answer's text."""


def _special_tokens_in(stops: Sequence[str], tokenizer: Tokenizer) -> dict[int, str]:
    if not stops:
        return {}
    text = "\0".join(stops)
    names = {token_id: tokenizer.token_label(token_id) for token_id in tokenizer.special_ids}
    return {token_id: name for token_id, name in names.items() if name in text}


def _is_text(token_id: int, tokenizer: Tokenizer) -> bool:
    is_added = tokenizer.added_id(tokenizer.token_label(token_id)) is not None
    return not is_added and bool(tokenizer.token_bytes(token_id))


class StopMatcher:
    """Finds stop strings in one choice's text, holding back a suffix that may become one."""

    def __init__(self, start: StopPrefix | None, *, keep_match: bool) -> None:
        self._start = self._prefix = start
        self._keep_match = keep_match
        self._held = ""
        self._may_start = b""  # for each held character

    def add(
        self, piece: str, *, may_stop: bool = True, may_start: bool = True
    ) -> tuple[str, str | None]:
        """Returns the text that is safe to send, and the stop string if `piece` completed one.

        A match counts only if it begins in a piece that was added with `may_start`, and ends in one
        that was added with `may_stop`.
        """
        if (prefix := self._prefix) is None:
            return piece, None
        text, starts = self._held + piece, self._may_start + bytes([may_start]) * len(piece)
        for end, character in enumerate(piece, len(self._held) + 1):
            prefix = prefix.after(character)
            if may_stop and (stop := prefix.match) is not None and starts[end - len(stop)]:
                self.flush()
                return text[: end if self._keep_match else end - len(stop)], stop
        safe = len(text) - prefix.length
        self._prefix, self._held, self._may_start = prefix, text[safe:], starts[safe:]
        return text[:safe], None

    def flush(self) -> str:
        """Returns the text that was held back. No later match can begin in it."""
        held = self._held
        self._prefix, self._held, self._may_start = self._start, "", b""
        return held


class Piece(NamedTuple):
    """The text of one token, on its way through the stop matchers and the parser."""

    text: str
    marker: str | None = None
    """The parser's marker that the token stands for, if any. `text` then ends with it."""
    is_hidden: bool = False
    """Whether it is a special token that stop strings see and clients do not."""
    is_mid_grammar: bool = False
    """Whether the grammar cannot end here, so that no stop string may begin here."""


class PieceMatcher:
    """A `StopMatcher` that passes whole tokens on, so that a parser still knows its markers."""

    def __init__(self, start: StopPrefix | None, *, keep_match: bool) -> None:
        self._matcher = StopMatcher(start, keep_match=False)
        self._keep_match = keep_match
        self._held: deque[Piece] = deque()
        self._num_safe = 0  # characters at the start of `_held`

    def add(self, piece: Piece, *, may_stop: bool) -> tuple[list[Piece], str | None]:
        """Returns the visible pieces that are safe to send, and any stop string just completed."""
        self._held.append(piece)
        safe, stop = self._matcher.add(piece.text, may_stop=may_stop)
        self._num_safe += len(safe)
        pieces = [
            each for each in self._pop_safe(split_last=stop is not None) if not each.is_hidden
        ]
        if stop is not None:
            if self._keep_match:
                self._num_safe = len(stop)
                pieces += self._pop_safe(split_last=True)
            self._held.clear()
        return pieces, stop

    def flush(self) -> list[Piece]:
        return [piece for piece in self._held if not piece.is_hidden]

    def _pop_safe(self, *, split_last: bool) -> list[Piece]:
        """Pops the held tokens that no stop string can include; with `split_last`, part of one."""
        held, pieces = self._held, []
        while held and len(held[0].text) <= self._num_safe:
            pieces.append(held.popleft())
            self._num_safe -= len(pieces[-1].text)
        if split_last and (length := self._num_safe):
            cut = held[0]._replace(marker=None)
            pieces.append(cut._replace(text=cut.text[:length]))
            held[0], self._num_safe = cut._replace(text=cut.text[length:]), 0
        return pieces
