"""Splits a streaming response into reasoning, answer text and tool calls."""

from collections.abc import Collection
from functools import partial
from typing import NamedTuple

from ferrule.frontend.chat.reasoning_parser import ReasoningParser
from ferrule.frontend.chat.response_structure import ResponseStructure
from ferrule.frontend.chat.text_cursor import Parsing, TextCursor
from ferrule.frontend.chat.tool_parser import ToolParser
from ferrule.frontend.delta import ToolCall


class Text(NamedTuple):
    """A piece of the answer or of the reasoning."""

    text: str
    end: int
    """The offset at which the piece ends, in all the text that the model wrote."""
    is_reasoning: bool = False


Event = Text | ToolCall


class ResponseParser:
    """Runs the reasoning parser and then the tool parser over a response, and emits events."""

    def __init__(self, structure: ResponseStructure, token_markers: Collection[str] = ()) -> None:
        """Starts a response. `token_markers` are the markers that the model has a token for."""
        self._structure = structure
        tool_format = structure.tool_format
        # Inside a call, a marker that is spelled out cannot be meant as text.
        strict = [*structure.think_tags, *([tool_format.start] if tool_format else [])]
        self._cursor = cursor = TextCursor({marker for marker in strict if marker in token_markers})
        self._events: list[Event] = []
        used_ids: set[str] = set()
        add_reasoning = partial(self._add_text, is_reasoning=True)
        self._reasoning_parser = ReasoningParser(cursor, structure, used_ids, add_reasoning)
        self._tool_parser: ToolParser | None = None
        if tool_format is not None:
            self._tool_parser = ToolParser(cursor, structure, used_ids, self._add_to_call)
        self._steps = self._parse()

    @property
    def is_in_arguments(self) -> bool:
        """Whether the text so far ends inside a tool call's arguments."""
        return self._tool_parser is not None and self._tool_parser.is_in_arguments

    def add(self, text: str, marker: str | None = None) -> list[Event]:
        """Parses more text. `marker` is set if `text` ends with that marker's token."""
        self._cursor.add(text, marker)
        return self._advance()

    def end(self) -> list[Event]:
        self._cursor.end()
        return self._advance()

    def drafted_calls(self) -> list[ToolCall]:
        """Returns the calls made inside the reasoning, which are sent when the response ends."""
        return self._reasoning_parser.drafted_calls()

    def _advance(self) -> list[Event]:
        next(self._steps, None)
        events, self._events = self._events, []
        return events

    def _parse(self) -> Parsing[None]:
        cursor, tools, tool_format = self._cursor, self._tool_parser, self._structure.tool_format
        yield from self._reasoning_parser.parse()
        if tools is not None and tool_format is not None:
            if (yield from cursor.accept(tool_format.start)):
                yield from tools.parse()
            elif tool_format.is_start_optional and (yield from cursor.peek()) == "{":
                yield from tools.parse(is_bare=True)
            while self._structure.may_call_after_text or tools.num_calls:
                if not (yield from cursor.copy_until(tool_format.start, self._add_text)):
                    break
                yield from tools.parse()
        yield from cursor.copy_until(None, self._add_text)

    def _add_to_call(self, piece: ToolCall) -> None:
        self._reasoning_parser.discard_drafts()
        if self._structure.may_call_several or piece.index == 0:
            self._events.append(piece)

    def _add_text(self, text: str, is_reasoning: bool = False) -> None:
        if text:
            self._events.append(Text(text, self._cursor.offset, is_reasoning))
