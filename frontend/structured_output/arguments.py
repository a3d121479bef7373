"""Makes the grammar of a tool's arguments, for the formats that do not write them as JSON.

Whatever it allows, `chat/parsers/argument_parser.py` reads back as arguments that fit the schema.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from ferrule.core.tool_format import LiteralArguments, TaggedArguments, words_of
from ferrule.frontend.structured_output.argument_types import (
    NUMBER,
    SPELLINGS,
    ArgumentTypes,
    ValueType,
    argument_types,
)
from ferrule.frontend.structured_output.branches import Branch, branches_of, without_enum
from ferrule.frontend.structured_output.definition import ANY_TEXT, Syntax, literal, spell
from ferrule.frontend.structured_output.matcher import GrammarError
from ferrule.frontend.structured_output.numbers import RuleWriter
from ferrule.frontend.structured_output.raw_strings import raw_string, regex, searching
from ferrule.frontend.structured_output.schema import Schema
from ferrule.frontend.structured_output.unions import Node

_KEY_CHARACTER = r"""[^\s<>,(){}\[\]'":=]"""
_PLAIN_KEY = f"{_KEY_CHARACTER}( ?{_KEY_CHARACTER}){{0,127}}"
_PYTHON_STRING = r"""'([^'\\\n]|\\['"\\nrt])*'"""

_Member = Callable[[str | None, str, Node], list[str]]
"""Given a key (None for an undeclared one), its terminal and its schema, returns its spellings."""


def arguments_grammar(schema: Schema, original: dict[str, Any], syntax: Syntax) -> dict[str, Any]:
    """Returns the arguments as an entry of llguidance's `grammars`, or raises `GrammarError`."""
    writer: RuleWriter
    if "pattern" in syntax.arguments:
        tagged = TaggedArguments(**syntax.arguments)
        writer = _TaggedWriter(schema, syntax.tokens, tagged, argument_types(original))
    else:
        writer = _LiteralWriter(schema, syntax.tokens, LiteralArguments(**syntax.arguments))
    return {"lark_grammar": writer.grammar()}


class _ArgumentsWriter(RuleWriter, ABC):
    """Writes the rules for an object's members. Methods return Lark expressions."""

    def __init__(self, schema: Schema, tokens: Mapping[str, int]) -> None:
        super().__init__(schema)
        self._tokens = tokens

    @abstractmethod
    def _arguments(self, branch: Branch) -> str:
        """Matches the arguments of a call."""

    def _start(self) -> str:
        objects = [b for b in self._branches(self._schema.root) if b["type"] == "object"]
        return self._either([self._arguments(each) for b in objects for each in without_enum(b)])

    def _branches(self, node: Node) -> list[Branch]:
        return branches_of(node, self._schema.definitions)

    def _spell(self, pattern: str, **fields: str) -> str:
        return spell(pattern, self._tokens, lambda body: self._rule(body, "TEXT"), **fields)

    def _members(
        self,
        branch: Branch,
        member: _Member,
        separator: str,
        other_keys: str,
        *,
        sort: bool = False,
    ) -> str:
        """Matches an object's members: the declared ones in order, then any of `other_keys`."""
        rest, required = branch.get("additionalProperties", True), branch.get("required", [])
        properties = branch.get("properties", {})
        properties = properties | {name: rest for name in required if name not in properties}
        if patterns := branch.get("patternProperties"):
            if properties or len(patterns) > 1:
                raise _unenforceable("patternProperties", "it must be one pattern, and stand alone")
            ((pattern, rest),) = patterns.items()
            other_keys += f" & {searching(pattern)}"
        if branch.get("minProperties", 0) > len(required):
            raise _unenforceable("minProperties", "it must not exceed the required properties")
        most = branch.get("maxProperties")
        if most is not None and (most < len(properties) or rest is not False):
            raise _unenforceable("maxProperties", "it must allow all the properties")

        members = []
        for name in sorted(properties, key=str.lower) if sort else properties:
            if spellings := member(name, literal(name), properties[name]):
                repetition = "" if name in required else "?"
                members.append(self._repeated(self._either(spellings), repetition, separator))
            elif name in required:
                raise _unenforceable("required", f"{name!r:.80} has no value that can be written")
        if properties:
            other_keys += f" & ~({' | '.join(map(literal, properties))})"
        if spellings := member(None, other_keys, rest):
            members.append(self._repeated(self._either(spellings), "*", separator))
        if not members:
            return '""'
        return self._joined(members).first + ("" if required else "?")


class _TaggedWriter(_ArgumentsWriter):
    """Writes the grammar of `TaggedArguments`."""

    def __init__(
        self,
        schema: Schema,
        tokens: Mapping[str, int],
        tagged: TaggedArguments,
        types: ArgumentTypes,
    ) -> None:
        super().__init__(schema, tokens)
        self._head, _, self._tail = tagged.pattern.partition("{value}")
        self._closing = words_of(self._tail)[0]
        words = words_of(self._head)
        self._after_key = words[words.index("{key}") + 1]
        self._types = types

    def _arguments(self, branch: Branch) -> str:
        other_keys = f"{regex(_PLAIN_KEY)} & ~({ANY_TEXT} {literal(self._after_key)} {ANY_TEXT})"
        if declared := self._types.declared:  # perhaps by another branch, with other types
            other_keys += f" & ~({' | '.join(map(literal, declared))})"
        return self._members(branch, self._argument, "", other_keys)

    def _argument(self, name: str | None, key: str, node: Node) -> list[str]:
        if name is not None and (
            not re.fullmatch(r"\S([^\n]{0,254}\S)?", name) or "<" in name or self._after_key in name
        ):
            return []
        value_type = self._types.rest if name is None else self._types.of(name)
        is_marked = "{is_string}" in self._head
        if not is_marked and node in (True, {}):  # however its text is read, it fits
            node, value_type = {"type": "string"}, ValueType(frozenset())
        strings, others = [], []
        for branch in self._branches(node):
            if branch["type"] == "string":
                if (text := raw_string(branch, self._closing)) is not None:
                    is_listed = set(branch.get("enum", [None])) <= set(value_type.listed_strings)
                    if not (is_marked or is_listed):
                        text += self._unlike(value_type)
                    strings.append(self._spell("{value}" + self._tail, value=text))
            elif branch["type"] in ("boolean", "null"):
                others.append(self._spell("{value}" + self._tail, value=_constants(branch)))
            else:
                others.append(f"{self._value(branch)} {self._spell(self._tail)}")
        return [
            f"{self._spell(self._head, key=key, is_string=literal(mark))} {self._either(values)}"
            for mark, values in (("true", strings), ("false", others))
            if values
        ]

    def _unlike(self, value_type: ValueType) -> str:
        """Returns the terms that keep a string from being read as another type."""
        # The lexer is greedy, so a number ends only where no string could go on.
        number = f"({regex(NUMBER)} ({literal(self._tail[0])} {ANY_TEXT})?)"
        looks = {"integer": number, "array": f'("[" {ANY_TEXT})', "object": f'("{{" {ANY_TEXT})'}
        looks |= {kind: f"({_constants({'type': kind})})" for kind in ("boolean", "null")}
        return "".join(f" & ~{look}" for kind, look in looks.items() if kind in value_type.types)


class _LiteralWriter(_ArgumentsWriter):
    """Writes the grammar of `LiteralArguments`. With Python's strings, nested values are JSON."""

    def __init__(self, schema: Schema, tokens: Mapping[str, int], syntax: LiteralArguments) -> None:
        super().__init__(schema, tokens)
        self._syntax = syntax
        self._names: dict[str, str] = {}  # by the node as JSON, so that a rule can refer to itself
        self._lines: list[str] = []

    def grammar(self) -> str:
        return "\n".join([super().grammar(), *self._lines])

    def _arguments(self, branch: Branch) -> str:
        syntax = self._syntax
        return self._enclosed(branch, syntax.opening, syntax.assignment, syntax.closing)

    def _enclosed(self, branch: Branch, opening: str, assignment: str, closing: str) -> str:
        def member(name: str | None, key: str, node: Node) -> list[str]:
            if name is not None and not re.fullmatch(_PLAIN_KEY, name):
                if (quoted := self._string({"enum": [name]})) is None:
                    return []
                head = f"{quoted} {self._spell(assignment)}"
            else:
                head = self._spell("{key}" + assignment, key=key)
            return [f"{head} {self._literal(node)}"] if self._has_values(node) else []

        separator, sort = self._spell(self._syntax.separator), self._syntax.sorts_keys
        members = self._members(branch, member, separator, regex(_PLAIN_KEY), sort=sort)
        return f"{self._spell(opening)} {members} {self._spell(closing)}"

    def _has_values(self, node: Node) -> bool:
        return any(b["type"] != "string" or self._string(b) for b in self._branches(node))

    def _value(self, node: Node) -> str:
        return super()._value(node) if self._syntax.quote is None else self._literal(node)

    def _literal(self, node: Node) -> str:
        if (key := json.dumps(node)) not in self._names:
            name = self._names[key] = f"value_{len(self._names)}"
            values = [value for branch in self._branches(node) for value in self._values(branch)]
            self._lines.append(f"{name}: {self._either(values)}")
        return self._names[key]

    def _values(self, branch: Branch) -> list[str]:
        kind = branch["type"]
        if kind == "string":
            return list(filter(None, [self._string(branch)]))
        if kind in ("boolean", "null"):
            return [self._rule(_constants(branch), "TEXT")]
        if kind in ("integer", "number") or self._syntax.quote is None:
            return [super()._value(branch)]
        if kind == "array":
            return list(map(self._array, without_enum(branch)))
        return [self._enclosed(each, "{", ":", "}") for each in without_enum(branch)]

    def _string(self, branch: Branch) -> str | None:
        if (quote := self._syntax.quote) is not None:
            text = raw_string(branch, quote)
            return None if text is None else self._spell(f"{quote}{{value}}{quote}", value=text)
        spellings = [self._json(branch | {"type": "string"})]
        if branch.keys() == {"type"}:
            spellings.append(self._rule(regex(_PYTHON_STRING), "TEXT"))
        elif branch.keys() <= {"type", "enum"}:
            plain = (f"'{value}'" for value in branch["enum"] if not re.search(r"['\\]", value))
            spellings += map(literal, plain)
        return self._either(spellings)


def _constants(branch: Branch) -> str:
    """Matches the values of a boolean or null branch."""
    values = branch.get("enum", [None] if branch["type"] == "null" else [True, False])
    return " | ".join(literal(word) for value in values for word in SPELLINGS[json.dumps(value)])


def _unenforceable(keyword: str, reason: str) -> GrammarError:
    return GrammarError(f"{keyword} cannot be enforced in this model's format of calls: {reason}")
