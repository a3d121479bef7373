"""Makes a rewritten schema's grammar, and keeps its large numbers exact.

llguidance reads each number of a schema as a float64, so it would round an int64's bounds and a
64-bit id. Such a number gets a Lark rule, and so do the objects and arrays around it. All else
stays a schema for llguidance to compile.
"""

import json
import math
from copy import deepcopy
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from typing import Any, NamedTuple

from ferrule.frontend.structured_output.definition import literal
from ferrule.frontend.structured_output.matcher import GrammarError
from ferrule.frontend.structured_output.schema import BOUNDS, Schema, walk
from ferrule.frontend.structured_output.unions import Node, has_type

_MAX_SAFE_INTEGER = 2**53 - 1
_KEYWORDS_WITHOUT_RULES = {
    *("$ref", "anyOf", "oneOf", "allOf", "const", "enum", "multipleOf"),
    *("patternProperties", "minProperties", "maxProperties"),
}
_ANY_NAME = r'/"([^"\\\x00-\x1f]|\\["\\bfnrt])*"/'  # with one spelling for each


def schema_grammar(schema: Schema) -> dict[str, Any]:
    """Returns the schema as an entry of llguidance's `grammars`, or raises `GrammarError`."""
    if has_inexact_numbers(schema):
        return {"lark_grammar": RuleWriter(schema).grammar()}
    return {"json_schema": _standalone(schema.root, schema)}


def has_inexact_numbers(schema: Schema) -> bool:
    """Whether llguidance would round one of the schema's numbers."""
    return any(map(_has_inexact, walk(schema.root, *schema.definitions.values())))


def _standalone(node: Node, schema: Schema) -> dict[str, Any]:
    """Returns the node as a whole schema, with the definitions that it refers to."""
    reached, pending = {}, [node]
    while pending:
        for each in walk(pending.pop()):
            if "$ref" in each and (name := each["$ref"].rpartition("/")[2]) not in reached:
                reached[name] = schema.definitions[each["$ref"]]
                pending.append(reached[name])
    root = node if isinstance(node, dict) else {"allOf": [node]}
    return root | {"$defs": reached, "x-guidance": schema.options}


class _Members(NamedTuple):
    """The rules for a run of an object's members."""

    first: str
    """The rule for at least one of the members, with no comma before it."""
    later: str
    """The rule for the members that are present, each after a comma."""
    is_optional: bool


