"""Builds the grammar that constrains a chat response to its tools or its response format."""

from collections.abc import Sequence
from dataclasses import asdict

from ferrule.core.errors import InvalidRequestError
from ferrule.core.grammar import Grammar
from ferrule.core.tool_format import (
    LiteralArguments,
    ToolCallFormat,
    bare_start_of,
    is_json_object,
    may_be_bare_json,
    words_of,
)
from ferrule.frontend.chat.call_ids import SHORT_ID
from ferrule.frontend.chat.parsers.literal_parser import escaped
from ferrule.frontend.chat.parsers.text_cursor import NOT_IN_NAMES
from ferrule.frontend.chat.request import ChatRequest, Function
from ferrule.frontend.chat.response_structure import ResponseStructure
from ferrule.frontend.params import StructuredOutputsParams
from ferrule.frontend.structured_output.definition import (
    ANY_TEXT,
    GrammarWriter,
    Part,
    Syntax,
    literal,
    spell,
)
from ferrule.frontend.tokenizer import Tokenizer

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
    if (params is None and not limits_calls) or structure.response_template is not None:
        return None
    writer = (_HarmonyWriter if structure.is_harmony else _ResponseWriter)(structure, tokenizer)
    if chat.must_call:
        answer = writer.calls(functions, is_forced=True)
    elif params is None:
        answer = writer.text_or_calls(functions)
    elif functions:
        answer = f"{writer.answer(params)} | {writer.calls(functions)}"
    else:
        answer = writer.answer(params)
    field = "tools" if params is None or chat.must_call else "structured_outputs"
    return writer.finish(f"{writer.reasoning()} ({answer})", field)


class _ResponseWriter(GrammarWriter):
    """Writes the Lark expressions for reasoning, text and tool calls."""

    def __init__(self, structure: ResponseStructure, tokenizer: Tokenizer) -> None:
        super().__init__()
        self._structure = structure
        self._argument_rules: dict[int, str] = {}  # by the function's id, so each compiles once
        self._tokens = tokenizer.control_tokens_in(structure.syntax)
        end_ids = tokenizer.control_tokens_in(" ".join(structure.end_tokens)).values()
        self._end_token = f"({' | '.join(f'<[{i}]>' for i in end_ids)})?" if end_ids else ""

    @property
    def _format(self) -> ToolCallFormat:
        assert self._structure.tool_format is not None
        return self._structure.tool_format

    def reasoning(self) -> str:
        if self._structure.reasoning == "never":
            return ""
        start, end = self._structure.think_tags
        rest = f"{self._text_through(end)} {_SPACE}"
        if self._structure.reasoning == "begun":
            return rest
        return f'("\\n"? {self._spell(start)} {rest})?'  # GLM-4.5 starts with a newline

    def answer(self, params: StructuredOutputsParams) -> str:
        return self.structured(params)

    def calls(self, functions: list[Function], *, is_forced: bool = False) -> str:
        start = self._spell(self._format.start)
        if may_be_bare_json(self._format):
            start = f"({start})?"
        return f"{start} {self._after_start(functions, is_forced)}"

    def text_or_calls(self, functions: list[Function]) -> str:
        start = self._format.start
        if may_be_bare_json(self._format):
            text = self.rule("TEXT", rf"/\s*[^\s{{](?s:.*)/ & {self._text_without(start)}")
            return f"{text} | {self.calls(functions)}"
        calls = f"{self._text_through(start)} {self._after_start(functions, False)}"
        if bare := bare_start_of(self._format):
            rest = self._format.calls[0].partition(bare)[2]
            first = self._any_call(functions, False, [rest])
            calls += f" | {self._text_through(bare)} {self._after_start(functions, False, first)}"
        return f"{self._text_without(start)}? | {calls}"

    def _after_start(self, functions: list[Function], is_forced: bool, first: str = "") -> str:
        """Matches all of a response's calls. `first` stands in for the first call, if given."""
        tool_format = self._format
        call = self._any_call(functions, is_forced, tool_format.calls)
        blocks, space = self._block(first or call, call), _SPACE if tool_format.end else ""
        if self._structure.may_call_several and tool_format.separator is None:
            blocks += f" ({space} {self._spell(tool_format.start)} {self._block(call, call)})*"
        # Some templates write a newline after the last call too, which must not force another.
        return f"{blocks} {space} {self._end_token}"

    def _block(self, first: str, later: str) -> str:
        """Matches the calls after one start marker, and the end marker."""
        tool_format, calls = self._format, first
        if self._structure.may_call_several and tool_format.separator is not None:
            calls += f" ({self._spell(tool_format.separator)} {later})*"
        if tool_format.is_list:
            calls = f'" "? "[" {calls} "]"'
        return self.rule("block", f"{calls} {self._spell(tool_format.end)}")

    def _any_call(self, functions: list[Function], is_forced: bool, patterns: Sequence[str]) -> str:
        tool_format, calls = self._format, []
        call_id = "/[0-9]{1,6}/" if tool_format.ids == "numbered" else f"/{SHORT_ID.pattern}/"
        for function in functions:
            if id(function) not in self._argument_rules:
                self._argument_rules[id(function)] = self._arguments(function, is_forced)
            name, arguments = literal(self._name(function)), self._argument_rules[id(function)]
            for head, _, tail in (call.partition("{arguments}") for call in patterns):
                head = self._spell(head, name=name, id=call_id)
                calls.append(f"{head} {arguments} {self._spell(tail)}")
        return self.rule("call", " | ".join(calls))

    def _name(self, function: Function) -> str:
        """Returns a function's name as the format writes it."""
        name, call = function.name, self._format.calls[0]
        if is_json_object(self._format):
            return escaped(name)
        following = words_of(call.partition("{name}")[2])[0]
        forbidden = NOT_IN_NAMES + (" " if self._structure.is_harmony else "")
        for text in [*forbidden, following]:
            if text in name or name != name.strip():
                raise InvalidRequestError(
                    f"tools: this model's format of calls cannot hold the name {name!r}", "tools"
                )
        return name

    def _arguments(self, function: Function, is_forced: bool) -> str:
        schema = function.arguments_schema if is_forced or function.strict else {"type": "object"}
        arguments = self._format.arguments
        if schema is not None:
            syntax = Syntax(asdict(arguments), self._tokens) if arguments else None
            return self.part(Part("json", schema, function.name, is_forced, syntax))
        if isinstance(arguments, LiteralArguments):
            return self._spell(arguments.opening + arguments.closing)
        return "" if arguments else literal("{}")

    def _spell(self, pattern: str, **fields: str) -> str:
        return spell(pattern, self._tokens, lambda body: self.rule("TEXT", body), **fields) or '""'

    def _has_token(self, marker: str) -> bool:
        return any(token in marker for token in self._tokens)

    def _text_without(self, marker: str) -> str:
        """Matches any text without the marker. If that has a token, spelling it out is allowed."""
        if self._has_token(marker):
            return self.rule("TEXT", ANY_TEXT)
        return self.rule("TEXT", f"{ANY_TEXT} & ~({ANY_TEXT} {literal(marker)} {ANY_TEXT})")

    def _text_through(self, marker: str) -> str:
        """Matches any text up to and including the marker."""
        if self._has_token(marker):
            return self._spell("{text}" + marker, text=ANY_TEXT)
        return self.rule("through", f"{ANY_TEXT} {literal(marker)}", "[lazy]")


