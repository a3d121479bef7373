"""Parses a call's arguments, in each syntax, into JSON text that streams."""

from abc import ABC, abstractmethod

from ferrule.core.tool_format import LiteralArguments, TaggedArguments, ToolCallFormat, words_of
from ferrule.frontend.chat.parsers.literal_parser import LiteralParser, escaped
from ferrule.frontend.chat.parsers.text_cursor import Parsing, Sink, TextCursor
from ferrule.frontend.chat.parsers.typed_value import TypedValue
from ferrule.frontend.structured_output.argument_types import ArgumentTypes, ValueType


class ArgumentParser(ABC):
    """Reads the `{arguments}` of a format's calls."""

    def __init__(self, cursor: TextCursor, tool_format: ToolCallFormat) -> None:
        self._cursor = cursor
        tail = tool_format.calls[0].partition("{arguments}")[2]
        self._closings = [words[0] for words in map(words_of, (tail, tool_format.end)) if words]

    @abstractmethod
    def is_at_start(self) -> Parsing[bool]:
        """Whether arguments come next, so that what came before them is a call."""

    @abstractmethod
    def parse(self, types: ArgumentTypes, sink: Sink) -> Parsing[bool]:
        """Passes the arguments to `sink`, and returns whether they were complete.

        If they are malformed or cut short, the JSON is left unclosed, so that no client runs a call
        with only some of its arguments. What could not be read stays unread.
        """


def argument_parser(
    cursor: TextCursor, tool_format: ToolCallFormat, *, has_grammar: bool
) -> ArgumentParser:
    match tool_format.arguments:
        case TaggedArguments() as tagged:
            return _TaggedParser(cursor, tool_format, tagged, has_grammar=has_grammar)
        case LiteralArguments() as syntax:
            return _LiteralArgumentParser(cursor, tool_format, syntax)
    return _JsonParser(cursor, tool_format)


class _JsonParser(ArgumentParser):
    def is_at_start(self) -> Parsing[bool]:
        return (yield from self._cursor.first_at(["{", *self._closings])) is not None

    def parse(self, types: ArgumentTypes, sink: Sink) -> Parsing[bool]:
        if (yield from self._cursor.peek()) == "{":
            return (yield from self._cursor.copy_json_value(sink))
        sink("{}")
        return True


class _TaggedParser(ArgumentParser):
    def __init__(
        self,
        cursor: TextCursor,
        tool_format: ToolCallFormat,
        tagged: TaggedArguments,
        *,
        has_grammar: bool,
    ) -> None:
        super().__init__(cursor, tool_format)
        self._has_grammar = has_grammar
        self._head, _, self._tail = tagged.pattern.partition("{value}")
        self._start = tool_format.start
        self._followers = [words_of(self._head)[0], *self._closings]
        self._value_ends = (words_of(self._tail)[0], *self._followers)
        call_head, _, call_tail = tool_format.calls[0].partition("{arguments}")
        between = tool_format.separator
        if between is None:
            between = tool_format.end + tool_format.start
        self._ending = call_tail + tool_format.end
        self._next_call = call_tail + between + call_head

    def is_at_start(self) -> Parsing[bool]:
        return (yield from self._cursor.first_at(self._followers)) is not None

    def parse(self, types: ArgumentTypes, sink: Sink) -> Parsing[bool]:
        cursor, comma, unwritten = self._cursor, "", set(types.declared)
        sink("{")
        while (head := (yield from cursor.match(self._head))) is not None:
            unwritten.discard(head["key"])
            sink(f'{comma}"{escaped(head["key"])}": ')
            comma = ", "
            is_string = head["is_string"] == "true" if "is_string" in head else None
            value = TypedValue(types.of(head["key"]), sink, is_string=is_string)
            if not (yield from self._value(value, unwritten)):
                value.cut()
                return False
            value.finish()
        yield from cursor.skip()
        has_ended = not (yield from cursor.peek()) and not cursor.is_cut
        if has_ended or (yield from cursor.first_at([*self._closings, self._start])):
            sink("}")
            return True
        return False

    def _value(self, value: TypedValue, unwritten: set[str]) -> Parsing[bool]:
        """Reads a value and its closing tag, and drops only the newlines that the pattern has."""
        cursor, newline = self._cursor, ""
        if self._head.endswith("\n"):
            yield from cursor.accept("\n")
        while (yield from cursor.peek()):
            if (yield from cursor.first_at(self._value_ends)) and (
                (yield from self._closing_tag()) or (yield from self._lacks_closing_tag(unwritten))
            ):
                return True
            text = newline + (yield from cursor.take_run(self._value_ends))
            newline = "\n" if text[-1] == self._tail[0] == "\n" else ""
            value.add(text.removesuffix(newline))
        value.add(newline)
        return False

    def _closing_tag(self) -> Parsing[bool]:
        """Reads the closing tag, unless what follows shows that it is part of the value."""
        cursor, mark = self._cursor, self._cursor.mark()
        if (yield from cursor.match(self._tail)) is not None:
            yield from cursor.skip()
            if not (yield from cursor.peek()):
                return True
            if (yield from cursor.first_at([*self._followers, self._start], or_ends_in=True)):
                return True
        cursor.rewind(mark)
        return False

    def _lacks_closing_tag(self, unwritten: set[str]) -> Parsing[bool]:
        """Whether an `unwritten` argument, the next call or the end of the last one comes next."""
        cursor = self._cursor
        if self._has_grammar:  # which took all that for part of the value
            return False
        if head := (yield from cursor.look_ahead(cursor.match(self._head))):
            return head["key"] in unwritten
        if (yield from cursor.look_ahead(cursor.match(self._next_call))):
            return True
        return (yield from cursor.look_ahead(self._is_at_last_ending()))

    def _is_at_last_ending(self) -> Parsing[bool]:
        if (yield from self._cursor.match(self._ending)) is None:
            return False
        yield from self._cursor.skip()
        return not (yield from self._cursor.peek()) and not self._cursor.is_cut


