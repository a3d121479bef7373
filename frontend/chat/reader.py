"""A cursor over text that is still arriving, for parsers that are written as generators.

Each read pauses when the text runs out, so a result does not depend on how the text was cut.
"""

import re
from collections.abc import Callable, Collection, Generator
from typing import TypeVar

_T = TypeVar("_T")
Reading = Generator[None, None, _T]
Sink = Callable[[str], object]

SPACE = " \t\r\n"
_RUN = re.compile(r"[^<\[]*")  # every marker starts with one of these


class Reader:
    """Reading gives "" once the text has ended."""

    def __init__(self, tokens: Collection[str]) -> None:
        """`tokens` are the markers that count only as their own token, and not if spelled out."""
        self.offset = 0
        """How many characters have been read."""
        self.taken: list[str] = []
        """All that was read since the last `collect`."""
        self.fence: str | None = None
        """A marker at which the text seems to end."""
        self._tokens = tokens
        self._token_offsets: set[int] = set()
        self._text = ""
        self._at = 0
        self._has_ended = False

    def add(self, text: str, marker: str | None) -> None:
        """`marker` says that `text` ends with that token."""
        self._text, self._at = self._text[self._at :] + text, 0
        if marker is not None:
            self._token_offsets.add(self.offset + len(self._text) - len(marker))

    def end(self) -> None:
        self._has_ended = True

    def collect(self) -> str:
        text, self.taken = "".join(self.taken), []
        return text

    def peek(self) -> Reading[str]:
        while self._at == len(self._text) and not self._has_ended:
            yield
        character, fence = self._text[self._at : self._at + 1], self.fence
        if fence and character == fence[0] and (yield from self.is_at(fence)):
            return ""
        return character

    def is_at(self, marker: str) -> Reading[bool]:
        is_token = marker in self._tokens
        while True:
            ahead = self._text[self._at : self._at + len(marker)]
            if ahead and is_token and self.offset not in self._token_offsets:
                return False
            if ahead == marker or self._has_ended or not marker.startswith(ahead):
                return ahead == marker
            yield

    def take(self) -> Reading[str]:
        character = yield from self.peek()
        return self._pass(character)

    def take_run(self) -> Reading[str]:
        """A character, and all that has arrived after it up to where a marker could start."""
        if not (character := (yield from self.take())):
            return ""
        run = _RUN.match(self._text, self._at)
        assert run is not None
        return character + self._pass(run[0])

    def accept(self, marker: str) -> Reading[bool]:
        if not (yield from self.peek()) or not (yield from self.is_at(marker)):
            return False
        self._pass(marker)
        return True

    def skip(self, characters: str = SPACE) -> Reading[None]:
        while (character := (yield from self.peek())) and character in characters:
            self._pass(character)

    def copy_json_value(self, sink: Sink) -> Reading[bool]:
        """Finds where the value ends without judging it. False if it was cut short."""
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
            sink(self._pass(character))
            if depth == 0 and not in_string and character in '"}]':
                return True
        return False

    def json_value(self) -> Reading[str | None]:
        pieces: list[str] = []
        is_whole = yield from self.copy_json_value(pieces.append)
        return "".join(pieces) if is_whole else None

    def _pass(self, text: str) -> str:
        self._at += len(text)
        self.offset += len(text)
        self.taken.append(text)
        return text
