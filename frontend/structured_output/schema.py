"""Rewrites a JSON schema into the keywords that llguidance enforces.

Whatever fits the rewritten schema also fits the original. If a keyword cannot be enforced, the
schema is refused with the keyword's name and path, or in lenient mode the keyword is dropped.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import cache
from typing import Any

from llguidance import LLMatcher
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012, specification_with

from ferrule.frontend.structured_output.matcher import GrammarError, explain
from ferrule.frontend.structured_output.unions import Definitions, Node, UnionRewriter

BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")

# Keywords by what they hold: a schema, a list of schemas, or schemas by name.
_SCHEMA_KEYWORDS = ("additionalProperties", "propertyNames", "items", "additionalItems")
_LIST_KEYWORDS = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
_MAP_KEYWORDS = ("properties", "patternProperties")
_COUNT_KEYWORDS = (
    "minLength",
    "maxLength",
    "minItems",
    "maxItems",
    "minProperties",
    "maxProperties",
)

# Given unbounded whitespace, a model that is unsure what to write fills its context with it.
_OPTIONS = {"whitespace_pattern": r"[ \t\r\n]{1,40}"}
_FORMATS = (
    *("date", "time", "date-time", "duration"),
    *("email", "hostname", "ipv4", "ipv6", "uri", "uuid"),
)
# llguidance's dates have a February 29 in every year.
_LEAP_YEAR = "..(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00"
_VALID_DAY = f"^(....-(1|0[^2]|02-([^2]|2[^9]))|({_LEAP_YEAR})-02-29)"
_UUID = "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$"
# Patterns that libraries write for their users, each with one that needs no lookahead.
_DOMAIN = r"@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
_WITHOUT_LOOKAHEAD = {
    # pydantic 2.12's Decimal
    r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$": r"^[+-]?(\d+\.?\d*|\.\d+)$",
    # zod 4.1's email
    rf"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]{_DOMAIN}": (
        rf"^([\w'+\-]+\.)*[\w'+\-]*[\w+\-]{_DOMAIN}"
    ),
}
_NO_GRAMMAR = "no grammar expresses it"


@dataclass(frozen=True, slots=True)
class Schema:
    """A rewritten schema. Each `$ref` in it is a key of `definitions`."""

    root: Node
    definitions: Definitions
    options: dict[str, Any]
    """The options for llguidance, which go under `x-guidance`."""
    dropped: list[str]
    """A warning for each keyword that is not enforced."""


def rewrite_schema(schema: dict[str, Any], *, is_lenient: bool) -> Schema:
    """Rewrites a schema. What cannot be enforced raises `GrammarError`, unless `is_lenient`."""
    own = schema.get("x-guidance", {})
    if not isinstance(own, dict):
        raise GrammarError("x-guidance must be an object")
    rewriter = _Rewriter(is_lenient or own.get("lenient") is True, own.get("coerce_one_of") is True)
    root = rewriter.rewrite(schema)
    options = dict(_OPTIONS)
    if any(map(_has_escapable_name, walk(root, *rewriter.definitions.values()))):
        options["json_allowed_escapes"] = 'nrbtf"\\'
    return Schema(root, rewriter.definitions, options | own, rewriter.dropped)


def walk(*nodes: Node) -> Iterator[dict[str, Any]]:
    """Yields these rewritten nodes and all nodes inside them, without following references."""
    stack = list(nodes)
    while stack:
        if isinstance(node := stack.pop(), dict):
            yield node
            for keyword, value in node.items():
                if keyword in _MAP_KEYWORDS:
                    stack += value.values()
                elif keyword in _SCHEMA_KEYWORDS or keyword in _LIST_KEYWORDS:
                    stack += value if isinstance(value, list) else [value]


class _UnenforceableError(Exception):
    """A keyword cannot be enforced, for the reason in the message."""


class _Rewriter:
    """Rewrites one schema, and collects its definitions and the keywords that it drops."""

    def __init__(self, is_lenient: bool, coerces_one_of: bool) -> None:
        self.definitions: Definitions = {}
        self.dropped: list[str] = []
        self._is_lenient = is_lenient
        self._coerces_one_of = coerces_one_of
        self._references: dict[int, str] = {}  # by the id of the original target
        self._targets: list[tuple[str, Any, str]] = []  # reference, resolved target, path
        self._nodes: list[tuple[dict[str, Any], str]] = []  # each result, with its path

    def rewrite(self, schema: dict[str, Any]) -> Node:
        self._draft = specification_with(str(schema.get("$schema")), default=DRAFT202012)
        resource = self._draft.create_resource(schema)
        uri = (resource.id() if _has_id(schema) else None) or ""
        registry: Registry[Any] = Registry().with_resources([("", resource), (uri, resource)])
        root = self._node(schema, registry.resolver(), "#")
        for reference, target, path in self._targets:  # the list grows during the loop
            self.definitions[reference] = self._node(target.contents, target.resolver, path)
        # These need to see through references.
        unions = UnionRewriter(self.definitions)
        for node, path in self._nodes:
            if "propertyNames" in node:
                self._rewrite_property_names(
                    node, unions.resolve_refs(node.pop("propertyNames")), path
                )
            self._check_object(node, path)
        for node, path in self._nodes:
            if not unions.convert_one_of(node) and (self._is_lenient or self._coerces_one_of):
                unions.add_any_of(node, node.pop("oneOf"))
                self.dropped.append(
                    _unenforceable_message("oneOf", path, "its alternatives may overlap")
                )
        return root

    def _drop_or_refuse(self, keyword: str, path: str, reason: object) -> None:
        if not self._is_lenient:
            raise GrammarError(_unenforceable_message(keyword, path, reason))
        self.dropped.append(_unenforceable_message(keyword, path, reason))

    def _node(self, node: object, resolver: Any, path: str) -> Node:
        if isinstance(node, bool):
            return node
        if not isinstance(node, dict):
            self._drop_or_refuse("the schema", path, "it must be an object or a boolean")
            return True
        if node.get("not") in ({}, True):  # zod's `never`
            return False
        if _has_id(node):
            with suppress(ValueError):  # it is no URI, so nothing refers to it
                resolver = resolver.in_subresource(self._draft.create_resource(node))
        result: dict[str, Any] = {}
        for keyword, value in node.items():
            if value is not None or keyword == "const":
                try:
                    result |= self._keyword(keyword, node, resolver, path)
                except _UnenforceableError as reason:
                    self._drop_or_refuse(keyword, path, reason)
        if result.keys() == {"allOf"} and len(result["allOf"]) == 1:
            only: Node = result["allOf"][0]
            return only
        self._nodes.append((result, path))
        return result

    def _keyword(
        self, keyword: str, node: dict[str, Any], resolver: Any, path: str
    ) -> dict[str, Any]:
        """Returns the keywords that replace one keyword of the node."""
        value, path = node[keyword], f"{path}/{keyword}"
        if keyword == "$ref":
            return {keyword: self._reference(value, resolver)}
        if keyword in _MAP_KEYWORDS and isinstance(value, dict):
            return {keyword: {k: self._node(v, resolver, f"{path}/{k}") for k, v in value.items()}}
        if keyword in _LIST_KEYWORDS and isinstance(value, list):
            return {keyword: [self._node(v, resolver, f"{path}/{i}") for i, v in enumerate(value)]}
        if keyword in _SCHEMA_KEYWORDS:
            return {keyword: self._node(value, resolver, path)}
        if keyword in _MAP_KEYWORDS or keyword in _LIST_KEYWORDS:
            raise _UnenforceableError("its value has the wrong type")
        return _assertion(keyword, node)

    def _reference(self, uri: object, resolver: Any) -> str:
        try:
            target = resolver.lookup(uri)
        # The library takes it for granted that the schema is well formed.
        except (Unresolvable, AttributeError, LookupError, TypeError, ValueError):
            raise _UnenforceableError(f"the schema does not hold {uri!r:.100}") from None
        if (key := id(target.contents)) not in self._references:
            self._references[key] = f"#/$defs/{len(self._references)}"
            self._targets.append((self._references[key], target, str(uri)))
        return self._references[key]

    def _rewrite_property_names(self, node: dict[str, Any], names: Node, path: str) -> None:
        """Expresses `propertyNames` with `properties` or `patternProperties`."""
        rules = {} if names is True else {"enum": []} if names is False else dict(names)
        if rules.get("type") == "string":
            del rules["type"]
        if not rules:
            return
        declared, rest = node.get("properties", {}), node.get("additionalProperties", True)
        if "patternProperties" not in node:
            if rules.keys() in ({"enum"}, {"const"}):
                listed = rules["enum"] if "enum" in rules else [rules["const"]]
                properties = {n: declared.get(n, rest) for n in listed if isinstance(n, str)}
                node |= {"properties": properties, "additionalProperties": False}
                return
            if not declared and (pattern := _as_pattern(rules)):
                node |= {"patternProperties": {pattern: rest}, "additionalProperties": False}
                return
        self._drop_or_refuse("propertyNames", path, _NO_GRAMMAR)

    def _check_object(self, node: dict[str, Any], path: str) -> None:
        """Drops or refuses the object keywords in combinations that llguidance does not take."""
        required = node.get("required", [])
        outline = {"type": "object", "required": required}
        outline["properties"] = dict.fromkeys(node.get("properties", ()), True)
        outline["additionalProperties"] = is_open = node.get("additionalProperties") is not False
        for keyword in ("patternProperties", "minProperties", "maxProperties"):
            if (value := node.get(keyword)) is None:
                continue
            bare = dict.fromkeys(value, True) if keyword == "patternProperties" else value
            reason = _llguidance_error(json.dumps(outline | {keyword: bare}))
            has_free_names = is_open or "patternProperties" in node
            if keyword == "minProperties" and has_free_names and value > len(required) + 1:
                reason = "no grammar keeps a name from being repeated"
            if not reason:
                outline[keyword] = bare
                continue
            self._drop_or_refuse(keyword, path, reason)
            del node[keyword]
            if keyword == "patternProperties":  # or it would apply to those names too
                node.pop("additionalProperties", None)


def _assertion(keyword: str, node: dict[str, Any]) -> dict[str, Any]:
    """Translates a keyword that has no subschema for llguidance. An annotation gives nothing."""
    value = node[keyword]
    match keyword, value:
        case ("const", _) | ("enum", list()):
            return {keyword: _normalize_numbers(value)}
        case "type", str() | list():
            types = value if isinstance(value, list) else [value]
            if _llguidance_error(json.dumps({"type": types})):
                raise _UnenforceableError(f"{value!r:.100} is not a JSON type")
            return {keyword: value}
        case "required", list() if all(isinstance(name, str) for name in value):
            return {keyword: value}
        case "required", bool():  # draft 3 has it in the property itself
            return {}
        case "format", _:
            if value in ("date", "date-time") and node.get("pattern") is None:
                return {keyword: value, "pattern": _VALID_DAY}
            return {keyword: value} if value in _FORMATS else {}
        case "pattern", str():
            value = _WITHOUT_LOOKAHEAD.get(value, value)
            if reason := _llguidance_error(json.dumps({"type": "string", "pattern": value})):
                raise _UnenforceableError(reason)
            return {keyword: value}
        case "exclusiveMinimum" | "exclusiveMaximum", bool():  # as in draft 4
            bound = node.get(keyword.removeprefix("exclusive").lower())
            return {keyword: _normalize_numbers(bound)} if value and _is_number(bound) else {}
        case "multipleOf", _ if _is_number(value) and value > 0:
            return {keyword: _divisor(_normalize_numbers(value))}
        case _ if keyword in BOUNDS and _is_number(value):
            return {keyword: _normalize_numbers(value)}
        case _ if (
            keyword in _COUNT_KEYWORDS and _is_number(value) and value >= 0 and value % 1 == 0
        ):
            if value < 2**31:
                return {keyword: int(value)}
            if keyword.startswith("max"):  # no output is that long
                return {}
    if keyword in (*BOUNDS, *_COUNT_KEYWORDS, "enum", "type", "required", "pattern", "multipleOf"):
        raise _UnenforceableError(f"{value!r:.100} is not a valid value")
    if _restricts(keyword, node):
        raise _UnenforceableError(_NO_GRAMMAR)
    return {}


def _restricts(keyword: str, node: dict[str, Any]) -> bool:
    """Whether a keyword that llguidance lacks rules anything out."""
    value = node[keyword]
    match keyword:
        case "uniqueItems":
            return value is not False and node.get("maxItems") not in (0, 1)
        case "not":
            return value is not False
        case "if":
            return "then" in node or "else" in node
        case "unevaluatedProperties" | "unevaluatedItems":
            rest = "additionalProperties" if keyword == "unevaluatedProperties" else "items"
            return value not in ({}, True) and not isinstance(node.get(rest), dict | bool)
        case "dependencies" | "dependentRequired" | "dependentSchemas":
            return bool(value)
    return keyword in ("contains", "$dynamicRef", "$recursiveRef")


def _divisor(number: float) -> float:
    """Checks a `multipleOf`. llguidance keeps remainders in 32 bits, and a mask may visit each."""
    _, digits, exponent = Decimal(repr(number)).normalize().as_tuple()
    if len(digits) > 5 or number > 4e8 or (int(exponent) < -8 and digits != (1,)):
        raise _UnenforceableError("it has too many digits")
    return number


def _as_pattern(rules: dict[str, Any]) -> str | None:
    """Returns one regex that expresses a string schema, if there is one."""
    if rules.keys() <= {"minLength", "maxLength"}:
        return rf"^[\s\S]{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$"
    if rules.keys() == {"pattern"}:
        return str(rules["pattern"])
    if rules.get("format") == "uuid" and rules.keys() <= {"format", "pattern"}:
        return str(rules.get("pattern", _UUID))  # zod's pattern is that of a UUID
    return None


def _has_id(node: dict[str, Any]) -> bool:
    """Whether the node has an id that relative references resolve against (`id` in draft 4)."""
    ids = [node[keyword] for keyword in ("$id", "id") if keyword in node]
    return bool(ids) and all(isinstance(each, str) for each in ids)


def _has_escapable_name(node: dict[str, Any]) -> bool:
    r"""Whether a declared name, written with `\u`, could pass for an additional property."""
    is_open = node.get("additionalProperties") is not False
    return is_open and not all(map(str.isascii, node.get("properties", ())))


def _normalize_numbers(value: Any) -> Any:
    """Turns each 1.0 in a value into 1, so that equal values have equal text."""
    if isinstance(value, list):
        return list(map(_normalize_numbers, value))
    if isinstance(value, dict):
        return {name: _normalize_numbers(each) for name, each in value.items()}
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if is_whole else value


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


@cache  # bounded, since each grammar is translated in a process of its own
def _llguidance_error(schema: str) -> str:
    """Returns llguidance's reason for refusing a small schema, or "" if it takes it."""
    return explain(LLMatcher.validate_grammar(f'{{"grammars": [{{"json_schema": {schema}}}]}}'))


def _unenforceable_message(keyword: str, path: str, reason: object) -> str:
    return f"{keyword} at {path!r:.200} cannot be enforced: {reason}"
