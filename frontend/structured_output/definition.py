"""Writes a response's grammar: Ferrule's own Lark rules around the parts that a user wrote.

The frontend only copies those parts. They are first parsed in the compile check, under its limits.
"""

import json
import re
from collections.abc import Callable, Mapping
from itertools import groupby
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from ferrule.core.errors import InvalidRequestError
from ferrule.core.grammar import Grammar

if TYPE_CHECKING:
    from ferrule.frontend.params import StructuredOutputsParams

# Forcing looks ahead through all text that has no alternative, which has no bound on its cost.
_OPTIONS = '%llguidance {"no_forcing": true}'

ANY_TEXT = "/(?s:.*)/"


class Syntax(NamedTuple):
    """How a model writes arguments that are not JSON, as plain data."""

    arguments: dict[str, Any]
    """The fields of a `TaggedArguments` or of a `LiteralArguments`."""
    tokens: dict[str, int]
    """The ids of the control tokens in them."""


class Part(NamedTuple):
    """A user's schema, regex, choices or grammar. The top grammar refers to it as `@part_N`."""

    kind: Literal["json", "regex", "choice", "grammar"]
    content: Any
    tool: str | None = None
    """The name of the tool, if this is the schema of its parameters."""
    is_forced: bool = True
    """Whether what cannot be enforced is refused. Otherwise it is left out, with a warning."""
    syntax: Syntax | None = None


class GrammarWriter:
    """Collects the rules and parts of one grammar. Its methods return Lark expressions."""

    def __init__(self) -> None:
        self._rules: list[str] = []
        self._parts: list[Part] = []

    def finish(self, start: str, field: str) -> Grammar:
        """Returns the grammar whose start rule is `start`. Errors name the request's `field`."""
        top = "\n".join([_OPTIONS, f"start: {start}", *self._rules])
        try:
            return Grammar(json.dumps([top, self._parts], allow_nan=False), field)
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidRequestError(f"{field}: it is not JSON ({error})", field) from None

    def rule(self, name: str, body: str, options: str = "") -> str:
        """Adds a rule, or a terminal if `name` is in capitals, and returns its unique name."""
        name = f"{name}_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name

    def part(self, part: Part) -> str:
        self._parts.append(part)
        return f"@part_{len(self._parts) - 1}"

    def structured(self, params: "StructuredOutputsParams") -> str:
        """Adds the part that a request's `structured_outputs` asks for."""
        if params.regex is not None:
            return self.part(Part("regex", params.regex))
        if params.choice is not None:
            return self.part(Part("choice", params.choice))
        if params.grammar is not None:
            return self.part(Part("grammar", params.grammar))
        return self.part(Part("json", {"type": "object"} if params.json_object else params.schema_))


def literal(text: str) -> str:
    """Quotes text as a Lark string."""
    return json.dumps(text)


def spell(
    pattern: str, tokens: Mapping[str, int], terminal: Callable[[str], str], **fields: str
) -> str:
    """Matches a pattern. `fields` are the terminal expressions for its placeholders.

    Each of `tokens` is named by its id. `terminal` names all that lies between two of them, since
    the lexer is greedy, and would take the start of one terminal for more of the one before it.
    """
    expressions = {f"{{{name}}}": f"({expression})" for name, expression in fields.items()}
    separators = map(re.escape, [*sorted(tokens, key=len, reverse=True), *expressions])
    pieces = filter(None, re.split(f"({'|'.join(separators) or '$'})", pattern))
    return " ".join(
        " ".join(f"<[{tokens[piece]}]>" for piece in run)
        if are_tokens
        else terminal(" ".join(expressions.get(piece) or literal(piece) for piece in run))
        for are_tokens, run in groupby(pieces, tokens.__contains__)
    )
