"""Parses a response that is text, with tags around its reasoning and its tool calls."""

from collections.abc import Collection
from functools import partial

from ferrule.core.tool_format import ToolCallFormat, bare_start_of, may_be_bare_json
from ferrule.frontend.chat.parsers.parser import CursorParser
from ferrule.frontend.chat.parsers.reasoning_parser import ReasoningParser
from ferrule.frontend.chat.parsers.text_cursor import Parsing, TextCursor
from ferrule.frontend.chat.parsers.tool_parser import ToolParser
from ferrule.frontend.chat.response_structure import ResponseStructure
from ferrule.frontend.delta import ToolCall, ToolCallEnd


class TagParser(CursorParser):
    """Runs the reasoning parser and the tool parser over a response."""

    def __init__(self, structure: ResponseStructure, tokens: Collection[str]) -> None:
        tool_format = structure.tool_format
        # Inside a call, a marker that is spelled out cannot be meant as text.
        strict = [*structure.think_tags, *(_call_starts(tool_format) if tool_format else [])]
        super().__init__(structure, cursor := TextCursor(strict, tokens))
        add_reasoning = partial(self._add_text, is_reasoning=True)
        self._reasoning_parser = ReasoningParser(cursor, structure, self._ids, add_reasoning)
        self._tool_parser: ToolParser | None = None
        if tool_format is not None:
            self._tool_parser = ToolParser(cursor, structure, self._ids, self._add_to_call)

    def drafted_calls(self) -> list[ToolCall]:
        return self._reasoning_parser.drafted_calls()

    def _parse(self) -> Parsing[None]:
        cursor, tools, structure = self._cursor, self._tool_parser, self._structure
        yield from self._reasoning_parser.parse()
        may_resume = structure.may_resume_reasoning and not structure.has_grammar
        markers = [structure.think_tags.start] if may_resume else []
        if tools is not None and (tool_format := structure.tool_format) is not None:
            start = tool_format.start
            openings = [start, "{"] if may_be_bare_json(tool_format) else [start]
            if (yield from cursor.first_at(openings)):
                yield from tools.parse()
            if structure.may_call_after_text or tools.num_calls:
                markers += _call_starts(tool_format)
        while marker := (yield from cursor.copy_until(markers, self._add_text)):
            if tools is None or marker == structure.think_tags.start:
                yield from self._reasoning_parser.resume()
                if tools is not None and tools.num_calls:
                    self._reasoning_parser.discard_drafts()
            elif not (yield from tools.parse()) and not cursor.consumed:
                yield from cursor.take()

    def _add_to_call(self, event: ToolCall | ToolCallEnd) -> None:
        self._reasoning_parser.discard_drafts()
        super()._add_to_call(event)


def _call_starts(tool_format: ToolCallFormat) -> list[str]:
    """Returns the markers that can open a call after text."""
    return list(filter(None, [tool_format.start, bare_start_of(tool_format)]))
