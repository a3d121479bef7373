"""Builds the grammar that constrains a chat response to its tools or its response format."""

import json

from ferrule.core.grammar import Grammar
from ferrule.frontend.chat.parser_config import SHORT_ID, ToolCallFormat
from ferrule.frontend.chat.request import ChatRequest, Function
from ferrule.frontend.chat.response_structure import ResponseStructure
from ferrule.frontend.params import StructuredOutputsParams
from ferrule.frontend.structured_output.definition import GrammarWriter, Part, literal
from ferrule.frontend.tokenizer import Tokenizer

_ANY_TEXT = "/(?s:.*)/"
_SPACE = r"/[ \n]{1,4}/?"


def response_grammar(
    chat: ChatRequest,
    structure: ResponseStructure,
    params: StructuredOutputsParams | None,
    tokenizer: Tokenizer,
) -> Grammar | None:
    """Returns the grammar for a response, or None if it is unconstrained.

    The reasoning is never constrained.
    """
    functions = chat.callable_functions
    limits_calls = chat.must_call or chat.limits_names or any(f.strict for f in functions)
    if params is None and not limits_calls:
        return None
    writer = _ResponseGrammarWriter(structure, tokenizer)
    if chat.must_call:
        answer = writer.calls(functions, is_forced=True)
    elif params is None:
        answer = writer.text_or_calls(functions)
    elif functions:
        answer = f"{writer.structured(params)} | {writer.calls(functions)}"
    else:
        answer = writer.structured(params)
    field = "tools" if params is None or chat.must_call else "structured_outputs"
    return writer.finish(f"{writer.reasoning()} ({answer})", field)


class _ResponseGrammarWriter(GrammarWriter):
    """Writes the Lark expressions for reasoning, text and tool calls."""

    def __init__(self, structure: ResponseStructure, tokenizer: Tokenizer) -> None:
        super().__init__()
        self._structure = structure
        self._tokenizer = tokenizer

    @property
    def _format(self) -> ToolCallFormat:
        assert self._structure.tool_format is not None
        return self._structure.tool_format

    def reasoning(self) -> str:
        if self._structure.reasoning == "never":
            return ""
        start, end = self._structure.think_tags
        rest = f"{self._text_through(end)} {_SPACE}"
        return rest if self._structure.reasoning == "begun" else f"({self._marker(start)} {rest})?"

    def calls(self, functions: list[Function], *, is_forced: bool = False) -> str:
        start = self._marker(self._format.start) + "?" * self._format.is_start_optional
        return f"{start} {self._after_start(functions, is_forced)}"

    def text_or_calls(self, functions: list[Function]) -> str:
        start = self._format.start
        if self._format.is_start_optional:
            text = self.rule("TEXT", rf"/\s*[^\s{{](?s:.*)/ & {self._text_without(start)}")
            return f"{text} | {self.calls(functions)}"
        calls = f"{self._text_through(start)} {self._after_start(functions, False)}"
        return f"{self._text_without(start)}? | {calls}"

    def _after_start(self, functions: list[Function], is_forced: bool) -> str:
        tool_format = self._format
        call = self.rule("call", " | ".join(self._call(f, is_forced) for f in functions))
        start = self._marker(tool_format.start)
        if tool_format.end:
            call = f'"\\n" {call} "\\n" {self._marker(tool_format.end)}'
            separator = f'"\\n" {start}'
        elif tool_format.arguments_marker:
            separator = start
        else:
            separator = '", "' if tool_format.is_array else '"; "'
        several = f"{call} ({separator} {call})*" if self._structure.may_call_several else call
        return f'" "? "[" {several} "]"' if tool_format.is_array else several

    def _call(self, function: Function, is_forced: bool) -> str:
        schema = function.arguments_schema if is_forced or function.strict else {"type": "object"}
        if schema is None:
            arguments = literal("{}")
        else:
            arguments = self.part(Part("json", schema, function.name, is_forced))
        if marker := self._format.arguments_marker:
            id_marker = self._format.id_marker
            call_id = f"({self._marker(id_marker)} /{SHORT_ID.pattern}/)?" if id_marker else ""
            return f"{literal(function.name)} {call_id} {self._marker(marker)} {arguments}"
        name = json.dumps(function.name, ensure_ascii=False)
        head = f'{{"name": {name}, "{self._format.arguments_key}": '
        return f'{literal(head)} {arguments} "}}"'

    def _marker(self, marker: str) -> str:
        """Matches a marker. An added token is named by id, since llguidance gives it no text."""
        token_id = self._tokenizer.added_id(marker)
        return literal(marker) if token_id is None else f"<[{token_id}]>"

    def _text_without(self, marker: str) -> str:
        """Matches any text without the marker. If that is a token, spelling it out is allowed."""
        if self._tokenizer.added_id(marker) is not None:
            return self.rule("TEXT", _ANY_TEXT)
        return self.rule("TEXT", f"{_ANY_TEXT} & ~({_ANY_TEXT} {literal(marker)} {_ANY_TEXT})")

    def _text_through(self, marker: str) -> str:
        """Matches any text up to and including the marker."""
        if self._tokenizer.added_id(marker) is None:
            return self.rule("through", f"{_ANY_TEXT} {literal(marker)}", "[lazy]")
        return f"{self._text_without(marker)}? {self._marker(marker)}"
