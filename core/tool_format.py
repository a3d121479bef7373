"""Describes how a model writes tool calls, as data that the parser and the grammar both follow.

A pattern is the text as the model writes it, with placeholders such as `{name}` for what varies.
The parser takes any whitespace around a pattern's tags, and the grammar takes it as written.
"""

import re
from dataclasses import dataclass
from functools import cache
from typing import Literal

_PLACEHOLDER = r"\{(?:name|id|arguments|key|is_string|value)\}"


@dataclass(frozen=True, slots=True)
class TaggedArguments:
    """Arguments that each have their own tags. A string is raw text, and other values are JSON."""

    pattern: str
    """One argument: `{key}`, then maybe `{is_string}` (`true` or `false`), then `{value}`."""

    def __post_init__(self) -> None:
        _check_placeholders(self.pattern, "{key}", "{is_string}?", "{value}")
        if not re.search(r"\S\n?\{value\}\n?\S", self.pattern):
            raise ValueError(f"{self.pattern!r} needs a tag on each side of {{value}}")


@dataclass(frozen=True, slots=True)
class LiteralArguments:
    """Arguments as in a programming language, such as `(city='Oslo', days=[1, 2])`."""

    opening: str = "("
    assignment: str = "="
    separator: str = ", "
    closing: str = ")"
    quote: str | None = None
    """The marker on both sides of a string with no escapes. By default, strings are Python's."""
    sorts_keys: bool = False
    """Whether the model writes keys in alphabetical order, and not in the schema's."""


@dataclass(frozen=True, slots=True)
class ToolCallFormat:
    """How a model family writes tool calls: `start`, one or more `calls`, and `end`."""

    name: str
    """The value of `--tool-call-parser`. The variants of a format share it."""
    start: str
    calls: tuple[str, ...]
    """The patterns of one call: `{name}`, maybe `{id}`, then `{arguments}`. The usual one first."""
    end: str = ""
    arguments: TaggedArguments | LiteralArguments | None = None
    """How `{arguments}` is written. By default it is a JSON object."""
    separator: str | None = None
    """What stands between two calls. By default each call has a `start` and an `end` of its own."""
    is_list: bool = False
    """Whether the calls are in square brackets."""
    is_start_optional: bool = False
    """Whether a call of a listed function needs no `start`. A JSON one must then open the reply."""
    ids: Literal["any", "short", "numbered"] = "any"
    """What the template needs: nine letters and digits, or `functions.NAME:N` with N as `{id}`."""
    end_tokens: tuple[str, ...] = ()
    """Tokens that end a reply, even if the checkpoint does not list them as EOS tokens."""
    think_tags: tuple[str, str] | None = None
    """The markers around the reasoning, if the family has its own."""

    def __post_init__(self) -> None:
        if not self.start or self.start != self.start.strip():
            raise ValueError(f"start must be a marker with no space around it, not {self.start!r}")
        if isinstance(self.calls, str) or not self.calls:
            raise ValueError("calls must be a tuple of one or more patterns")
        for pattern in self.calls:
            _check_placeholders(pattern, "{name}", "{id}?", "{arguments}")


def syntax_of(tool_format: ToolCallFormat) -> str:
    """Returns all of a format's patterns and markers as one text."""
    texts = [tool_format.start, *tool_format.calls, tool_format.separator or "", tool_format.end]
    match tool_format.arguments:
        case TaggedArguments(pattern):
            texts.append(pattern)
        case LiteralArguments(opening, assignment, separator, closing, quote):
            texts += [opening, assignment, separator, closing, quote or ""]
    return " ".join(texts)


def markers_of(tool_format: ToolCallFormat) -> list[str]:
    """Returns a format's tags, such as `<tool_call>`, `<function=` and `[ARGS]`."""
    tags = [word for word in words_of(syntax_of(tool_format)) if re.match(r"[<\[]..", word)]
    return list(dict.fromkeys([tool_format.start, *tags]))


def is_json_object(tool_format: ToolCallFormat) -> bool:
    """Whether a whole call is one JSON object, which holds the name and the arguments."""
    return tool_format.calls[0].lstrip().startswith('{"')


def may_be_bare_json(tool_format: ToolCallFormat) -> bool:
    """Whether a JSON object that opens the reply can be a call, with no marker before it."""
    return tool_format.is_start_optional and is_json_object(tool_format)


def bare_start_of(tool_format: ToolCallFormat) -> str:
    """Returns the text that opens a call anywhere without `start`, or "" if there is none."""
    if not tool_format.is_start_optional or is_json_object(tool_format):
        return ""
    return tool_format.calls[0].partition("{name}")[0].lstrip()


@cache
def words_of(pattern: str) -> tuple[str, ...]:
    """Splits a pattern into placeholders and words. Whitespace may stand between any two."""
    pieces = re.split(f"({_PLACEHOLDER})", pattern)
    return tuple(word for piece in pieces for word in re.findall(r"<[^<>\s]*>?|[^<\s]+", piece))


def is_placeholder(word: str) -> bool:
    return re.fullmatch(_PLACEHOLDER, word) is not None


def _check_placeholders(pattern: str, *expected: str) -> None:
    """Checks a pattern's placeholders and their order. One that ends in `?` is optional."""
    found = re.findall(_PLACEHOLDER, pattern)
    wanted = [each.rstrip("?") for each in expected if each[-1] != "?" or each[:-1] in found]
    if found != wanted:
        raise ValueError(f"{pattern!r} must have {', '.join(wanted)}, once each and in that order")