class _HarmonyWriter(_ResponseWriter):
    """Writes the same expressions as Harmony messages. A response holds at most one call."""

    def reasoning(self) -> str:
        if self._structure.reasoning == "begun":
            return self._rest_of_message()
        # Without a reasoning parser, the analysis would be part of the answer.
        if self._structure.reasoning == "never" or self._is_in_answer:
            return ""
        return f"({self._header('analysis')} {self._rest_of_message()})?"

    def answer(self, params: StructuredOutputsParams) -> str:
        return f"{self._final_header()} {self.structured(params)} {self._end_token}"

    def calls(self, functions: list[Function], *, is_forced: bool = False) -> str:
        opening = self._spell("<|end|><|start|>assistant") if self._is_in_answer else ""
        call = self._any_call(functions, is_forced, self._format.calls)
        return f"{opening} {call} {self._end_token}"

    def text_or_calls(self, functions: list[Function]) -> str:
        text = self._text_without("<|end|>")
        preamble = f"({self._header('commentary')} {self._rest_of_message()})?"
        if self._is_in_answer:
            preamble = f"{text}?"
        return (
            f"{self._final_header()} {text}? {self._end_token} | {preamble} {self.calls(functions)}"
        )

    @property
    def _is_in_answer(self) -> bool:
        """Whether the prompt ends inside the answer's message, which then needs no header."""
        return self._structure.is_continued and self._structure.reasoning != "begun"

    def _header(self, channel: str) -> str:
        return self._spell(f"<|channel|>{channel}<|message|>")

    def _final_header(self) -> str:
        if self._is_in_answer:
            return ""
        return f"({self._header('final')} | {self._header('final <|constrain|>json')})"

    def _rest_of_message(self) -> str:
        return f"{self._text_through('<|end|>')} {self._spell('<|start|>assistant')}"
