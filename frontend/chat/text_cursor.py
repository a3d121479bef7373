"""A cursor over text that is still arriving, for parsers that are written as generators.

Each read pauses when the text runs out, so a result does not depend on how the text was cut.
"""

import re
from collections.abc import Callable, Collection, Generator
from typing import TypeVar

_T = TypeVar("_T")
Parsing = Generator[None, None, _T]
Sink = Callable[[str], object]

WHITESPACE = " \t\r\n"
_RUN = re.compile(r"[^<\[]*")  # every marker starts with one of these


class TextCursor:
    """Reads streaming text by character, marker or JSON value. At the end, a read returns ""."""

    def __init__(self, token_markers: Collection[str]) -> None:
        """Starts with no text. `token_markers` count only as their own token, not spelled out."""
        self.offset = 0
        """The number of characters that have been read."""
        self.consumed: list[str] = []
        """The text that was read since the last `collect`."""
        self.end_marker: str | None = None
        """A marker that reads as the end of the text, such as `</think>` for the reasoning."""
        self._token_markers = token_markers
        self._token_offsets: set[int] = set()
        self._text = ""
        self._position = 0
        self._has_ended = False

    def add(self, text: str, marker: str | None) -> None:
        """Appends text. `marker` is set if `text` ends with that marker's token."""
        self._text, self._position = self._text[self._position :] + text, 0
        if marker is not None:
            self._token_offsets.add(self.offset + len(self._text) - len(marker))

    def end(self) -> None:
        self._has_ended = True

    def collect(self) -> str:
        """Returns `consumed` as one string, and empties it."""
        text, self.consumed = "".join(self.consumed), []
        return text

    def peek(self) -> Parsing[str]:
        while self._position == len(self._text) and not self._has_ended:
            yield
        character, end_marker = self._text[self._position : self._position + 1], self.end_marker
        if end_marker and character == end_marker[0] and (yield from self.is_at(end_marker)):
            return ""
        return character

    def is_at(self, marker: str) -> Parsing[bool]:
        is_token = marker in self._token_markers
        while True:
            ahead = self._text[self._position : self._position + len(marker)]
            if ahead and is_token and self.offset not in self._token_offsets:
                return False
            if ahead == marker or self._has_ended or not marker.startswith(ahead):
                return ahead == marker
            yield

    def take(self) -> Parsing[str]:
        character = yield from self.peek()
        return self._consume(character)

    def _take_run(self) -> Parsing[str]:
        """Reads a character, and all that has arrived after it up to where a marker could start."""
        if not (character := (yield from self.take())):
            return ""
        run = _RUN.match(self._text, self._position)
        assert run is not None
        return character + self._consume(run[0])

    def accept(self, marker: str) -> Parsing[bool]:
        """Reads `marker` if it comes next, and returns whether it did."""
        if not (yield from self.peek()) or not (yield from self.is_at(marker)):
            return False
        self._consume(marker)
        return True

    def skip(self, characters: str = WHITESPACE) -> Parsing[None]:
        while (character := (yield from self.peek())) and character in characters:
            self._consume(character)

    def copy_until(self, marker: str | None, sink: Sink) -> Parsing[bool]:
        """Passes `consumed` and all text up to `marker` to `sink`, and returns whether it came.

        The marker itself is left in `consumed`.
        """
        while True:
            sink(self.collect())
            if marker is not None and (yield from self.accept(marker)):
                return True
            if not (yield from self._take_run()):
                return False

    def copy_json_value(self, sink: Sink) -> Parsing[bool]:
        """Passes one JSON value to `sink`, unvalidated, and returns whether it was complete."""
        depth, in_string, is_escaped = 0, False, False
        while character := (yield from self.peek()):
            if in_string:
                in_string = is_escaped or character != '"'
                is_escaped = not is_escaped and character == "\\"
            elif character == "<":  # a closing tag, where the model forgot a brace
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
