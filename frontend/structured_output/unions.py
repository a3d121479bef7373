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
    """Its JSON type, where an integer is a "number"."""
    return _TYPE_OF.get(type(value), "number")


class _Extent(NamedTuple):
    """Holds at least all that a schema allows."""

    types: frozenset[str]
    values: frozenset[str] | None
    """As JSON text. None if they are not listed."""

    def is_apart_from(self, other: "_Extent") -> bool:
        if self.values is not None and other.values is not None:
            return self.values.isdisjoint(other.values)
        return self.types.isdisjoint(other.types)


class Unions:
    """Changes rewritten nodes in place, and may add to the definitions."""

    def __init__(self, definitions: Definitions) -> None:
        self._definitions = definitions
        self._visited: set[int] = set()
        self._extents: dict[int, _Extent] = {}

    def follow(self, node: Node) -> Node:
        """The end of a chain of bare references."""
        seen = set()
        while isinstance(node, dict) and node.keys() == {"$ref"} and node["$ref"] not in seen:
            seen.add(node["$ref"])
            node = self._definitions[node["$ref"]]
        return node

    def settle(self, node: dict[str, Any]) -> bool:
        """False if it still has a `oneOf`."""
        if "oneOf" not in node or id(node) in self._visited:
            return "oneOf" not in node
        self._visited.add(id(node))
        groups = [self._alternatives(branch, ()) for branch in node["oneOf"]]
        tags: dict[int, list[str]] = {}  # by an alternative's id: what it must also require
        for group, other_group in combinations(groups, 2):
            for one, other in product(group, other_group):
                if self._extent(one).is_apart_from(self._extent(other)):
                    continue
                names = self._telling_names(one, other, node)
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
        self.loosen(node, branches)
        return True

    def loosen(self, node: dict[str, Any], branches: list[Node]) -> None:
        """Makes the node allow only what fits at least one of the branches."""
        if "anyOf" in node:
            node["allOf"] = [*node.get("allOf", ()), {"anyOf": branches}]
        else:
            node["anyOf"] = branches

    def _alternatives(self, node: Node, outer: tuple[int, ...]) -> list[dict[str, Any]]:
        """The node, or its branches if it is a bare union."""
        node = self.follow(node)
        if isinstance(node, bool):
            return [_ANYTHING] if node else []
        self.settle(node)
        if node.keys() != {"anyOf"} or id(node) in outer:
            return [node]
        return [a for each in node["anyOf"] for a in self._alternatives(each, (*outer, id(node)))]

    def _extent(self, node: Node) -> _Extent:
        if id(node) not in self._extents:
            self._extents[id(node)] = _extent_of(self.follow(node))
        return self._extents[id(node)]

    def _telling_names(
        self, one: dict[str, Any], other: dict[str, Any], parent: dict[str, Any]
    ) -> list[str]:
        """The properties with no value that suits both, if only an object could fit both."""
        shared = self._extent(one).types & self._extent(other).types & self._extent(parent).types
        if shared != {"object"} or "patternProperties" in one.keys() | other.keys():
            return []

        def extent_in(node: dict[str, Any], name: str) -> _Extent:
            rest = node.get("additionalProperties", True)
            return self._extent(node.get("properties", {}).get(name, rest))

        names = one.get("properties", {}) | other.get("properties", {})
        return [n for n in names if extent_in(one, n).is_apart_from(extent_in(other, n))]

    def _requiring(self, node: dict[str, Any], names: list[str]) -> Node:
        """A reference to a copy, since the node may be used elsewhere, or inside itself."""
        reference = f"#/$defs/{len(self._definitions)}"
        required = list(dict.fromkeys([*node.get("required", ()), *names]))
        self._definitions[reference] = node | {"required": required}
        return {"$ref": reference}


_ANYTHING: dict[str, Any] = {}


def _declares(node: dict[str, Any], name: str) -> bool:
    return node.get("properties", {}).get(name, False) is not False


def _extent_of(node: Node) -> _Extent:
    if isinstance(node, bool):
        return _Extent(_ALL_TYPES if node else frozenset(), None)
    if "const" in node or "enum" in node:
        values = [node["const"]] if "const" in node else node["enum"]
        texts = frozenset(json.dumps(value, sort_keys=True) for value in values)
        return _Extent(frozenset(map(type_of, values)), texts)
    types = node.get("type", _ALL_TYPES)
    types = [types] if isinstance(types, str) else types
    return _Extent(frozenset("number" if each == "integer" else each for each in types), None)
