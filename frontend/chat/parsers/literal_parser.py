"""Rewrites streaming literals as JSON: Python's, or those of a format with its own quote."""

import json
import re
from collections.abc import Callable

from ferrule.frontend.chat.parsers.text_cursor import Parsing, Sink, TextCursor
from ferrule.frontend.structured_output.argument_types import NUMBER, SPELLINGS

CONSTANTS = {word: constant for constant, words in SPELLINGS.items() for word in words}

_MAX_DEPTH = 64
_PYTHON_QUOTES = ("'''", '"""', "'", '"')
_CLOSING = {"[": "]", "(": ")", "{": "}"}
_NOT_IN_WORDS = "<\n,()[]{}'\""
_ESCAPES = dict(zip("\\'\"/bfnrt", "\\'\"/\b\f\n\r\t", strict=True))
_NUM_DIGITS = {"x": 2, "u": 4, "U": 8}


class LiteralParser:
    """Reads literals. A method returns whether its value was complete."""

    def __init__(self, cursor: TextCursor, quote: str | None = None) -> None:
        """With a `quote`, strings stand between two of it, and have no escapes."""
        self._cursor = cursor
        self._quotes = _PYTHON_QUOTES if quote is None else (quote, *_PYTHON_QUOTES)
        self._raw_quote = quote

    def is_at_string(self) -> Parsing[bool]:
        return (yield from self._cursor.first_at(self._quotes)) is not None

    def string(
        self, sink: Sink, may_end: Callable[[], Parsing[bool]] | None = None
    ) -> Parsing[bool]:
        """Passes a string's characters to `sink`. A quote that `may_end` refuses is one of them."""
        cursor = self._cursor
        quote = yield from cursor.first_at(self._quotes)
        assert quote is not None
        yield from cursor.accept(quote)
        if quote == self._raw_quote:
            return (yield from self.rest_of_raw_string(sink))
        while (yield from cursor.peek()):
            if (yield from cursor.accept(quote)):
                if may_end is None or (yield from cursor.look_ahead(may_end())):
                    return True
                sink(quote)
            elif (yield from cursor.accept("\\")):
                sink((yield from self._escape()))
            else:
                sink((yield from cursor.take_run((quote, "\\"))))
        return False

    def rest_of_raw_string(self, sink: Sink) -> Parsing[bool]:
        """Passes all text up to the format's own quote to `sink`, and reads that quote."""
        cursor, quote = self._cursor, self._raw_quote
        assert quote is not None
        while (yield from cursor.peek()):
            if (yield from cursor.accept(quote)):
                return True
            sink((yield from cursor.take_run([quote])))
        return False

    def word(self) -> Parsing[str]:
        """Reads a value that has no quotes or brackets, or nothing if it may have been cut."""
        mark = self._cursor.mark()
        word = yield from self._cursor.take_word(_NOT_IN_WORDS)
        if word and (yield from self._cursor.peek()):
            return word
        self._cursor.rewind(mark)
        return ""

    def key(self, assignment: str) -> Parsing[str | None]:
        """Reads a key with the `assignment` after it, or reads nothing."""
        cursor, mark = self._cursor, self._cursor.mark()
        pieces: list[str] = []
        if (yield from self.is_at_string()):
            is_key = yield from self.string(pieces.append)
        else:
            pieces.append((yield from cursor.take_word(_NOT_IN_WORDS, [assignment])))
            is_key = bool(pieces[0])
        if is_key and (yield from cursor.match(assignment)) is not None:
            yield from cursor.skip()
            return "".join(pieces)
        cursor.rewind(mark)
        return None

    def value(self, sink: Sink, depth: int = 0) -> Parsing[bool]:
        """Passes a value to `sink` as JSON text. A word that JSON lacks becomes a string."""
        if (yield from self.is_at_string()):
            sink('"')
            is_complete = yield from self.string(lambda text: sink(escaped(text)))
            if is_complete:
                sink('"')
            return is_complete
        if (yield from self._cursor.peek()) in _CLOSING:
            return depth < _MAX_DEPTH and (yield from self._container(sink, depth + 1))
        if word := (yield from self.word()):
            sink(scalar_json(word) or f'"{escaped(word)}"')
        return bool(word)

    def _container(self, sink: Sink, depth: int) -> Parsing[bool]:
        cursor, comma = self._cursor, ""
        opening = yield from cursor.take()
        is_object = opening == "{"
        sink("{" if is_object else "[")
        yield from cursor.skip()
        while not (yield from cursor.accept(_CLOSING[opening])):
            if not is_object:
                sink(comma)
            elif (key := (yield from self.key(":"))) is not None:
                sink(f'{comma}"{escaped(key)}": ')
            else:
                return False
            if not (yield from self.value(sink, depth)):
                return False
            comma = ", "
            yield from cursor.match(",")
            yield from cursor.skip()
        sink("}" if is_object else "]")
        return True

    def _escape(self) -> Parsing[str]:
        """Reads what follows a backslash. As in Python, an unknown escape is left as it is."""
        cursor = self._cursor
        if (letter := (yield from cursor.peek())) in _ESCAPES:
            return _ESCAPES[(yield from cursor.take())]
        if letter not in _NUM_DIGITS or (code := (yield from self._code(letter))) is None:
            return "\\"
        if 0xD800 <= code < 0xDC00:
            mark = cursor.mark()
            low = (yield from cursor.accept("\\")) and (yield from self._code("u"))
            if low and 0xDC00 <= low < 0xE000:
                return chr(0x10000 + (code - 0xD800) * 0x400 + low - 0xDC00)
            cursor.rewind(mark)
        return "\ufffd" if 0xD800 <= code < 0xE000 or code > 0x10FFFF else chr(code)

    def _code(self, letter: str) -> Parsing[int | None]:
        """Reads a letter and its hexadecimal digits, or reads nothing."""
        cursor, mark, text = self._cursor, self._cursor.mark(), ""
        for _ in range(1 + _NUM_DIGITS[letter]):
            text += yield from cursor.take()
        if re.fullmatch(f"{letter}[0-9a-fA-F]{{{_NUM_DIGITS[letter]}}}", text):
            return int(text[1:], 16)
        cursor.rewind(mark)
        return None


def escaped(text: str) -> str:
    """Returns text as it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def scalar_json(word: str) -> str | None:
    """Returns a number, a boolean or null as JSON text. Returns None for any other word."""
    return word if re.fullmatch(NUMBER, word) else CONSTANTS.get(word)


def literal_json(text: str) -> str | None:
    """Returns a whole Python literal as JSON text, or None if the text is something else."""
    cursor, pieces = TextCursor(), list[str]()
    cursor.add(text, None)
    cursor.end()
    try:
        next(LiteralParser(cursor).value(pieces.append))
    except StopIteration as finished:  # with all the text there, it never pauses
        if finished.value and cursor.offset == len(text):
            return "".join(pieces)
    return None
