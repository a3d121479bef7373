"""Parses a response by the `response_template` in a checkpoint's tokenizer config.

transformers loads the template and parses each call. Its own streaming parser copies all the text
so far for each token, and fails on a malformed call, so the regions are found here.
"""

import json
import re
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any, NamedTuple

from transformers.utils.chat_parsing.content_parsers import process_field
from transformers.utils.chat_parsing.response_templates import ResponseTemplateField

from ferrule.frontend.chat.parser_config import CALLS_FIELD, REASONING_FIELDS
from ferrule.frontend.chat.parsers.parser import Event, ResponseParser, Text
from ferrule.frontend.chat.parsers.text_cursor import WHITESPACE, TrimmedSink
from ferrule.frontend.chat.parsers.typed_value import TypedValue
from ferrule.frontend.chat.response_structure import ResponseStructure
from ferrule.frontend.delta import ToolCall, ToolCallEnd
from ferrule.frontend.structured_output.argument_types import ValueType

_MAX_DELIMITER_LENGTH = 1024
_CONTEXT = 32  # characters that a delimiter may look behind it


class _Delimiter(NamedTuple):
    """A match of a field's opening or closing delimiter. It is partial if the text ends in it."""

    match: Any
    field: ResponseTemplateField
    opens: bool

    def order(self) -> tuple[int, bool, int]:
        """The first one counts, and of those the longest."""
        return self.match.start(), not self.match.partial, -self.match.end()

    def may_change(self) -> bool:
        literals = self.field.open_literals if self.opens else self.field.close_literals
        # `$` also matches before a last newline.
        is_last = self.match.string[self.match.end() :] in ("", "\n")
        return bool(self.match.partial) or (is_last and len(literals or ()) != 1)


