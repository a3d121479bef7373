"""Splits a reply into reasoning, text and tool calls as it streams."""

import json
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from ferrule.frontend.chat.calls import CallParser
from ferrule.frontend.chat.reader import SPACE, Reader, Reading, Sink
from ferrule.frontend.chat.response_structure import ResponseStructure
from ferrule.frontend.delta import Delta, ToolCall


class Text(NamedTuple):
    """A part of the answer or of the reasoning."""

    text: str
    end: int
    """Where it ends in all that the model wrote."""
    is_reasoning: bool = False


Event = Text | ToolCall


class ReplyParser:
    """Turns a reply's text into events, in order.

    A whole call inside the reasoning is a draft. Drafts count as the reply's calls unless the
    answer makes calls of its own; then they return to the reasoning, so that nothing runs twice.
    """

    def __init__(self, structure: ResponseStructure, tokens: Collection[str] = ()) -> None:
        """`tokens` are the markers for which the model has a token."""
        self._structure = structure
        # Inside a call, a marker that is spelled out cannot be meant as text.
        strict = [*structure.think_tags, *([structure.calls.opener] if structure.calls else [])]
        self._reader = reader = Reader({marker for marker in strict if marker in tokens})
        self._call_ids: set[str] = set()
        self._calls: CallParser | None = None
        if structure.calls is not None:
            self._calls = CallParser(reader, structure, self._call_ids, self._add_to_call)
        self._drafts: list[ToolCall] = []
        self._draft_texts: list[str] = []
        self._space: list[str] = []  # ends the reasoning so far, and is sent only if more follows
        self._events: list[Event] = []
        self._steps = self._reply()

    @property
    def is_in_arguments(self) -> bool:
        return self._calls is not None and self._calls.is_in_arguments

    def add(self, text: str, marker: str | None = None) -> list[Event]:
        """`marker` says that `text` ends with that token."""
        self._reader.add(text, marker)
        return self._advance()

    def end(self) -> list[Event]:
        self._reader.end()
        return self._advance()

    def drafted_calls(self) -> list[ToolCall]:
        """The calls that the reply owes once it has ended."""
        drafts = self._drafts if self._structure.may_call_several else self._drafts[:1]
        return [replace(call, index=index) for index, call in enumerate(drafts)]

    def _advance(self) -> list[Event]:
        next(self._steps, None)
        events, self._events = self._events, []
        return events

    def _reply(self) -> Reading[None]:
        reader, structure, calls = self._reader, self._structure, self._calls
        is_thinking = structure.reasoning == "begun"
        if not (is_thinking and structure.is_continued):
            yield from reader.skip()
            if structure.reasoning != "never":
                is_thinking |= yield from reader.accept(structure.think_tags.opener)
            if is_thinking:
                yield from reader.skip()
        if is_thinking:
            yield from self._reasoning()
        if calls is not None and structure.calls is not None:
            if (yield from reader.accept(structure.calls.opener)):
                yield from calls.read()
            elif structure.calls.is_opener_optional and (yield from reader.peek()) == "{":
                yield from calls.read(is_bare=True)
            while structure.may_call_after_text or calls.num_calls:
                if not (yield from self._copy_until(structure.calls.opener, self._say)):
                    break
                yield from calls.read()
        yield from self._copy_until(None, self._say)

    def _reasoning(self) -> Reading[None]:
        reader, structure = self._reader, self._structure
        reader.collect()
        reader.fence = structure.think_tags.closer
        opener = (
            structure.calls.opener if structure.calls and structure.may_call_in_reasoning else None
        )
        while (yield from self._copy_until(opener, self._think)):
            yield from self._draft()
        reader.fence = None
        yield from reader.accept(structure.think_tags.closer)
        yield from reader.skip()
        reader.collect()

    def _draft(self) -> Reading[None]:
        found = Delta(0)
        text = yield from CallParser(
            self._reader, self._structure, self._call_ids, found.add_to_call
        ).read()
        if found.tool_calls and all(map(self._is_whole, found.tool_calls)):
            self._drafts += found.tool_calls
            self._draft_texts.append(text)
        else:
            self._think(text)

    def _is_whole(self, call: ToolCall) -> bool:
        try:
            arguments = json.loads(call.arguments, strict=False)
        except (ValueError, RecursionError):
            return False
        return isinstance(arguments, dict) and call.name in self._structure.function_names

    def _copy_until(self, marker: str | None, sink: Sink) -> Reading[bool]:
        """Starts with what was already taken, and leaves the marker there. False if none came."""
        reader = self._reader
        while True:
            sink(reader.collect())
            if marker is not None and (yield from reader.accept(marker)):
                return True
            if not (yield from reader.take_run()):
                return False

    def _add_to_call(self, piece: ToolCall) -> None:
        if self._drafts:
            self._think("".join(self._draft_texts))
            self._drafts.clear()
        if self._structure.may_call_several or piece.index == 0:
            self._events.append(piece)

    def _think(self, text: str) -> None:
        if words := text.rstrip(SPACE):
            self._events.append(Text("".join(self._space) + words, self._reader.offset, True))
            self._space.clear()
        self._space.append(text[len(words) :])

    def _say(self, text: str) -> None:
        if text:
            self._events.append(Text(text, self._reader.offset))
