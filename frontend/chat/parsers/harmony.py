"""Parses a response in Harmony, gpt-oss's format: messages, each with a header and a body.

<|channel|>analysis<|message|>REASONING<|end|><|start|>assistant
<|channel|>commentary<|message|>TEXT BEFORE A CALL<|end|><|start|>assistant
<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS<|call|>
<|channel|>final<|message|>TEXT<|return|>
"""

import re
from collections.abc import Collection
from functools import partial

from ferrule.frontend.chat.parsers.parser import CursorParser
from ferrule.frontend.chat.parsers.text_cursor import Parsing, TextCursor
from ferrule.frontend.chat.request import MAX_NAME_LENGTH
from ferrule.frontend.chat.response_structure import ResponseStructure
from ferrule.frontend.delta import ToolCall, ToolCallEnd

_START, _CHANNEL, _MESSAGE = "<|start|>", "<|channel|>", "<|message|>"
_ANALYSIS = f"{_CHANNEL}analysis"
_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_BODY_ENDS = (*_ENDS, _START, _CHANNEL)
_MAX_HEADER_LENGTH = 2 * MAX_NAME_LENGTH
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")
_ROLE_AND_CHANNEL = re.compile(r"\s*(<\|start\|>\w*)?\s*(<\|channel\|>\w*)?\s*")


class HarmonyParser(CursorParser):
    """Reads each message as reasoning, text or a call, by its channel and its recipient."""

    def __init__(self, structure: ResponseStructure, tokens: Collection[str]) -> None:
        super().__init__(structure, TextCursor([*_BODY_ENDS, _MESSAGE], tokens))
        self._num_calls = 0

    def _parse(self) -> Parsing[None]:
        cursor, structure = self._cursor, self._structure
        if structure.reasoning == "begun":
            header = _ANALYSIS
        else:
            header = "" if structure.is_continued else (yield from self._header())
        was_reasoning = None
        while True:
            if (name := self._function_name(header)) is not None:
                yield from self._call(name)
                was_reasoning = None
            else:
                is_reasoning = _ANALYSIS in header and structure.reasoning != "never"
                add_text = partial(self._add_text, is_reasoning=is_reasoning)
                if (yield from cursor.peek()) and not (yield from cursor.first_at(_BODY_ENDS)):
                    if is_reasoning == was_reasoning:
                        add_text("\n")
                    was_reasoning = is_reasoning
                yield from cursor.copy_until(_BODY_ENDS, add_text)
            while marker := (yield from cursor.first_at(_ENDS)):
                yield from cursor.accept(marker)
            cursor.collect()
            if not (yield from cursor.peek()):
                return
            header = yield from self._header()

    def _header(self) -> Parsing[str]:
        """Reads a message's header. Without `<|message|>`, it is only the role and the channel."""
        cursor, header = self._cursor, ""
        yield from cursor.skip()
        is_header = yield from cursor.first_at([_START, _CHANNEL, "to="])
        cursor.rewind(0)
        while is_header and len(header) < _MAX_HEADER_LENGTH:
            if (yield from cursor.accept(_MESSAGE)):
                return cursor.collect()
            if (yield from cursor.first_at(_ENDS)) or not (character := (yield from cursor.take())):
                break
            header += character
        cursor.rewind(0)
        if match := is_header and _ROLE_AND_CHANNEL.match(header):
            yield from cursor.accept(match[0])
        return cursor.collect()

    def _function_name(self, header: str) -> str | None:
        """Returns the function that a message goes to. A built-in tool, like `python`, is none."""
        if self._structure.tool_format is None or not (recipient := _RECIPIENT.search(header)):
            return None
        name = recipient[1].removeprefix("functions.")
        return (
            name if name and (name != recipient[1] or name in self._structure.functions) else None
        )

    def _call(self, name: str) -> Parsing[None]:
        cursor, index = self._cursor, self._num_calls
        self._num_calls += 1
        self._add_to_call(ToolCall(index, self._ids.new(name), name, ""))

        def add_arguments(text: str) -> None:
            if text:
                self._add_to_call(ToolCall(index, None, None, text))

        yield from cursor.skip()
        cursor.collect()
        if (yield from cursor.peek()) == "{":
            is_complete = yield from cursor.copy_json_value(add_arguments)
            yield from cursor.skip()
            cursor.collect()
        else:  # no arguments, or the raw text that the model also sends to its built-in tools
            start = cursor.offset
            marker = yield from cursor.copy_until(_BODY_ENDS, add_arguments)
            is_complete = marker is not None or not cursor.is_cut
            if cursor.offset == start:  # clients read empty arguments as `{}`, and run the call
                add_arguments("{}" if is_complete else "{")
        self._add_to_call(ToolCallEnd(is_complete))
        yield from cursor.copy_until(_BODY_ENDS, self._add_text)