class ResponseTemplateParser(ResponseParser):
    """Streams a template's fields of text, and sends a tool call whole when its region closes."""

    def __init__(self, structure: ResponseStructure, tokens: Collection[str]) -> None:
        super().__init__(structure)
        assert structure.response_template is not None
        self._template = template = structure.response_template
        self._implicit = template.fields.get(template.implicit or "")
        self._tokens = tokens
        self._token_offsets: set[int] = set()
        self._num_calls = 0
        self._body: list[str] = []  # of a region of calls
        # The prompt may have opened a region. Its text has offsets below 0, and is not sent.
        self._text, self._position, self._offset = structure.prefill, 0, -len(structure.prefill)
        self._open(self._implicit)
        self._scan(has_ended=False)
        self._events, self._num_calls, self._has_ended_call = [], 0, False

    def add(self, text: str, token: str | None = None) -> list[Event]:
        dropped = max(0, self._position - _CONTEXT)
        self._text = self._text[dropped:] + text
        self._position -= dropped
        self._offset += dropped
        if token is not None:
            self._token_offsets.add(self._offset + len(self._text) - len(token))
        self._scan(has_ended=False)
        return self._take_events()

    def end(self, *, is_cut: bool) -> list[Event]:
        self._scan(has_ended=True)
        if self._field is not None and self._is_in_calls:
            body, closing = "".join(self._body), self._field.close_re
            # The closing delimiter may end with the EOS token, which is not in the text.
            if closing and (match := closing.search(body, partial=True)) and match.partial:
                self._body = [body[: match.start()]]
            else:
                match = None
            if is_cut:
                self._add_text(self._opening + body)
            else:
                self._close(match)
        return self._take_events()

    @property
    def _is_in_calls(self) -> bool:
        return self._field is not None and self._field.name == CALLS_FIELD

    def _scan(self, *, has_ended: bool) -> None:
        """Reads up to the end of the text, or to a delimiter that more text could still change."""
        empty_at = None  # a delimiter of no length counts once
        while found := min(
            self._delimiters(has_ended, empty_at), key=_Delimiter.order, default=None
        ):
            match, field, opens = found
            self._read_to(match.start())
            if has_ended or not found.may_change():
                self._position = match.end()
                empty_at = None if match[0] else match.end()
                self._close(None if opens else match)
                self._open(field if opens else self._implicit, match if opens else None)
            elif len(self._text) - match.start() > _MAX_DELIMITER_LENGTH:
                self._read_to(len(self._text) - _MAX_DELIMITER_LENGTH // 2)
            else:
                return
        self._read_to(len(self._text))

    def _delimiters(self, has_ended: bool, empty_at: int | None) -> Iterator[_Delimiter]:
        """Yields the next match of each delimiter that can come in this region."""
        fields = self._template.fields.values() if self._field is self._implicit else ()
        watched = [(field.open_re, field, True) for field in fields if field.open_re]
        if self._field is not None and self._field.close_re:
            watched.append((self._field.close_re, self._field, False))
        for pattern, field, opens in watched:
            for match in pattern.finditer(self._text, self._position, partial=not has_ended):
                if match.end() != empty_at and self._has_real_tokens(match):
                    yield _Delimiter(match, field, opens)
                    break

    def _has_real_tokens(self, match: Any) -> bool:
        """Whether no token in a delimiter was spelled out in other tokens."""
        start = self._offset + match.start()
        places = (m.start() for t in self._tokens for m in re.finditer(re.escape(t), match[0]))
        return all(start + place < 0 or start + place in self._token_offsets for place in places)

    def _read_to(self, end: int) -> None:
        start, self._position = self._position, end
        if self._is_in_calls:
            self._body.append(self._text[start:end])
        elif self._field is not None and (text := self._text[max(start, -self._offset) : end]):
            self._sink(text if self._has_text else text.lstrip(WHITESPACE))
            self._has_text |= bool(text.strip(WHITESPACE))

    def _open(self, field: ResponseTemplateField | None, match: Any = None) -> None:
        self._field = field
        self._opening: str = match[0] if match else ""
        self._captures = _captures(match)
        self._body = []
        self._has_text = self._structure.is_continued and self._offset + self._position <= 0
        is_reasoning = field is not None and field.name in REASONING_FIELDS
        is_reasoning &= self._structure.reasoning != "never"
        self._sink = TrimmedSink(partial(self._add_text, is_reasoning=is_reasoning))

    def _close(self, match: Any) -> None:
        """Sends the calls of a region that ends, or its text if they cannot be read."""
        if not self._is_in_calls:
            return
        body = "".join(self._body)
        try:
            value = process_field(body, self._field, self._captures | _captures(match))
            calls = list(map(self._call, value if isinstance(value, list) else [value]))
        except Exception:  # each content parser fails in its own way
            self._add_text(self._opening + body + (match[0] if match else ""))
            return
        for name, arguments in calls:
            self._add_to_call(ToolCall(self._num_calls, self._ids.new(name), name, arguments))
            self._add_to_call(ToolCallEnd(is_complete=True))
            self._num_calls += 1

    def _call(self, parsed: dict[str, Any]) -> tuple[str, str]:
        """Returns a call's name and arguments. Fails if it is no call that may be made."""
        function = parsed.get("function", parsed)
        name, arguments = function["name"], function.get("arguments") or {}
        types = self._structure.functions[name]
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        members = (f"{_json(key)}: {_typed(v, types.of(key))}" for key, v in arguments.items())
        return name, f"{{{', '.join(members)}}}".encode().decode()  # fails on a lone surrogate

    def _add_text(self, text: str, is_reasoning: bool = False) -> None:
        if text:
            self._events.append(Text(text, self._offset + self._position, is_reasoning))


def _captures(match: Any) -> dict[str, str]:
    groups = match.groupdict() if match else {}
    return {name: text for name, text in groups.items() if text is not None}


def _typed(value: object, value_type: ValueType) -> str:
    pieces: list[str] = []
    is_string = isinstance(value, str)
    typed = TypedValue(value_type, pieces.append, is_string=is_string)
    typed.add(value if isinstance(value, str) else _json(value))
    typed.finish()
    return "".join(pieces)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)