class _LiteralArgumentParser(ArgumentParser):
    def __init__(
        self, cursor: TextCursor, tool_format: ToolCallFormat, syntax: LiteralArguments
    ) -> None:
        super().__init__(cursor, tool_format)
        self._syntax = syntax
        self._literals = LiteralParser(cursor, syntax.quote)

    def is_at_start(self) -> Parsing[bool]:
        return (yield from self._cursor.is_at(self._syntax.opening))

    def parse(self, types: ArgumentTypes, sink: Sink) -> Parsing[bool]:
        cursor, syntax, comma = self._cursor, self._syntax, ""
        yield from cursor.accept(syntax.opening)
        sink("{")
        while (yield from cursor.match(syntax.closing)) is None:
            yield from cursor.skip()
            if (key := (yield from self._literals.key(syntax.assignment))) is None:
                return False
            sink(f'{comma}"{escaped(key)}": ')
            comma = ", "
            if not (yield from self._value(types.of(key), sink)):
                return False
            yield from cursor.match(syntax.separator)
        sink("}")
        return True

    def _value(self, value_type: ValueType, sink: Sink) -> Parsing[bool]:
        literals = self._literals
        value = TypedValue(value_type, sink, is_string=True)
        if (yield from literals.is_at_string()):
            is_complete = yield from literals.string(value.add, self._is_after_value)
        elif (yield from self._cursor.look_ahead(self._lacks_opening_quote(value_type))):
            is_complete = yield from literals.rest_of_raw_string(value.add)
        elif word := (yield from literals.word()):
            value, is_complete = TypedValue(value_type, sink, is_string=False), True
            value.add(word)
        else:
            return (yield from literals.value(sink))
        if is_complete:
            value.finish()
        else:
            value.cut()
        return is_complete

    def _lacks_opening_quote(self, value_type: ValueType) -> Parsing[bool]:
        """Whether a string comes next without its first quote, which Gemma often leaves out."""
        if self._syntax.quote is None or "string" not in value_type.types:
            return False
        if (yield from self._cursor.first_at("[{")):
            return False
        return not ((yield from self._literals.word()) and (yield from self._is_after_value()))

    def _is_after_value(self) -> Parsing[bool]:
        """Whether a quote has ended its string. Some templates do not escape the quotes in one."""
        cursor, syntax = self._cursor, self._syntax
        has_separator = (yield from cursor.match(syntax.separator)) is not None
        if (yield from cursor.match(syntax.closing)) is not None:
            yield from cursor.skip()
            return bool((yield from cursor.first_at(["]", ",", *self._closings], or_ends_in=True)))
        yield from cursor.skip()
        if has_separator and (yield from self._literals.key(syntax.assignment)) is not None:
            return True
        if has_separator:  # the text may end inside the next key
            yield from cursor.take_word("\n'\"")
        return not (yield from cursor.peek())
