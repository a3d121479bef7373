"""Tells a model of its tools, where the chat template leaves them out."""

from collections.abc import Mapping, Sequence
from typing import Any

from ferrule.core.tool_format import ToolCallFormat
from ferrule.frontend.chat.messages import Message, turn
from ferrule.frontend.chat.prompt.call_writer import as_json, write_calls
from ferrule.frontend.chat.prompt.message_rewrites import opening_instructions

_EXAMPLE_CALL = {"name": "function_name", "arguments": {"parameter_name": "value"}}
_TOOL_PROMPT = """\
# Tools

You can call the functions that are listed between <tools> and </tools>:
<tools>
{tools}
</tools>

If you need a function, write the call in this form:
{example}

The function's result then comes back to you. Use it to answer the user in plain words, and do not \
repeat the call. If you need no function, just answer."""


def with_tool_prompt(
    messages: list[Message], tools: Sequence[Mapping[str, Any]], tool_format: ToolCallFormat
) -> list[Message]:
    """Lists the tools, and shows how to call one, at the end of the opening system messages."""
    example = write_calls(tool_format, [_EXAMPLE_CALL])
    text = _TOOL_PROMPT.format(tools="\n".join(map(as_json, tools)), example=example)
    if not (opening := opening_instructions(messages)):
        return [turn("system", text), *messages]
    *earlier, last = opening
    last = last | {"content": f"{last['content']}\n\n{text}"}
    return [*earlier, last, *messages[len(opening) :]]
