"""Translates a `Grammar`'s source to llguidance's notation. The caller must limit its time."""

import json
import re
from collections.abc import Callable
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax

from ferrule.frontend.structured_output.arguments import arguments_grammar
from ferrule.frontend.structured_output.definition import Part, Syntax, literal
from ferrule.frontend.structured_output.matcher import GrammarError
from ferrule.frontend.structured_output.numbers import has_inexact_numbers, schema_grammar
from ferrule.frontend.structured_output.schema import rewrite_schema

_Subgrammar = dict[str, Any]
"""One entry of llguidance's `grammars`."""


def translate(source: str, try_compiling: Callable[[str], object]) -> tuple[str, list[str]]:
    """Returns a definition that passed `try_compiling`, and a warning for each thing left out.

    Raises `GrammarError`, as `try_compiling` does.
    """
    top, fields = json.loads(source)
    parts = [Part(*each) for each in fields]
    left_out: list[str] = []

    def compiled(subgrammars: list[_Subgrammar]) -> str:
        named = [{"name": f"part_{index}", **each} for index, each in enumerate(subgrammars)]
        definition = json.dumps({"grammars": [{"lark_grammar": top}, *named]})
        try_compiling(definition)
        return definition

    def translated(part: Part, *, tries_alone: bool) -> _Subgrammar:
        tool = "" if part.tool is None else f"the parameters of {part.tool!r}: "
        try:
            subgrammar, dropped = _subgrammar(part)
            if tries_alone:
                try_compiling(json.dumps({"grammars": [subgrammar]}))
        except GrammarError as error:
            if part.is_forced:
                raise GrammarError(f"{tool}{error}") from None
            subgrammar, dropped = _any_object(part), [f"nothing can be enforced: {error}"]
        left_out.extend(tool + reason for reason in dropped)
        return subgrammar

    subgrammars = [translated(part, tries_alone=False) for part in parts]
    try:
        return compiled(subgrammars), left_out
    except GrammarError:
        if all(part.tool is None for part in parts):
            raise
    # llguidance does not say which part is at fault.
    left_out.clear()
    subgrammars = [translated(part, tries_alone=True) for part in parts]
    try:
        return compiled(subgrammars), left_out
    except GrammarError as error:  # together they are past one of its limits
        pairs = zip(parts, subgrammars, strict=True)
        forced = [subgrammar if part.is_forced else _any_object(part) for part, subgrammar in pairs]
        return compiled(forced), [f"no tool's parameters can be enforced: {error}"]


def _any_object(part: Part) -> _Subgrammar:
    return _subgrammar(part._replace(content={"type": "object"}))[0]


def _subgrammar(part: Part) -> tuple[_Subgrammar, list[str]]:
    if part.kind == "json":
        original = _parsed(part.content)
        schema = rewrite_schema(original, is_lenient=not part.is_forced)
        if part.syntax is not None:
            return arguments_grammar(schema, original, Syntax(*part.syntax)), schema.dropped
        return schema_grammar(schema), schema.dropped
    if part.kind == "choice":
        lark = f"start: CHOICE\nCHOICE: {' | '.join(map(literal, part.content))}"
    elif part.kind == "regex":
        lark = f"start: /{regex_to_lark(part.content, 'd')}/"  # or a digit could be of any script
    else:
        lark = _as_lark(part.content)
    return {"lark_grammar": lark}, []


def _as_lark(grammar: str) -> str:
    # Line by line, because the search takes quadratic time in a run of blank lines.
    if any(map(is_lark_syntax, grammar.split("\n"))):
        _check_inline_schemas(grammar)
        return grammar
    try:
        return gbnf_to_lark(grammar)
    except (MemoryError, RecursionError):
        raise
    except Exception as error:  # the converter has no exception of its own
        raise GrammarError(f"the grammar is neither Lark nor GBNF ({error!s:.200})") from None


def _check_inline_schemas(lark: str) -> None:
    """Refuses a `%json` schema with numbers that llguidance would round, as it is not rewritten."""
    for directive in re.finditer(r"%json\s*(?={)", lark):
        try:
            schema, _ = json.JSONDecoder().raw_decode(lark, directive.end())
        except ValueError:  # llguidance explains it, unless it is only part of a string
            continue
        if has_inexact_numbers(rewrite_schema(schema, is_lenient=True)):
            raise GrammarError("a number in %json has too many digits to be enforced there")


def _parsed(schema: object) -> dict[str, Any]:
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
        json.dumps(schema, allow_nan=False)
    except ValueError as error:
        raise GrammarError(f"the schema is not JSON ({error})") from None
    if not isinstance(schema, dict):
        raise GrammarError("the schema must be a JSON object")
    return schema