class RuleWriter:
    """Writes a Lark grammar for a schema with inexact numbers. Methods return Lark expressions."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._rules: dict[str, str] = {}  # each name by its body
        self._inexact: set[str] = set()  # the references that lead to an inexact number
        while more := {
            reference
            for reference, node in schema.definitions.items()
            if reference not in self._inexact and self._needs_rules(node)
        }:
            self._inexact |= more
        self._used: list[str] = []

    def grammar(self) -> str:
        lines = [f"start: {self._start()}"]
        for index, reference in enumerate(self._used):  # the list grows during the loop
            lines.append(f"definition_{index}: {self._value(self._schema.definitions[reference])}")
        space = self._schema.options["whitespace_pattern"] or " "
        lines += [
            f"SPACE: /{space}/",
            'comma: SPACE? "," SPACE?',
            'colon: SPACE? ":" SPACE?',
        ]
        return "\n".join([*lines, *(f"{name}: {body}" for body, name in self._rules.items())])

    def _start(self) -> str:
        return self._value(self._schema.root)

    def _needs_rules(self, node: Node) -> bool:
        return any(_has_inexact(each) or each.get("$ref") in self._inexact for each in walk(node))

    def _rule(self, body: str, prefix: str = "rule") -> str:
        """Adds a rule, or a terminal if `prefix` is in capitals, and returns its name."""
        return self._rules.setdefault(body, f"{prefix}_{len(self._rules)}")

    def _either(self, expressions: list[str], prefix: str = "rule") -> str:
        if not expressions:
            raise GrammarError("no value fits the schema's type and bounds")
        return self._rule(" | ".join(expressions), prefix)

    def _value(self, node: Node) -> str:
        if isinstance(node, bool) or not self._needs_rules(node):
            return self._json(node)
        keywords, kind = node.keys() - {"type"}, node.get("type")
        if keywords == {"$ref"} and kind in (None, self._type_at(node["$ref"])):
            if node["$ref"] not in self._used:
                self._used.append(node["$ref"])
            return f"definition_{self._used.index(node['$ref'])}"
        if keywords == {"anyOf"} and kind is None:
            return self._either([self._value(each) for each in node["anyOf"] if each is not False])
        if keywords in ({"const"}, {"enum"}):
            values = node["enum"] if "enum" in node else [node["const"]]
            texts = [json.dumps(v, ensure_ascii=False) for v in values if has_type(v, kind)]
            return self._either(list(map(literal, texts)), "LISTED")
        if kind is None or keywords & _KEYWORDS_WITHOUT_RULES:
            return self._json(node)
        if isinstance(kind, list):
            return self._either([self._value(node | {"type": each}) for each in kind])
        if kind in ("integer", "number"):
            return self._number(node)
        if kind in ("object", "array"):
            return self._object(node) if kind == "object" else self._array(node)
        return self._json({keyword: node[keyword] for keyword in node if keyword not in BOUNDS})

    def _type_at(self, reference: str) -> object:
        target = self._schema.definitions[reference]
        return target.get("type") if isinstance(target, dict) else None

    def _json(self, node: Node) -> str:
        whole = deepcopy(_standalone(node, self._schema))
        for each in walk(whole, *whole["$defs"].values()):
            _narrow(each)
        return self._rule(f"%json {json.dumps(whole)}")

    def _number(self, node: dict[str, Any]) -> str:
        lows = [_first_integer(node[k], k != "minimum") for k in BOUNDS[:2] if k in node]
        highs = [-_first_integer(-node[k], k != "maximum") for k in BOUNDS[2:] if k in node]
        low, high = max(lows, default=None), min(highs, default=None)
        patterns = _integer_patterns(low, high)
        choices = [self._rule(f"/{'|'.join(patterns)}/", "INTEGER")] if patterns else []
        # A float64 that large has no fraction.
        if (
            node["type"] == "number"
            and (low or 0) < _MAX_SAFE_INTEGER
            and (high or 0) > -_MAX_SAFE_INTEGER
        ):
            choices.append(self._json(node))
        return self._either(choices)

    def _object(self, node: dict[str, Any]) -> str:
        rest, required = node.get("additionalProperties", True), node.get("required", [])
        properties = node.get("properties", {})
        properties = properties | {name: rest for name in required if name not in properties}
        quoted = {name: literal(json.dumps(name, ensure_ascii=False)) for name in properties}
        members = [
            self._member(quoted[name], value, "" if name in required else "?")
            for name, value in properties.items()
            if value is not False or name in required
        ]
        if rest is not False:
            taken = f" & ~({' | '.join(quoted.values())})" if quoted else ""
            members.append(self._member(self._rule(_ANY_NAME + taken, "NAME"), rest, "*"))
        inside = f"{self._joined(members).first}{'?' * (not required)} SPACE?" if members else ""
        return self._rule(f'"{{" SPACE? {inside} "}}"')

    def _member(self, name: str, value: Node, repetition: str) -> _Members:
        return self._repeated(self._rule(f"{name} colon {self._value(value)}"), repetition, "comma")

    def _repeated(self, member: str, repetition: str, separator: str) -> _Members:
        later = self._rule(f"({separator} {member}){repetition}")
        first = self._rule(f"{member} {later}") if repetition == "*" else member
        return _Members(first, later, is_optional=bool(repetition))

    def _joined(self, members: list[_Members]) -> _Members:
        """Joins members as a balanced tree, since llguidance recurses along a chain of rules."""
        if len(members) == 1:
            return members[0]
        half = len(members) // 2
        left, right = self._joined(members[:half]), self._joined(members[half:])
        first = f"{left.first} {right.later}" + f" | {right.first}" * left.is_optional
        later = f"{left.later} {right.later}"
        return _Members(
            self._rule(first), self._rule(later), left.is_optional and right.is_optional
        )

    def _array(self, node: dict[str, Any]) -> str:
        prefix, rest = node.get("prefixItems", []), node.get("items", True)
        if isinstance(rest, list):  # as in draft 7
            prefix, rest = rest, node.get("additionalItems", True)
        min_items, max_items = node.get("minItems", 0), node.get("maxItems", math.inf)
        max_items = min(max_items, len(prefix)) if rest is False else max_items
        if min_items > max_items:
            return self._either([])
        prefix = (prefix or [rest])[: None if max_items == math.inf else max_items]
        items = '""'
        if max_items > len(prefix):
            limit = "" if max_items == math.inf else max_items - len(prefix)
            items = f"(comma {self._value(rest)}){{{max(min_items - len(prefix), 0)},{limit}}}"
        for index, item in reversed(list(enumerate(prefix))):
            onward = f"{'comma ' * bool(index)}{self._value(item)} {items}"
            items = self._rule(onward if index < min_items else f"({onward})?")
        return self._rule(f'"[" SPACE? {items} SPACE? "]"')


def _is_exact(value: object) -> bool:
    """Whether llguidance reads each number in the value exactly as it is written."""
    if isinstance(value, list | dict):
        return all(map(_is_exact, value.values() if isinstance(value, dict) else value))
    if isinstance(value, float):
        # Its JSON reader multiplies the digits by a power of ten, so each must be a float64.
        number = Decimal(repr(value))
        exponent = int(number.as_tuple().exponent)
        return (
            abs(value) <= _MAX_SAFE_INTEGER
            and abs(number.scaleb(-exponent)) <= _MAX_SAFE_INTEGER
            and exponent >= -22
        )
    return not isinstance(value, int) or abs(value) <= _MAX_SAFE_INTEGER


def _has_inexact(node: dict[str, Any]) -> bool:
    return not all(_is_exact(node.get(keyword)) for keyword in (*BOUNDS, "const", "enum"))


def _narrow(node: dict[str, Any]) -> None:
    """Moves each bound inward, to a number that llguidance reads exactly."""
    for keyword in (*BOUNDS, "const", "enum"):
        if _is_exact(value := node.get(keyword, 0)):
            continue
        is_lower = keyword in BOUNDS[:2]
        if keyword not in BOUNDS or (
            value > _MAX_SAFE_INTEGER if is_lower else value < -_MAX_SAFE_INTEGER
        ):
            raise GrammarError(
                f"{keyword} cannot be enforced: {value!r:.100} has too many digits to be combined "
                "with the keywords around it"
            )
        if abs(value) > _MAX_SAFE_INTEGER:
            node[keyword] = -_MAX_SAFE_INTEGER if is_lower else _MAX_SAFE_INTEGER
        else:
            inward = Context(prec=15, rounding=ROUND_CEILING if is_lower else ROUND_FLOOR, Emin=-8)
            node[keyword] = float(inward.create_decimal(value))


def _first_integer(bound: float, is_exclusive: bool) -> int:
    """The least integer past a lower bound, whether that is read as a decimal or as a float64."""
    strictest = max(Decimal(repr(bound)), Decimal(bound))
    return math.floor(strictest) + 1 if is_exclusive else math.ceil(strictest)


def _integer_patterns(low: int | None, high: int | None) -> list[str]:
    """Regexes that together match the integers from `low` to `high`. None is no bound."""
    negatives = _positive_patterns(max(1, -(high or 0)), None if low is None else -low)
    zero = ["0"] if (low or 0) <= 0 <= (high or 0) else []
    return [*(f"-{p}" for p in negatives), *zero, *_positive_patterns(max(1, low or 0), high)]


def _positive_patterns(low: int, high: int | None) -> list[str]:
    """Returns regexes that together match the positive integers from `low` to `high`.

    From 17 to 342, they are 1[7-9], [2-9][0-9], [1-2][0-9]{2}, 3[0-3][0-9] and 34[0-2].
    """
    patterns = []
    if high is None:
        patterns.append(f"[1-9][0-9]{{{len(str(low))},}}")
        high = int("9" * len(str(low)))
    while low <= high:
        text, left = str(low), high - low + 1
        free = min(len(text) - len(text.rstrip("0")), len(str(left)) - 1)
        digit = int(text[-1 - free])
        count = min(10 - digit, left // 10**free)
        patterns.append(f"{text[: -1 - free]}[{digit}-{digit + count - 1}][0-9]{{{free}}}")
        low += count * 10**free
    return patterns
