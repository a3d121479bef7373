"""Turns a schema's `oneOf` into `anyOf`, where no output could fit two of its alternatives.

llguidance does the same, but not through `$ref`, which is how pydantic writes a tagged union.
"""

import json
from itertools import combinations, product
from typing import Any, NamedTuple

Node = dict[str, Any] | bool
Definitions = dict[str, Node]

_TYPE_OF = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}
_ALL_TYPES = frozenset({*_TYPE_OF.values(), "number"})


def type_of(value: object) -> str:
    """Returns a value's JSON type. An integer is a "number"."""
    return _TYPE_OF.get(type(value), "number")


def has_type(value: Any, kind: str | list[str] | None) -> bool:
    """Whether a value fits a schema's `type`."""
    if kind is None:
        return True
    kinds = [kind] if isinstance(kind, str) else kind
    is_integer = type_of(value) == "number" and value % 1 == 0
    return type_of(value) in kinds or (is_integer and "integer" in kinds)


class _ValueSet(NamedTuple):
    """A superset of the values that a schema allows."""

    types: frozenset[str]
    values: frozenset[str] | None
    """The allowed values as JSON text, or None if the schema does not list them."""

    def is_disjoint(self, other: "_ValueSet") -> bool:
        if self.values is not None and other.values is not None:
            return self.values.isdisjoint(other.values)
        return self.types.isdisjoint(other.types)


class UnionRewriter:
    """Converts `oneOf` in rewritten nodes, in place. It may add to the definitions."""

    def __init__(self, definitions: Definitions) -> None:
        self._definitions = definitions
        self._visited: set[int] = set()
        self._value_sets: dict[int, _ValueSet] = {}

    def resolve_refs(self, node: Node) -> Node:
        """Returns the node at the end of a chain of bare references."""
        seen = set()
        while isinstance(node, dict) and node.keys() == {"$ref"} and node["$ref"] not in seen:
            seen.add(node["$ref"])
            node = self._definitions[node["$ref"]]
        return node

    def convert_one_of(self, node: dict[str, Any]) -> bool:
        """Converts the node's `oneOf`, if any. Returns False if its alternatives may overlap."""
        if "oneOf" not in node or id(node) in self._visited:
            return "oneOf" not in node
        self._visited.add(id(node))
        groups = [self._alternatives(branch, ()) for branch in node["oneOf"]]
        tags: dict[int, list[str]] = {}  # by an alternative's id: what it must also require
        for group, other_group in combinations(groups, 2):
            for one, other in product(group, other_group):
                if self._value_set(one).is_disjoint(self._value_set(other)):
                    continue
                names = self._discriminators(one, other, node)
                if not names:
                    return False
                required = {n for each in (one, other, node) for n in each.get("required", ())}
                if required.isdisjoint(names):
                    # A tag with a default is optional, and without it an object could fit both.
                    declared = [n for n in names if _declares(one, n) and _declares(other, n)]
                    if not declared:
                        return False
                    tags.setdefault(id(one), []).append(declared[0])
                    tags.setdefault(id(other), []).append(declared[0])
        branches = node.pop("oneOf")
        if tags:
            branches = [self._requiring(each, tags.get(id(each), [])) for g in groups for each in g]
        self.add_any_of(node, branches)
        return True

    def add_any_of(self, node: dict[str, Any], branches: list[Node]) -> None:
        """Makes the node allow only what fits at least one of the branches."""
        if "anyOf" in node:
            node["allOf"] = [*node.get("allOf", ()), {"anyOf": branches}]
        else:
            node["anyOf"] = branches

    def _alternatives(self, node: Node, outer: tuple[int, ...]) -> list[dict[str, Any]]:
        """Returns the node's branches if it is a bare union, and otherwise the node itself."""
        node = self.resolve_refs(node)
        if isinstance(node, bool):
            return [_ANYTHING] if node else []
        self.convert_one_of(node)
        if node.keys() != {"anyOf"} or id(node) in outer:
            return [node]
        return [a for each in node["anyOf"] for a in self._alternatives(each, (*outer, id(node)))]

    def _value_set(self, node: Node) -> _ValueSet:
        if id(node) not in self._value_sets:
            self._value_sets[id(node)] = _value_set_of(self.resolve_refs(node))
        return self._value_sets[id(node)]

    def _discriminators(
        self, one: dict[str, Any], other: dict[str, Any], parent: dict[str, Any]
    ) -> list[str]:
        """Returns the properties that tell two object schemas apart: no value of one fits both."""
        shared = (
            self._value_set(one).types
            & self._value_set(other).types
            & self._value_set(parent).types
        )
        if shared != {"object"} or "patternProperties" in one.keys() | other.keys():
            return []

        def values_in(node: dict[str, Any], name: str) -> _ValueSet:
            rest = node.get("additionalProperties", True)
            return self._value_set(node.get("properties", {}).get(name, rest))

        names = one.get("properties", {}) | other.get("properties", {})
        return [n for n in names if values_in(one, n).is_disjoint(values_in(other, n))]

    def _requiring(self, node: dict[str, Any], names: list[str]) -> Node:
        """Returns a reference to a copy of the node that also requires `names`.

        The node itself may be used elsewhere, or inside itself.
        """
        reference = f"#/$defs/{len(self._definitions)}"
        required = list(dict.fromkeys([*node.get("required", ()), *names]))
        self._definitions[reference] = node | {"required": required}
        return {"$ref": reference}


_ANYTHING: dict[str, Any] = {}


def _declares(node: dict[str, Any], name: str) -> bool:
    return node.get("properties", {}).get(name, False) is not False


def _value_set_of(node: Node) -> _ValueSet:
    if isinstance(node, bool):
        return _ValueSet(_ALL_TYPES if node else frozenset(), None)
    if "const" in node or "enum" in node:
        values = [node["const"]] if "const" in node else node["enum"]
        texts = frozenset(json.dumps(value, sort_keys=True) for value in values)
        return _ValueSet(frozenset(map(type_of, values)), texts)
    types = node.get("type", _ALL_TYPES)
    types = [types] if isinstance(types, str) else types
    return _ValueSet(frozenset("number" if each == "integer" else each for each in types), None)
