"""Finds a model's format of tool calls, by having its chat template write one."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import product
from typing import Any

from ferrule.core.tool_format import (
    LiteralArguments,
    TaggedArguments,
    ToolCallFormat,
    is_json_object,
    markers_of,
    may_be_bare_json,
    words_of,
)
from ferrule.frontend.tokenizer import Tokenizer
from ferrule.frontend.tool_formats import HERMES

SAMPLE_CALL = {"name": "sample_name", "arguments": {"sample_key": "sample_value"}}

_PARAMETERS = {
    "type": "object",
    "properties": {"sample_key": {"type": "string", "description": "A text."}},
    "required": ["sample_key"],
}
_FUNCTION = {"name": "sample_name", "description": "A tool.", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_QUESTION = {"role": "user", "content": "sample_question"}
_OPENINGS = ([_QUESTION], [{"role": "system", "content": "sample_rule"}, _QUESTION])


def detect_tool_format(
    tokenizer: Tokenizer, formats: Sequence[ToolCallFormat]
) -> ToolCallFormat | None:
    """Returns the first of `formats` that the template uses, or None if it uses another.

    A template with no sign of tools gets Hermes's, which the renderer then describes to the model.
    """
    if not (template := tokenizer.template_text()):
        return None
    written = written_call(tokenizer)
    if written is not None and (found := _format_in(written, formats)):
        return found
    if written is None and (found := _format_with_markers(formats, lambda m: m in template)):
        return found
    prompts = [prompt for opening in _OPENINGS if (prompt := _render(tokenizer, opening))]
    if prompts and not any("sample_name" in prompt for prompt in prompts):
        return HERMES if HERMES in formats else None
    if written is not None:
        return None
    # LFM2's first templates do not even show the markers.
    return _format_with_markers([each for each in formats if each.end], tokenizer.added_id)


def written_call(tokenizer: Tokenizer) -> str | None:
    """Returns a prompt that ends with `SAMPLE_CALL`, or None if the template writes no calls."""
    as_text = SAMPLE_CALL | {"arguments": json.dumps(SAMPLE_CALL["arguments"])}
    # Kimi's templates write the id in place of the name, and Mistral's need a short one.
    ids = ("functions.sample_name:0", "call00001")
    for opening, function, call_id in product(_OPENINGS, (SAMPLE_CALL, as_text), ids):
        call = {"id": call_id, "type": "function", "function": function}
        reply = {"role": "assistant", "content": "", "tool_calls": [call]}
        prompt = _render(tokenizer, [*opening, reply], add_generation_prompt=False)
        if prompt and "sample_value" in prompt:
            return prompt
    return None


def _render(
    tokenizer: Tokenizer, messages: list[Any], *, add_generation_prompt: bool = True
) -> str | None:
    with suppress(Exception):  # a template is a program, and may raise anything
        prompt = tokenizer.require_source("messages").apply_chat_template(
            messages,
            tools=list(_TOOLS),
            xml_tools=_TOOLS,  # SmolLM3's name for them
            chat_template=tokenizer.chat_template(_TOOLS),
            add_generation_prompt=add_generation_prompt,
            tokenize=False,
        )
        return str(prompt)
    return None


def _format_in(prompt: str, formats: Sequence[ToolCallFormat]) -> ToolCallFormat | None:
    """Finds the sample call in a format: exactly, else spaced or ordered in another way."""
    samples = [(each, sample) for each in formats for sample in _sample_starts(each)]
    attempts = [(each, re.escape(sample)) for each, sample in samples]
    attempts += [(each, r"\s*".join(map(re.escape, _pieces(text)))) for each, text in samples]
    attempts += [
        (each, rf"{re.escape(each.start)}\s*\[?\s*{{[^<]*sample_value")
        for each in filter(is_json_object, formats)
    ]
    for tool_format, pattern in attempts:
        if re.search(pattern.replace(re.escape("{id}"), r"[\w.:]+"), prompt):
            return tool_format
    return None


def _sample_starts(tool_format: ToolCallFormat) -> Iterator[str]:
    """Yields the ways in which a format writes the sample call, up to its argument's value."""
    match tool_format.arguments:
        case TaggedArguments(pattern):
            heads = [pattern.partition("{value}")[0].replace("{is_string}", "true")]
        case LiteralArguments(opening, assignment, quote=quote):
            heads = [
                f"{opening}{{key}}{assignment}{each}" for each in ([quote] if quote else "'\"")
            ]
        case _:
            heads = ['{"{key}": "']
    start = tool_format.start + ("[" if tool_format.is_list else "")
    if may_be_bare_json(tool_format):
        start = "\n"
    for call, head in product(tool_format.calls, heads):
        sample = start + call.partition("{arguments}")[0] + head + "sample_value"
        yield sample.replace("{name}", "sample_name").replace("{key}", "sample_key")


def _pieces(text: str) -> list[str]:
    """Splits text wherever a template may put whitespace."""
    return [p for word in words_of(text) for p in re.findall(r"\{id\}|\[\{|\w+|\W", word)]


def _format_with_markers(
    formats: Iterable[ToolCallFormat], is_there: Callable[[str], object]
) -> ToolCallFormat | None:
    """Returns the format whose markers are all there. Of several, it is the most specific."""
    found = [each for each in formats if all(map(is_there, markers_of(each)))]
    return max(found, key=lambda each: len("".join(markers_of(each))), default=None)
