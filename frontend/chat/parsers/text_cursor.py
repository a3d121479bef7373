"""A cursor over text that is still arriving, for parsers that are written as generators.

Each read pauses when the text runs out, so a result does not depend on how the text was cut.
"""

import re
from collections.abc import Callable, Collection, Generator, Iterable, Sequence
from functools import cache
from typing import TypeVar

from ferrule.core.tool_format import is_placeholder, words_of
from ferrule.frontend.chat.request import MAX_NAME_LENGTH

_T = TypeVar("_T")
Parsing = Generator[None, None, _T]
Sink = Callable[[str], object]

WHITESPACE = " \t\r\n"
NOT_IN_NAMES = '<[{("\n'

_NOT_IN_KEYS = "<\n"


class TextCursor:
    """Reads streaming text by character, marker or JSON value. At the end, a read returns ""."""

    def __init__(self, strict_markers: Iterable[str] = (), tokens: Collection[str] = ()) -> None:
        """Starts with no text. A strict marker that holds one of `tokens` cannot be spelled out."""
        self.offset = 0
        """The number of characters that have been read."""
        self.consumed: list[str] = []
        """The text that was read since the last `collect`."""
        self.end_marker: str | None = None
        """A marker that reads as the end of the text, such as `</think>` for the reasoning."""
        self.is_cut = False
        """Whether the text has ended at a limit, and not where the model ended it."""
        self._token_places = {
            marker: min(places)
            for marker in strict_markers
            if (places := [marker.index(token) for token in tokens if token in marker])
        }
        self._token_offsets: set[int] = set()
        self._text = ""
        self._position = 0
        self._has_ended = False

    def add(self, text: str, token: str | None) -> None:
        """Appends text. `token` is set if `text` ends with that token of a marker."""
        self._text, self._position = self._text[self._position :] + text, 0
        if token is not None:
            self._token_offsets.add(self.offset + len(self._text) - len(token))

    def end(self, *, is_cut: bool = False) -> None:
        self._has_ended, self.is_cut = True, is_cut

    def collect(self) -> str:
        """Returns `consumed` as one string, and empties it."""
        text, self.consumed = "".join(self.consumed), []
        return text

    def mark(self) -> int:
        """Returns this place for `rewind`. It is valid until the next `collect`."""
        return len(self.consumed)

    def rewind(self, mark: int) -> None:
        text = "".join(self.consumed[mark:])
        del self.consumed[mark:]
        self.offset -= len(text)
        if len(text) <= self._position:
            self._position -= len(text)
        else:
            self._text, self._position = text + self._text[self._position :], 0

    def look_ahead(self, parsing: Parsing[_T]) -> Parsing[_T]:
        """Returns what `parsing` finds, and leaves the text unread."""
        mark = self.mark()
        found = yield from parsing
        self.rewind(mark)
        return found

    def peek(self) -> Parsing[str]:
        while self._position == len(self._text) and not self._has_ended:
            yield
        character, end_marker = self._text[self._position : self._position + 1], self.end_marker
        if end_marker and character == end_marker[0] and (yield from self.is_at(end_marker)):
            return ""
        return character

    def is_at(self, marker: str, *, or_ends_in: bool = False) -> Parsing[bool]:
        """Whether `marker` comes next. With `or_ends_in`, the text may also end inside it."""
        place = self._token_places.get(marker)
        while True:
            ahead = self._text[self._position : self._position + len(marker)]
            has_token = place is None or self.offset + place in self._token_offsets
            if not marker.startswith(ahead) or (not has_token and len(ahead) > (place or 0)):
                return False
            if ahead == marker or self._has_ended:
                return ahead == marker or or_ends_in
            yield

    def first_at(self, markers: Iterable[str], *, or_ends_in: bool = False) -> Parsing[str | None]:
        """Returns the first of `markers` that comes next, without reading it."""
        for marker in markers:
            if (yield from self.is_at(marker, or_ends_in=or_ends_in)):
                return marker
        return None

    def take(self) -> Parsing[str]:
        character = yield from self.peek()
        return self._consume(character)

    def take_run(self, markers: Iterable[str]) -> Parsing[str]:
        """Reads a character, and all that has arrived after it up to where a marker could start."""
        if not (character := (yield from self.take())):
            return ""
        run = _run_until((*markers, self.end_marker or "<")).match(self._text, self._position)
        assert run is not None
        return character + self._consume(run[0])

    def take_word(self, forbidden: str, markers: Sequence[str] = ()) -> Parsing[str]:
        """Reads up to a forbidden character or a marker. A word that is too long reads as ""."""
        word = ""
        while (character := (yield from self.peek())) and character not in forbidden:
            if (yield from self.first_at(markers)):
                break
            if len(word) > MAX_NAME_LENGTH:
                return ""
            word += self._consume(character)
        return word.strip(WHITESPACE)

    def accept(self, marker: str) -> Parsing[bool]:
        """Reads `marker` if it comes next, and returns whether it did."""
        if not (yield from self.peek()) or not (yield from self.is_at(marker)):
            return False
        self._consume(marker)
        return True

    def match(self, pattern: str) -> Parsing[dict[str, str] | None]:
        """Reads a format's pattern and returns its placeholders' texts, or reads nothing."""
        mark, words, found = self.mark(), words_of(pattern), {}
        for index, word in enumerate(words):
            yield from self.skip()
            if is_placeholder(word):
                forbidden = _NOT_IN_KEYS if word == "{key}" else NOT_IN_NAMES
                text = yield from self.take_word(forbidden, words[index + 1 : index + 2])
                found[word[1:-1]] = text
            if not (text if is_placeholder(word) else (yield from self.accept(word))):
                self.rewind(mark)
                return None
        return found

    def skip(self, characters: str = WHITESPACE) -> Parsing[None]:
        while (character := (yield from self.peek())) and character in characters:
            self._consume(character)

    def copy_until(self, markers: Sequence[str], sink: Sink) -> Parsing[str | None]:
        """Passes `consumed` and all text up to one of `markers` to `sink`.

        Returns that marker, still unread, or None at the end of the text.
        """
        while True:
            sink(self.collect())
            if not (yield from self.peek()):
                return None
            if marker := (yield from self.first_at(markers)):
                return marker
            yield from self.take_run(markers)

    def copy_json_value(self, sink: Sink) -> Parsing[bool]:
        """Passes one JSON value to `sink`, unvalidated, and returns whether it was complete."""
        depth, in_string, is_escaped = 0, False, False
        while character := (yield from self.peek()):
            if in_string:
                in_string = is_escaped or character != '"'
                is_escaped = not is_escaped and character == "\\"
            elif character in "<`":  # a closing tag or fence, where the model forgot a brace
                return False
            elif depth == 0 and character in ",}]":
                return True
            else:
                in_string = character == '"'
                depth += (character in "{[") - (character in "}]")
            sink(self._consume(character))
            if depth == 0 and not in_string and character in '"}]':
                return True
        return False

    def json_value(self) -> Parsing[str | None]:
        """Reads one JSON value's text, or returns None if it was cut short."""
        pieces: list[str] = []
        is_complete = yield from self.copy_json_value(pieces.append)
        return "".join(pieces) if is_complete else None

    def _consume(self, text: str) -> str:
        self._position += len(text)
        self.offset += len(text)
        self.consumed.append(text)
        return text


class TrimmedSink:
    """Passes text on, but holds whitespace back until more text follows it."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._space: list[str] = []

    def __call__(self, text: str) -> None:
        if words := text.rstrip(WHITESPACE):
            self._sink("".join(self._space) + words)
            self._space.clear()
        self._space.append(text[len(words) :])


@cache
def _run_until(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile(f"[^{re.escape(''.join(marker[0] for marker in markers))}]*")
