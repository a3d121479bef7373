"""What every response parser emits, and the interface that they share."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from ferrule.frontend.chat.call_ids import CallIds
from ferrule.frontend.chat.parsers.text_cursor import Parsing, TextCursor
from ferrule.frontend.chat.response_structure import ResponseStructure
from ferrule.frontend.delta import ToolCall, ToolCallEnd


class Text(NamedTuple):
    """A piece of the answer or of the reasoning."""

    text: str
    end: int
    """The offset at which the piece ends, in all the text that the model wrote."""
    is_reasoning: bool = False


Event = Text | ToolCall | ToolCallEnd


class ResponseParser(ABC):
    """Splits a streaming response into reasoning, answer text and tool calls, in their order."""

    def __init__(self, structure: ResponseStructure) -> None:
        self._structure = structure
        self._ids = CallIds(structure.tool_format, structure.earlier_call_ids)
        self._events: list[Event] = []
        self._has_ended_call = False

    @abstractmethod
    def add(self, text: str, token: str | None = None) -> list[Event]:
        """Parses more text. `token` is set if `text` ends with that token of a marker."""

    @abstractmethod
    def end(self, *, is_cut: bool) -> list[Event]:
        """Parses what was held back. `is_cut` says that a limit ended the response."""

    def drafted_calls(self) -> list[ToolCall]:
        """Returns the calls made inside the reasoning, which are sent when the response ends."""
        return []

    def _take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def _add_to_call(self, event: ToolCall | ToolCallEnd) -> None:
        if self._structure.may_call_several or not self._has_ended_call:
            self._events.append(event)
        self._has_ended_call |= isinstance(event, ToolCallEnd)


class CursorParser(ResponseParser):
    """A response parser that is written as one generator over a `TextCursor`."""

    def __init__(self, structure: ResponseStructure, cursor: TextCursor) -> None:
        super().__init__(structure)
        self._cursor = cursor
        self._steps = self._parse()

    def add(self, text: str, token: str | None = None) -> list[Event]:
        self._cursor.add(text, token)
        next(self._steps, None)
        return self._take_events()

    def end(self, *, is_cut: bool) -> list[Event]:
        self._cursor.end(is_cut=is_cut)
        next(self._steps, None)
        return self._take_events()

    @abstractmethod
    def _parse(self) -> Parsing[None]:
        """Reads the whole response."""

    def _add_text(self, text: str, is_reasoning: bool = False) -> None:
        if text:
            self._events.append(Text(text, self._cursor.offset, is_reasoning))
