"""Turns the raw text of an argument into JSON of the type that its schema asks for."""

import json
import re
from typing import NoReturn

from ferrule.frontend.chat.parsers.literal_parser import (
    CONSTANTS,
    escaped,
    literal_json,
    scalar_json,
)
from ferrule.frontend.chat.parsers.text_cursor import WHITESPACE, Sink
from ferrule.frontend.structured_output.argument_types import JSON_TYPES, ValueType

_STRING = frozenset({"string"})
_CONTAINERS = {"[": "array", "{": "object"}
_LONGEST_CONSTANT = max(map(len, CONSTANTS))


class TypedValue:
    """Passes one value to `sink` as JSON text. It streams once it can only be a string."""

    def __init__(self, value_type: ValueType, sink: Sink, *, is_string: bool | None = None) -> None:
        """`is_string` is what the model has said of the value. The schema overrules it."""
        types = value_type.types
        self._listed = value_type.listed_strings
        if is_string and "string" in types:
            types = _STRING
        elif is_string is False and types <= {"string", "null"}:
            types, self._listed = _STRING | {"null"}, ()
        elif is_string is False:
            types = frozenset(JSON_TYPES) - _STRING
        self._types = types
        self._sink = sink
        self._held: list[str] | None = []
        self._length = 0
        self._is_numeric = True

    def add(self, text: str) -> None:
        if not text:
            return
        if self._held is None:
            self._sink(escaped(text))
            return
        self._held.append(text)
        self._length += len(text)
        self._is_numeric &= re.fullmatch(r"[0-9eE.+-]+", text) is not None
        may_be_scalar = self._is_numeric or self._length <= _LONGEST_CONSTANT
        may_be_other = may_be_scalar or _CONTAINERS.get(self._held[0][0]) in self._types
        if self._types == _STRING or ("string" in self._types and not may_be_other):
            self._open_string()

    def finish(self) -> None:
        if self._held is not None and (other := self._as_other_type("".join(self._held))):
            self._sink(other)
        else:
            self._open_string()
            self._sink('"')

    def cut(self) -> None:
        """Passes on the text so far, as the unfinished value that it is."""
        if self._held is not None and "string" not in self._types:
            self._sink("".join(self._held))
        else:
            self._open_string()

    def _open_string(self) -> None:
        if self._held is not None:
            self._sink('"' + escaped("".join(self._held)))
            self._held = None

    def _as_other_type(self, text: str) -> str | None:
        """Returns the text as JSON, unless it is to be a string."""
        if "string" not in self._types:
            text = text.strip(WHITESPACE)
            if scalar := scalar_json(text) or CONSTANTS.get(text.lower()):
                return scalar
            return text if _is_json(text) else literal_json(text)
        if text in self._listed:
            return None
        if text[:1] in _CONTAINERS:
            return text if _CONTAINERS[text[0]] in self._types and _is_json(text) else None
        scalar = scalar_json(text)
        return scalar if scalar and _scalar_type(scalar) in self._types else None


def _scalar_type(scalar: str) -> str:
    if scalar in CONSTANTS:
        return "null" if scalar == "null" else "boolean"
    return "integer" if scalar.lstrip("-").isdigit() else "number"


def _is_json(text: str) -> bool:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(constant)

    try:
        json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError):
        return False
    return True
