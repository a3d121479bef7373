"""Describes the grammar of a reply: Ferrule's own Lark rules, around the parts that a user wrote.

The front only copies those parts. They are first read in the trial's process, under its limits.
"""

import json
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from ferrule.core.errors import InvalidRequestError
from ferrule.core.grammar import Grammar

if TYPE_CHECKING:
    from ferrule.frontend.params import StructuredOutputsParams

# Forcing looks ahead through all text that has no alternative, which has no bound on its cost.
_OPTIONS = '%llguidance {"no_forcing": true}'


class Part(NamedTuple):
    """What a user wrote. The top grammar calls it `@part_0`, `@part_1` and so on."""

    kind: Literal["json", "regex", "choice", "grammar"]
    content: Any
    tool: str | None = None
    is_forced: bool = True
    """If not, what cannot be enforced is left out, where otherwise it is refused."""


class GrammarWriter:
    """Methods return Lark expressions. What a user wrote stays in a grammar of its own."""

    def __init__(self) -> None:
        self._rules: list[str] = []
        self._parts: list[Part] = []

    def finish(self, start: str, field: str) -> Grammar:
        top = "\n".join([_OPTIONS, f"start: {start}", *self._rules])
        try:
            return Grammar(json.dumps([top, self._parts], allow_nan=False), field)
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidRequestError(f"{field}: it is not JSON ({error})", field) from None

    def rule(self, name: str, body: str, options: str = "") -> str:
        """A name in capitals makes a terminal."""
        name = f"{name}_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name

    def part(self, part: Part) -> str:
        self._parts.append(part)
        return f"@part_{len(self._parts) - 1}"

    def structured(self, form: "StructuredOutputsParams") -> str:
        if form.regex is not None:
            return self.part(Part("regex", form.regex))
        if form.choice is not None:
            return self.part(Part("choice", form.choice))
        if form.grammar is not None:
            return self.part(Part("grammar", form.grammar))
        return self.part(Part("json", {"type": "object"} if form.json_object else form.schema_))


def literal(text: str) -> str:
    return json.dumps(text)
