"""Finds the JSON types that a tool's schema allows for each argument.

Formats that write `5` and `"5"` alike need them to be read. The schema is the client's, so it may
be malformed: what cannot be understood allows any type.
"""

from collections.abc import Iterable, Iterator
from functools import reduce
from itertools import chain, islice
from typing import Any, NamedTuple

from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from ferrule.frontend.structured_output.unions import type_of

JSON_TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
NUMBER = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?"
SPELLINGS = {"true": ("true", "True"), "false": ("false", "False"), "null": ("null", "None")}
"""JSON's constants, each as JSON and as Python write it. Templates use both."""

_MAX_DEPTH = 64
_MAX_LISTED = 256  # each node that refers to an enum copies its strings


class ValueType(NamedTuple):
    """The types that a value may have. Where "number" is among them, so is "integer"."""

    types: frozenset[str] = frozenset(JSON_TYPES)
    listed_strings: tuple[str, ...] = ()
    """The first strings in an `enum` or a `const`, which stay strings however they look."""


class ArgumentTypes(NamedTuple):
    """The types of a function's arguments."""

    declared: dict[str, ValueType]
    rest: ValueType = ValueType()

    def of(self, key: str) -> ValueType:
        return self.declared.get(key, self.rest)


def argument_types(schema: dict[str, Any]) -> ArgumentTypes:
    """Reads the types from a function's `parameters`, in time that is linear in its size."""
    reader = _TypeReader(schema)
    declared: dict[str, list[ValueType]] = {}
    rest: list[ValueType] = []
    for node in reader.alternatives(schema):
        for key, value in _mapping(node.get("properties")).items():
            declared.setdefault(key, []).append(reader.value_type(value))
        others = [
            *_mapping(node.get("patternProperties")).values(),
            node.get("additionalProperties"),
        ]
        rest += [reader.value_type(each) for each in others if isinstance(each, dict)]
    types = {key: _union(found) for key, found in declared.items()}
    return ArgumentTypes(types, _union(rest) if rest else ValueType())


class _TypeReader:
    """Reads the types of a schema's nodes, through references and unions."""

    def __init__(self, schema: dict[str, Any]) -> None:
        registry: Registry[Any] = Registry().with_resource("", DRAFT202012.create_resource(schema))
        self._resolver = registry.resolver()
        self._known: dict[int, ValueType] = {}  # by the id of the node

    def alternatives(self, schema: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Yields the schema, and each node that it is made of."""
        pending: list[object] = [schema]
        seen = set()
        while pending:
            if isinstance(node := pending.pop(), dict) and id(node) not in seen:
                seen.add(id(node))
                yield node
                pending.append(self._target(node))
                pending += [e for k in ("allOf", "anyOf", "oneOf") for e in _list(node.get(k))]

    def value_type(self, node: object, depth: int = 0) -> ValueType:
        if not isinstance(node, dict) or depth > _MAX_DEPTH:
            return ValueType()
        if id(node) not in self._known:
            self._known[id(node)] = ValueType()  # for a node that refers to itself
            parts = [self._target(node), *_list(node.get("allOf"))]
            limits = [*_own_limits(node), *(self.value_type(each, depth + 1) for each in parts)]
            for branches in filter(None, (_list(node.get("anyOf")), _list(node.get("oneOf")))):
                limits.append(_union(self.value_type(each, depth + 1) for each in branches))
            types, strings = reduce(_intersection, limits)
            if node.get("nullable") is True:  # as in OpenAPI
                types |= {"null"}
            self._known[id(node)] = ValueType(types, strings)
        return self._known[id(node)]

    def _target(self, node: dict[str, Any]) -> object:
        # Only pointers are followed, since the library searches the schema anew for each anchor.
        if not isinstance(reference := node.get("$ref"), str) or reference[:2] not in ("#", "#/"):
            return None
        try:
            return self._resolver.lookup(reference).contents
        # The library takes it for granted that the schema is well formed.
        except (Unresolvable, AttributeError, LookupError, TypeError, ValueError):
            return None


def _own_limits(node: dict[str, Any]) -> Iterator[ValueType]:
    """Yields what `type`, `enum` and `const` each allow."""
    named = [str(each).lower() for each in _list(node.get("type")) or [node.get("type")]]
    if types := frozenset(named).intersection(JSON_TYPES):
        yield ValueType(types | {"integer"} if "number" in types else types)
    if values := [node["const"]] if "const" in node else _list(node.get("enum")):
        types = frozenset("integer" if type(each) is int else type_of(each) for each in values)
        strings = _first(each for each in values if isinstance(each, str))
        yield ValueType(types | {"integer"} if "number" in types else types, strings)


def _union(value_types: Iterable[ValueType]) -> ValueType:
    types, strings = zip(*value_types, strict=True)
    return ValueType(frozenset().union(*types), _first(chain(*strings)))


def _intersection(one: ValueType, other: ValueType) -> ValueType:
    return ValueType(one.types & other.types, _first(one.listed_strings + other.listed_strings))


def _first(strings: Iterable[str]) -> tuple[str, ...]:
    return tuple(islice(strings, _MAX_LISTED))


def _mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
