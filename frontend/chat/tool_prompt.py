"""Tells a model of its tools, where the chat template leaves them out."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ferrule.frontend.chat.message_rewrites import opening_instructions
from ferrule.frontend.chat.messages import Message, turn

_TOOL_PROMPT = """\
# Tools

You can call the functions that are listed between <tools> and </tools>:
<tools>
{tools}
</tools>

Call a function when it helps you to answer, and wait for its result. Write each call in this form:
{example}"""


def with_tool_prompt(
    messages: list[Message], tools: Sequence[Mapping[str, Any]], example_call: str
) -> list[Message]:
    """Lists the tools, and shows how to call one, at the end of the opening system messages."""
    listed = "\n".join(json.dumps(tool, ensure_ascii=False, default=str) for tool in tools)
    text = _TOOL_PROMPT.format(tools=listed, example=example_call)
    if not (opening := opening_instructions(messages)):
        return [turn("system", text), *messages]
    last = opening.pop()
    last = last | {"content": f"{last['content']}\n\n{text}"}
    return [*opening, last, *messages[len(opening) + 1 :]]
