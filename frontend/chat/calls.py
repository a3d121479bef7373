"""Reads tool calls in each of the formats that models write them in."""

import json
import secrets
from collections.abc import Callable

from ferrule.frontend.chat.parser_config import SHORT_ID
from ferrule.frontend.chat.reader import SPACE, Reader, Reading
from ferrule.frontend.chat.request import MAX_NAME_LENGTH
from ferrule.frontend.chat.response_structure import ResponseStructure
from ferrule.frontend.delta import ToolCall


class CallParser:
    """What looks like a call but has no name, or none of a tool where that matters, stays text."""

    def __init__(
        self,
        reader: Reader,
        structure: ResponseStructure,
        used_ids: set[str],
        sink: Callable[[ToolCall], None],
    ) -> None:
        """`sink` gets the calls piece by piece, and `used_ids` their ids."""
        assert structure.calls is not None
        self.num_calls = 0
        self.is_in_arguments = False
        self._reader = reader
        self._structure = structure
        self._format = structure.calls
        self._used_ids = used_ids
        self._sink = sink

    def read(self, *, is_bare: bool = False) -> Reading[str]:
        """Reads what follows an opener, and returns the text that the calls took up.

        What turned out to be no call is left in the reader's `taken`.
        """
        reader, calls, texts = self._reader, self._format, []
        yield from reader.skip()
        is_listed = not (yield from reader.is_at(calls.opener)) and (yield from reader.accept("["))
        yield from reader.skip()
        if calls.arguments_marker and not is_listed:
            is_call = yield from self._marked_call(calls.arguments_marker)
            return reader.collect() if is_call else ""
        while (yield from self._object_call(is_bare)):
            yield from reader.skip(SPACE + ",;")
            texts.append(reader.collect())
            if (yield from reader.peek()) != "{":
                for ending in filter(None, ["]" * is_listed, calls.closer]):
                    yield from reader.accept(ending)
                    yield from reader.skip()
                texts.append(reader.collect())
                break
        return "".join(texts)

    def _marked_call(self, marker: str) -> Reading[bool]:
        reader, calls, head = self._reader, self._format, ""
        while not (yield from reader.accept(marker)) and (yield from reader.peek()) != "{":
            if len(head) > 2 * MAX_NAME_LENGTH or (yield from reader.is_at(calls.opener)):
                return False
            if not (character := (yield from reader.take())):
                return False
            head += character
        name, _, call_id = head.partition(calls.id_marker) if calls.id_marker else (head, "", "")
        yield from reader.skip()
        if not 0 < len(name.strip()) <= MAX_NAME_LENGTH or (yield from reader.peek()) != "{":
            return False
        yield from self._stream_call(name.strip(), call_id.strip())
        yield from reader.skip()
        return True

    def _object_call(self, is_bare: bool) -> Reading[bool]:
        """True if it was a call. Arguments stream if the name came first, as is usual."""
        reader = self._reader
        name, arguments, is_sent = None, None, False
        if not (yield from reader.accept("{")):
            return False
        while (key := (yield from self._key())) is not None:
            is_arguments = key in ("arguments", "parameters") and not is_sent
            if is_arguments and name is not None and (yield from reader.peek()) == "{":
                yield from self._stream_call(name)
                is_sent = True
                continue
            if is_bare and not (is_sent or is_arguments or key in ("name", "type")):
                return False
            value = yield from reader.json_value()
            if is_arguments:
                arguments = value
            elif key == "name" and not is_sent:
                name = _string(value)
                if not name or (is_bare and name not in self._structure.function_names):
                    return False
        is_closed = yield from reader.accept("}")
        if name is not None and is_closed and not is_sent:
            self._begin_call(name)
            self._add_arguments(_plain_arguments(arguments))
            return True
        return is_sent

    def _key(self) -> Reading[str | None]:
        """Reads up to the key's value."""
        reader = self._reader
        yield from reader.skip(SPACE + ",")
        if (yield from reader.peek()) != '"':
            return None
        key = _string((yield from reader.json_value()))
        yield from reader.skip(SPACE + ":")
        return key

    def _stream_call(self, name: str, call_id: str = "") -> Reading[None]:
        self._begin_call(name, call_id)
        self.is_in_arguments = True
        self.is_in_arguments = not (yield from self._reader.copy_json_value(self._add_arguments))

    def _begin_call(self, name: str, call_id: str = "") -> None:
        """The model's own id is kept if it is well formed and new to the conversation."""
        is_used = call_id in self._used_ids or call_id in self._structure.earlier_call_ids
        if is_used or not SHORT_ID.fullmatch(call_id):
            digits = secrets.token_hex(12)
            call_id = digits[:9] if self._format.has_short_ids else f"call_{digits}"
        self._used_ids.add(call_id)
        self.num_calls += 1
        self._sink(ToolCall(self.num_calls - 1, call_id, name, ""))

    def _add_arguments(self, text: str) -> None:
        self._sink(ToolCall(self.num_calls - 1, None, None, text))


def _string(json_text: str | None) -> str | None:
    """None for any other value, and for an escape that spells half a character."""
    try:
        value = json.loads(json_text) if json_text and json_text[0] == '"' else None
        return None if value is None else str(value).encode().decode()
    except ValueError:
        return None


def _plain_arguments(json_text: str | None) -> str:
    """Some models write the arguments as a string of JSON, or leave them out."""
    if json_text is None or json_text.strip() in ("", "null", '""'):
        return "{}"
    return _string(json_text) or json_text
