"""Parses the reasoning in a streaming response."""

import json
from dataclasses import replace
from itertools import groupby

from ferrule.frontend.chat.call_ids import CallIds
from ferrule.frontend.chat.parsers.text_cursor import Parsing, Sink, TextCursor, TrimmedSink
from ferrule.frontend.chat.parsers.tool_parser import ToolParser
from ferrule.frontend.chat.response_structure import ResponseStructure
from ferrule.frontend.delta import ToolCall, ToolCallEnd


class ReasoningParser:
    """Reads the text between the think tags, and passes it to `sink`.

    A complete tool call inside the reasoning is a draft. Drafts count as the response's calls,
    unless the answer makes calls too: then they return to the reasoning, so that none runs twice.
    """

    def __init__(
        self, cursor: TextCursor, structure: ResponseStructure, ids: CallIds, sink: Sink
    ) -> None:
        self._cursor = cursor
        self._structure = structure
        self._ids = ids
        self._sink = sink
        self._emit = TrimmedSink(sink)
        self._drafts: list[ToolCall] = []
        self._draft_texts: list[str] = []

    def parse(self) -> Parsing[None]:
        """Parses any reasoning that opens the response, up to where the answer starts."""
        cursor, structure = self._cursor, self._structure
        is_reasoning, end = structure.reasoning == "begun", structure.think_tags.end
        if not (is_reasoning and structure.is_continued):
            yield from cursor.skip()
            if structure.reasoning != "never":
                is_reasoning |= yield from cursor.accept(structure.think_tags.start)
            # Gemma may close reasoning that it never opened.
            may_be_stray = structure.may_resume_reasoning and not structure.has_grammar
            if not (is_reasoning or (may_be_stray and (yield from cursor.is_at(end)))):
                return
            yield from cursor.skip()
        yield from self._parse_to_end()

    def resume(self) -> Parsing[None]:
        """Parses reasoning that starts here, after text or a call."""
        self._emit = TrimmedSink(self._sink)
        yield from self._cursor.accept(self._structure.think_tags.start)
        yield from self._cursor.skip()
        yield from self._parse_to_end()

    def _parse_to_end(self) -> Parsing[None]:
        cursor, structure = self._cursor, self._structure
        cursor.collect()
        cursor.end_marker = structure.think_tags.end
        # A grammar leaves the reasoning free, so a call made there would escape it.
        tool_format = None if structure.has_grammar else structure.tool_format
        while (
            yield from cursor.copy_until([tool_format.start] if tool_format else [], self._emit)
        ):
            yield from self._parse_draft()
        cursor.end_marker = None
        yield from cursor.accept(structure.think_tags.end)
        yield from cursor.skip()
        cursor.collect()

    def drafted_calls(self) -> list[ToolCall]:
        drafts = self._drafts if self._structure.may_call_several else self._drafts[:1]
        return [replace(call, index=index) for index, call in enumerate(drafts)]

    def discard_drafts(self) -> None:
        """Turns the tool calls that were made inside the reasoning back into reasoning text."""
        if self._drafts:
            self._emit("".join(self._draft_texts))
            self._drafts, self._draft_texts = [], []

    def _parse_draft(self) -> Parsing[None]:
        events: list[ToolCall | ToolCallEnd] = []
        text = yield from ToolParser(
            self._cursor, self._structure, self._ids, events.append
        ).parse()
        pieces = (event for event in events if isinstance(event, ToolCall))
        runs = (list(run) for _, run in groupby(pieces, lambda piece: piece.index))
        calls = [replace(run[0], arguments="".join(p.arguments for p in run)) for run in runs]
        if calls and all(map(self._is_complete, calls)):
            self._drafts += calls
            self._draft_texts.append(text)
        else:
            self._emit(text)

    def _is_complete(self, call: ToolCall) -> bool:
        try:
            arguments = json.loads(call.arguments, strict=False)
        except (ValueError, RecursionError):
            return False
        return isinstance(arguments, dict) and call.name in self._structure.functions
