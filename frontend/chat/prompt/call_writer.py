"""Writes tool calls as a model would, for a prompt whose chat template does not."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ferrule.core.tool_format import (
    LiteralArguments,
    TaggedArguments,
    ToolCallFormat,
    is_json_object,
)


def write_calls(tool_format: ToolCallFormat, functions: Sequence[Mapping[str, Any]]) -> str:
    """Returns the text of one reply's calls, each a `name` and a mapping of `arguments`."""
    calls = [_call(tool_format, function, number) for number, function in enumerate(functions)]
    blocks = calls if tool_format.separator is None else [tool_format.separator.join(calls)]
    if tool_format.is_list:
        blocks = [f"[{block}]" for block in blocks]
    between = "\n" if tool_format.end else ""
    return between.join(tool_format.start + block + tool_format.end for block in blocks)


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _call(tool_format: ToolCallFormat, function: Mapping[str, Any], number: int) -> str:
    name, arguments = str(function["name"]), function["arguments"]
    match tool_format.arguments:
        case TaggedArguments(pattern):
            text = "".join(_tagged(pattern, key, value) for key, value in arguments.items())
        case LiteralArguments() as syntax:
            text = syntax.opening + _assignments(syntax, arguments) + syntax.closing
        case _:
            text = as_json(arguments)
    name = as_json(name)[1:-1] if is_json_object(tool_format) else name
    call_id = f"call{number:05}" if tool_format.ids == "short" else str(number)
    return _filled(tool_format.calls[0], name=name, id=call_id, arguments=text)


def _tagged(pattern: str, key: object, value: object) -> str:
    is_string = isinstance(value, str)
    text = str(value) if is_string else as_json(value)
    return _filled(pattern, key=str(key), is_string=as_json(is_string), value=text)


def _assignments(syntax: LiteralArguments, values: Mapping[str, Any]) -> str:
    keys = sorted(values) if syntax.sorts_keys else values
    return syntax.separator.join(
        f"{key}{syntax.assignment}{_literal(syntax, values[key])}" for key in keys
    )


def _literal(syntax: LiteralArguments, value: object) -> str:
    if syntax.quote is None:
        return as_json(value) if isinstance(value, str) else repr(value)
    match value:
        case str():
            return syntax.quote + value + syntax.quote
        case Mapping():
            return "{" + _assignments(syntax, value) + "}"
        case list():
            return "[" + syntax.separator.join(_literal(syntax, item) for item in value) + "]"
    return as_json(value)


def _filled(pattern: str, **values: str) -> str:
    """Fills a pattern's placeholders in one pass, so that a value may look like one."""
    return re.sub(rf"\{{({'|'.join(values)})\}}", lambda match: values[match[1]], pattern)
