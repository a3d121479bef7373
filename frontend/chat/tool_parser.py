"""Parses tool calls from a streaming response, in each `ToolCallFormat`."""

import json
import secrets
from collections.abc import Callable

from ferrule.frontend.chat.parser_config import SHORT_ID
from ferrule.frontend.chat.request import MAX_NAME_LENGTH
from ferrule.frontend.chat.response_structure import ResponseStructure
from ferrule.frontend.chat.text_cursor import WHITESPACE, Parsing, TextCursor
from ferrule.frontend.delta import ToolCall


class ToolParser:
    """Reads tool calls, and passes them to `sink` piece by piece.

    What looks like a call but has no name stays text. So does a bare JSON object, with no start
    marker, that names no tool of the request.
    """

    def __init__(
        self,
        cursor: TextCursor,
        structure: ResponseStructure,
        used_ids: set[str],
        sink: Callable[[ToolCall], None],
    ) -> None:
        """Starts with no calls. `used_ids` holds the response's call ids, and gains new ones."""
        assert structure.tool_format is not None
        self.num_calls = 0
        self.is_in_arguments = False
        self._cursor = cursor
        self._structure = structure
        self._format = structure.tool_format
        self._used_ids = used_ids
        self._sink = sink

    def parse(self, *, is_bare: bool = False) -> Parsing[str]:
        """Reads what follows a start marker, and returns the text that the calls took up.

        Text that turned out to be no call is left in the cursor's `consumed`.
        """
        cursor, tool_format, texts = self._cursor, self._format, []
        yield from cursor.skip()
        is_array = not (yield from cursor.is_at(tool_format.start)) and (
            yield from cursor.accept("[")
        )
        yield from cursor.skip()
        if tool_format.arguments_marker and not is_array:
            is_call = yield from self._marked_call(tool_format.arguments_marker)
            return cursor.collect() if is_call else ""
        while (yield from self._object_call(is_bare)):
            yield from cursor.skip(WHITESPACE + ",;")
            texts.append(cursor.collect())
            if (yield from cursor.peek()) != "{":
                for ending in filter(None, ["]" * is_array, tool_format.end]):
                    yield from cursor.accept(ending)
                    yield from cursor.skip()
                texts.append(cursor.collect())
                break
        return "".join(texts)

    def _marked_call(self, marker: str) -> Parsing[bool]:
        """Reads a call of the form `name[ARGS]{...}`, and returns whether it was one."""
        cursor, tool_format, head = self._cursor, self._format, ""
        while not (yield from cursor.accept(marker)) and (yield from cursor.peek()) != "{":
            if len(head) > 2 * MAX_NAME_LENGTH or (yield from cursor.is_at(tool_format.start)):
                return False
            if not (character := (yield from cursor.take())):
                return False
            head += character
        name, _, call_id = (
            head.partition(tool_format.id_marker) if tool_format.id_marker else (head, "", "")
        )
        yield from cursor.skip()
        if not 0 < len(name.strip()) <= MAX_NAME_LENGTH or (yield from cursor.peek()) != "{":
            return False
        yield from self._stream_call(name.strip(), call_id.strip())
        yield from cursor.skip()
        return True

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
                yield from self._stream_call(name)
                is_sent = True
                continue
            if is_bare and not (is_sent or is_arguments or key in ("name", "type")):
                return False
            value = yield from cursor.json_value()
            if is_arguments:
                arguments = value
            elif key == "name" and not is_sent:
                name = _json_string(value)
                if not name or (is_bare and name not in self._structure.function_names):
                    return False
        is_closed = yield from cursor.accept("}")
        if name is not None and is_closed and not is_sent:
            self._begin_call(name)
            self._add_arguments(_normalize_arguments(arguments))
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

    def _stream_call(self, name: str, call_id: str = "") -> Parsing[None]:
        self._begin_call(name, call_id)
        self.is_in_arguments = True
        self.is_in_arguments = not (yield from self._cursor.copy_json_value(self._add_arguments))

    def _begin_call(self, name: str, call_id: str = "") -> None:
        """Emits a call's name and id. The model's own id is kept if it is well formed and new."""
        is_used = call_id in self._used_ids or call_id in self._structure.earlier_call_ids
        if is_used or not SHORT_ID.fullmatch(call_id):
            digits = secrets.token_hex(12)
            call_id = digits[:9] if self._format.has_short_ids else f"call_{digits}"
        self._used_ids.add(call_id)
        self.num_calls += 1
        self._sink(ToolCall(self.num_calls - 1, call_id, name, ""))

    def _add_arguments(self, text: str) -> None:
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
