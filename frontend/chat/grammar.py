"""The grammar that holds a chat's reply to its tools or its response format."""

import json

from ferrule.core.grammar import Grammar
from ferrule.frontend.chat.parser_config import SHORT_ID, CallFormat
from ferrule.frontend.chat.request import ChatRequest, Function
from ferrule.frontend.chat.response_structure import ResponseStructure
from ferrule.frontend.params import StructuredOutputsParams
from ferrule.frontend.structured_output.definition import GrammarWriter, Part, literal
from ferrule.frontend.tokenizer import Tokenizer

_ANY_TEXT = "/(?s:.*)/"
_SPACE = r"/[ \n]{1,4}/?"


def reply_grammar(
    chat: ChatRequest,
    structure: ResponseStructure,
    form: StructuredOutputsParams | None,
    tokenizer: Tokenizer,
) -> Grammar | None:
    """None if the model is free. Its reasoning always is."""
    functions = chat.callable_functions
    limits_calls = chat.must_call or chat.limits_names or any(f.strict for f in functions)
    if form is None and not limits_calls:
        return None
    writer = _ReplyWriter(structure, tokenizer)
    if chat.must_call:
        answer = writer.calls(functions, is_forced=True)
    elif form is None:
        answer = writer.text_or_calls(functions)
    elif functions:
        answer = f"{writer.structured(form)} | {writer.calls(functions)}"
    else:
        answer = writer.structured(form)
    field = "tools" if form is None or chat.must_call else "structured_outputs"
    return writer.finish(f"{writer.reasoning()} ({answer})", field)


class _ReplyWriter(GrammarWriter):
    def __init__(self, structure: ResponseStructure, tokenizer: Tokenizer) -> None:
        super().__init__()
        self._structure = structure
        self._tokenizer = tokenizer

    @property
    def _format(self) -> CallFormat:
        assert self._structure.calls is not None
        return self._structure.calls

    def reasoning(self) -> str:
        if self._structure.reasoning == "never":
            return ""
        opener, closer = self._structure.think_tags
        rest = f"{self._text_through(closer)} {_SPACE}"
        return rest if self._structure.reasoning == "begun" else f"({self._marker(opener)} {rest})?"

    def calls(self, functions: list[Function], *, is_forced: bool = False) -> str:
        opener = self._marker(self._format.opener) + "?" * self._format.is_opener_optional
        return f"{opener} {self._after_opener(functions, is_forced)}"

    def text_or_calls(self, functions: list[Function]) -> str:
        opener = self._format.opener
        if self._format.is_opener_optional:
            text = self.rule("TEXT", rf"/\s*[^\s{{](?s:.*)/ & {self._text_without(opener)}")
            return f"{text} | {self.calls(functions)}"
        calls = f"{self._text_through(opener)} {self._after_opener(functions, False)}"
        return f"{self._text_without(opener)}? | {calls}"

    def _after_opener(self, functions: list[Function], is_forced: bool) -> str:
        calls = self._format
        call = self.rule("call", " | ".join(self._call(f, is_forced) for f in functions))
        opener = self._marker(calls.opener)
        if calls.closer:
            call = f'"\\n" {call} "\\n" {self._marker(calls.closer)}'
            separator = f'"\\n" {opener}'
        elif calls.arguments_marker:
            separator = opener
        else:
            separator = '", "' if calls.is_listed else '"; "'
        several = f"{call} ({separator} {call})*" if self._structure.may_call_several else call
        return f'" "? "[" {several} "]"' if calls.is_listed else several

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
        """To llguidance, an added token matches no text, so it is named by its id."""
        token_id = self._tokenizer.added_id(marker)
        return literal(marker) if token_id is None else f"<[{token_id}]>"

    def _text_without(self, marker: str) -> str:
        """A marker that is an added token may be spelled out: the parser takes that for text."""
        if self._tokenizer.added_id(marker) is not None:
            return self.rule("TEXT", _ANY_TEXT)
        return self.rule("TEXT", f"{_ANY_TEXT} & ~({_ANY_TEXT} {literal(marker)} {_ANY_TEXT})")

    def _text_through(self, marker: str) -> str:
        if self._tokenizer.added_id(marker) is None:
            return self.rule("through", f"{_ANY_TEXT} {literal(marker)}", "[lazy]")
        return f"{self._text_without(marker)}? {self._marker(marker)}"
