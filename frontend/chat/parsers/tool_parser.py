"""Parses tool calls from a streaming response, in each `ToolCallFormat`."""

import json
import re
from collections.abc import Callable

from ferrule.core.tool_format import is_json_object
from ferrule.frontend.chat.call_ids import CallIds
from ferrule.frontend.chat.parsers.argument_parser import argument_parser
from ferrule.frontend.chat.parsers.text_cursor import WHITESPACE, Parsing, TextCursor
from ferrule.frontend.chat.response_structure import ResponseStructure
from ferrule.frontend.delta import ToolCall, ToolCallEnd
from ferrule.frontend.structured_output.argument_types import ArgumentTypes

_PLAIN_NAME = re.compile(r"[\w.:/-]+")


class ToolParser:
    """Reads tool calls, and passes them to `sink` piece by piece.

    What looks like a call but has no name stays text. So does a call with no start marker that
    names no tool of the request. In any format, a call may also be written as a JSON object.
    """

    def __init__(
        self,
        cursor: TextCursor,
        structure: ResponseStructure,
        ids: CallIds,
        sink: Callable[[ToolCall | ToolCallEnd], None],
    ) -> None:
        assert structure.tool_format is not None
        self.num_calls = 0
        self._cursor = cursor
        self._functions = structure.functions
        self._format = tool_format = structure.tool_format
        self._patterns = () if is_json_object(tool_format) else tool_format.calls
        self._arguments = argument_parser(cursor, tool_format, has_grammar=structure.has_grammar)
        self._ids = ids
        self._sink = sink

    def parse(self) -> Parsing[str]:
        """Reads a start marker, if it is there, and its calls. Returns the text that they took up.

        Text that turned out to be no call is left in the cursor's `consumed`.
        """
        cursor, tool_format, texts = self._cursor, self._format, list[str]()
        is_bare = not (yield from cursor.accept(tool_format.start))
        yield from cursor.skip()
        is_list = not (yield from cursor.is_at(tool_format.start)) and (
            yield from cursor.accept("[")
        )
        yield from cursor.skip()
        may_match = True
        while True:
            if (yield from cursor.peek()) == "{":
                if not (yield from self._object_call(is_bare)):
                    return "".join(texts)
            elif not (may_match and (yield from self._pattern_call(is_bare))):
                break
            yield from cursor.skip(WHITESPACE + ",;")
            texts.append(cursor.collect())
            # Any text could be a name, and would be held back until it showed that it is none.
            may_match = tool_format.separator is not None or not self._starts_with_name
        if texts:
            for ending in ("]" if is_list else "", tool_format.end):
                yield from cursor.match(ending)
                yield from cursor.skip()
            texts.append(cursor.collect())
        return "".join(texts)

    @property
    def _starts_with_name(self) -> bool:
        return self._format.calls[0].startswith("{name}")

    def _pattern_call(self, is_bare: bool) -> Parsing[bool]:
        """Reads a call in one of the format's patterns, or reads nothing."""
        cursor, mark = self._cursor, self._cursor.mark()
        for head, _, tail in (pattern.partition("{arguments}") for pattern in self._patterns):
            if (fields := (yield from cursor.match(head))) is None:
                continue
            name = fields["name"]
            if self._format.ids == "numbered" and ":" in fields.get("id", ""):
                name += ":" + fields["id"].rpartition(":")[0]  # only the last colon ends it
            yield from cursor.skip()
            is_named = name in self._functions or (not is_bare and _PLAIN_NAME.fullmatch(name))
            if is_named and (yield from self._arguments.is_at_start()):
                types = self._functions.get(name) or ArgumentTypes({})
                self._begin_call(name, fields.get("id", ""))
                yield from self._stream(self._arguments.parse(types, self._add_arguments))
                yield from cursor.match(tail)
                return True
            cursor.rewind(mark)
        return False

    def _object_call(self, is_bare: bool) -> Parsing[bool]:
        """Reads a call in the form of a JSON object, and returns whether it was one.

        The arguments stream if the name comes first, as is usual.
        """
        cursor = self._cursor
        name, arguments, is_sent = None, None, False
        if not (yield from cursor.accept("{")):
            return False
        while (key := (yield from self._key())) is not None:
            is_arguments = key in ("arguments", "parameters") and not is_sent
            if is_arguments and name is not None and (yield from cursor.peek()) == "{":
                self._begin_call(name)
                yield from self._stream(cursor.copy_json_value(self._add_arguments))
                is_sent = True
                continue
            if is_bare and not (is_sent or is_arguments or key in ("name", "type")):
                return False
            value = yield from cursor.json_value()
            if is_arguments:
                arguments = value
            elif key == "name" and not is_sent:
                name = _json_string(value)
                if not name or (is_bare and name not in self._functions):
                    return False
        is_closed = yield from cursor.accept("}")
        if name is not None and is_closed and not is_sent:
            self._begin_call(name)
            self._add_arguments(_normalize_arguments(arguments))
            self._sink(ToolCallEnd(is_complete=True))
            return True
        return is_sent

    def _key(self) -> Parsing[str | None]:
        """Reads an object's next key and its colon, or returns None if no key follows."""
        cursor = self._cursor
        yield from cursor.skip(WHITESPACE + ",")
        if (yield from cursor.peek()) != '"':
            return None
        key = _json_string((yield from cursor.json_value()))
        yield from cursor.skip(WHITESPACE + ":")
        return key

    def _stream(self, arguments: Parsing[bool]) -> Parsing[None]:
        self._sink(ToolCallEnd(is_complete=(yield from arguments)))

    def _begin_call(self, name: str, written_id: str = "") -> None:
        self.num_calls += 1
        self._sink(ToolCall(self.num_calls - 1, self._ids.new(name, written_id), name, ""))

    def _add_arguments(self, text: str) -> None:
        if text:
            self._sink(ToolCall(self.num_calls - 1, None, None, text))


def _json_string(json_text: str | None) -> str | None:
    """Decodes a JSON string. Returns None for any other value, or a lone surrogate."""
    try:
        value = json.loads(json_text) if json_text and json_text[0] == '"' else None
        return None if value is None else str(value).encode().decode()
    except ValueError:
        return None


def _normalize_arguments(json_text: str | None) -> str:
    """Returns a call's arguments as JSON text, even if the model quoted or omitted them."""
    if json_text is None or json_text.strip() in ("", "null", '""'):
        return "{}"
    return _json_string(json_text) or json_text
