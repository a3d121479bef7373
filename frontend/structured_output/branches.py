"""Expands a rewritten schema's node into branches that each have one type and no combinators.

llguidance does this inside for JSON. Arguments in another syntax need it done before.
"""

import json
from functools import reduce
from typing import Any

from ferrule.frontend.structured_output.argument_types import JSON_TYPES
from ferrule.frontend.structured_output.matcher import GrammarError
from ferrule.frontend.structured_output.unions import Definitions, Node, has_type

Branch = dict[str, Any]

_COMBINATORS = ("$ref", "allOf", "anyOf")
_MAX_BRANCHES = 1024


def branches_of(node: Node, definitions: Definitions) -> list[Branch]:
    """Returns branches that together allow what the node does. A `const` becomes an `enum`."""
    found = []
    for branch in _expanded(node, definitions, ()):
        types = branch.get("type", JSON_TYPES)
        for kind in JSON_TYPES:
            if kind not in types or (kind == "integer" and "number" in types):
                continue
            if "enum" not in branch:
                found.append(branch | {"type": kind})
            elif values := [value for value in branch["enum"] if has_type(value, kind)]:
                found.append(branch | {"type": kind, "enum": values})
    return found


def without_enum(branch: Branch) -> list[Branch]:
    """Replaces a branch that lists arrays or objects with a branch for each of them."""
    rest = {keyword: value for keyword, value in branch.items() if keyword != "enum"}
    if "enum" not in branch:
        return [rest]
    return [_merged(rest, _describing(value)) for value in branch["enum"]]


def _describing(value: list[Any] | dict[str, Any]) -> Branch:
    """Returns the keywords that allow only this array or object."""
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"prefixItems": items, "minItems": len(value), "maxItems": len(value)}
    properties = {name: {"const": each} for name, each in value.items()}
    return {"properties": properties, "required": list(value), "additionalProperties": False}


def _expanded(node: Node, definitions: Definitions, outer: tuple[str, ...]) -> list[Branch]:
    """Multiplies out references, `allOf` and `anyOf`. `outer` are the references being followed."""
    if isinstance(node, bool):
        return [{}] if node else []
    if "oneOf" in node:
        raise GrammarError("oneOf cannot be enforced: its alternatives may overlap")
    own = {keyword: value for keyword, value in node.items() if keyword not in _COMBINATORS}
    if isinstance(own.get("type"), str):
        own["type"] = [own["type"]]
    if "number" in own.get("type", ()):
        own["type"] = [*own["type"], "integer"]
    factors = [[{"enum": [own.pop("const")]}]] if "const" in own else []
    factors += [_expanded(each, definitions, outer) for each in node.get("allOf", ())]
    if (reference := node.get("$ref")) in outer:
        return []
    if reference is not None:
        factors.append(_expanded(definitions[reference], definitions, (*outer, reference)))
    if "anyOf" in node:
        factors.append([b for each in node["anyOf"] for b in _expanded(each, definitions, outer)])
    return reduce(_product, factors, [own])


def _product(ones: list[Branch], others: list[Branch]) -> list[Branch]:
    if len(ones) * len(others) > _MAX_BRANCHES:
        raise GrammarError(f"anyOf cannot be enforced: it has over {_MAX_BRANCHES} alternatives")
    return [_merged(one, other) for one in ones for other in others]


def _merged(one: Branch, other: Branch) -> Branch:
    """Returns the branch that allows what both do."""
    merged = one | other
    for keyword in one.keys() & other.keys() - {"properties"}:
        merged[keyword] = _merged_keyword(keyword, one[keyword], other[keyword])
    if names := one.get("properties", {}) | other.get("properties", {}):
        merged["properties"] = {n: _both(_property(one, n), _property(other, n)) for n in names}
    for first, second in (one, other), (other, one):
        # Each changes what the second keyword applies to.
        for keyword, rest in (
            ("prefixItems", "items"),
            ("patternProperties", "additionalProperties"),
        ):
            if keyword in first and keyword not in second and second.get(rest, True) is not True:
                if keyword != "prefixItems" or isinstance(second[rest], list):
                    raise _cannot_merge(keyword)
                merged[keyword] = [_both(item, second[rest]) for item in first[keyword]]
    return merged


def _merged_keyword(keyword: str, one: Any, other: Any) -> Any:
    if keyword in ("type", "enum"):
        texts = {json.dumps(each, sort_keys=True) for each in other}
        return [each for each in one if json.dumps(each, sort_keys=True) in texts]
    if keyword == "required":
        return list(dict.fromkeys([*one, *other]))
    if keyword.startswith(("min", "exclusiveMin")):
        return max(one, other)
    if keyword.startswith(("max", "exclusiveMax")):
        return min(one, other)
    if keyword in ("items", "additionalProperties") and list not in (type(one), type(other)):
        return _both(one, other)
    if one != other:
        raise _cannot_merge(keyword)
    return one


def _property(branch: Branch, name: str) -> Node:
    node: Node = branch.get("properties", {}).get(name, branch.get("additionalProperties", True))
    return node


def _both(one: Node, other: Node) -> Node:
    if one is False or other is False:
        return False
    return other if one is True else one if other is True else {"allOf": [one, other]}


def _cannot_merge(keyword: str) -> GrammarError:
    return GrammarError(f"{keyword} cannot be enforced together with the schemas beside it")
