"""Converts the items of a request's `input` to chat messages.

The API has an item for each span of reasoning, each text and each call. A run of those is one
assistant message, as chat completions would have returned it.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ferrule.core.errors import InvalidRequestError
from ferrule.frontend.chat.messages import Message, text_of
from ferrule.frontend.spelling import refuse_misspelt
from ferrule.server.encoded_reasoning import decode_reasoning
from ferrule.server.media import note_for

Item = dict[str, Any]
FunctionNamer = Callable[[str, str | None], str]
"""Gives the name by which the model knows a tool, from its name and its namespace."""

WRITE_A_SUMMARY = "compaction is not supported; ask the model for a summary, and send it as input"

_ROLES = ("user", "assistant", "system", "developer")
_NOT_IN_PROMPT = (
    "additional_tools",  # these two change the request's settings
    "configuration_update",
    "mcp_approval_request",  # a call that was approved has an item of its own
    "mcp_approval_response",
    "mcp_list_tools",
    "reasoning_deadline",
)
_HOSTED_CALLS = {
    "code_interpreter_call": ("outputs",),
    "file_search_call": ("results",),
    "image_generation_call": ("result", "error"),
    "mcp_call": ("output", "error"),
    "web_search_call": ("results",),
}
"""The calls that another server ran itself, with the keys that hold what came of them."""
_BOOKKEEPING = {"type", "id", "call_id", "status", "caller", "created_by", "execution"}
_MEDIA = {
    "computer_screenshot": "An image",
    "image": "An image",
    "input_audio": "Audio",
    "input_file": "A file",
    "input_image": "An image",
}
_REFUSED = {
    "item_reference": "Ferrule stores no items, so send the item itself; most clients do that "
    "when store is false",
    "compaction": "only the server that compacted a conversation can read it; send the items "
    "that it replaced, or a summary of them as a message",
    "compaction_trigger": WRITE_A_SUMMARY,
}


def to_messages(items: Sequence[Item | str], function_name: FunctionNamer) -> list[Message]:
    """Converts items to messages. An error names the index of its item."""
    conversation = _Conversation(function_name)
    for index, item in enumerate(items):
        try:
            conversation.add({"role": "user", "content": item} if isinstance(item, str) else item)
        except ValueError as error:
            raise InvalidRequestError(f"input[{index}]: {error}", "input") from None
    conversation.end_turn()
    return conversation.messages


class _Conversation:
    """The messages so far, and the parts of the assistant's turn that is still open."""

    def __init__(self, function_name: FunctionNamer) -> None:
        self.messages: list[Message] = []
        self._function_name = function_name
        self._reasoning: list[str] = []
        self._texts: list[str] = []
        self._calls: list[Message] = []
        self._previous: Item = {}

    def add(self, item: Item) -> None:
        item = {key: value for key, value in item.items() if value is not None}
        kind = item.setdefault("type", "item_reference" if item.keys() == {"id"} else "message")
        if not isinstance(kind, str):
            raise ValueError("its type must be a string")
        if kind in _REFUSED:
            raise ValueError(_REFUSED[kind])
        if kind == "message":
            self._add_message(item)
        elif kind == "reasoning":
            self._reasoning.append(_reasoning_of(item))
        elif kind in _HOSTED_CALLS:
            self._add_hosted_call(item)
        elif kind.endswith("_call") or kind == "program":
            self._calls.append(self._call(item))
        elif kind.endswith("_output"):
            self._append(_result(_call_id(item), _output_of(item)))
        elif kind == "agent_message":  # Codex's, from one of its agents to another
            self._append({"role": "user", "content": _agent_text(item.get("content"))})
        elif kind == "current_time_reminder":
            time = _string(item, "current_time")
            self._append({"role": "developer", "content": f"The current time is {time}."})
        elif kind not in _NOT_IN_PROMPT:
            raise ValueError(f"an item of the type {kind!r:.60} is not supported")
        self._previous = item

    def end_turn(self) -> None:
        reasoning = "".join(self._reasoning)
        if reasoning or self._texts or self._calls:
            turn: Message = {"role": "assistant", "content": "".join(self._texts)}
            turn |= {"reasoning_content": reasoning} if reasoning else {}
            self.messages.append(turn | ({"tool_calls": self._calls} if self._calls else {}))
        self._reasoning, self._texts, self._calls = [], [], []

    def _append(self, message: Message) -> None:
        self.end_turn()
        self.messages.append(message)

    def _add_message(self, item: Item) -> None:
        refuse_misspelt(item, ("role", "content"))
        if item.get("tool_calls") or item.get("role") == "tool":
            raise ValueError("calls and results are function_call and function_call_output items")
        if (role := item.get("role")) not in _ROLES:
            raise ValueError(f"its role must be one of {', '.join(_ROLES)}")
        if role != "assistant":
            self._append({"role": role, "content": text_of(item.get("content"))})
            return
        if self._texts and self._previous["type"] == "message":
            if self._previous.get("phase") == "commentary":  # the turn went on
                self._texts.append("\n\n")
            elif not self._calls:
                self.end_turn()
        self._texts.append(text_of(item.get("content", "")))

    def _add_hosted_call(self, item: Item) -> None:
        """Adds a call and its result, ahead of any calls that still wait for theirs."""
        keys, waiting = _HOSTED_CALLS[item["type"]], self._calls
        outcome = {key: item.pop(key) for key in keys if key in item}
        if item["type"] == "image_generation_call" and "result" in outcome:
            outcome["result"] = {"type": "image"}  # it is base64
        text = "\n".join(map(_as_text, outcome.values())) or _as_text(item.get("status", ""))
        self._calls = [self._call(item)]
        self._append(_result(_call_id(item), text))
        self._calls = waiting

    def _call(self, item: Item) -> Message:
        kind = item["type"]
        arguments: object
        if kind in ("function_call", "custom_tool_call", "mcp_call"):
            refuse_misspelt(item, ("arguments", "call_id", "namespace"))
            key = "server_label" if kind == "mcp_call" else "namespace"
            namespace = _string(item, key) if item.get(key) else None
            name = self._function_name(_string(item, "name"), namespace)
            is_custom = kind == "custom_tool_call"
            arguments = {"input": _string(item, "input")} if is_custom else item.get("arguments")
        else:  # a built-in tool, such as the shell
            name = kind.removesuffix("_call")
            fields = {key: value for key, value in item.items() if key not in _BOOKKEEPING}
            arguments = item.get("action") or item.get("operation") or item.get("arguments", fields)
        function = {"name": name, "arguments": arguments}
        return {"id": _call_id(item), "type": "function", "function": function}


def _result(call_id: str, text: str) -> Message:
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def _call_id(item: Item) -> str:
    """Returns the id that pairs a call with its result. Some built-in tools have only `id`."""
    return next((_string(item, key) for key in ("call_id", "id") if key in item), "")


def _reasoning_of(item: Item) -> str:
    """Returns the fullest text that a reasoning item has. Clients keep different parts of it."""
    return (
        "\n".join(_texts(item, "content"))
        or decode_reasoning(item.get("encrypted_content"))
        or "\n\n".join(_texts(item, "summary"))
    )


def _texts(item: Item, key: str) -> Iterator[str]:
    parts = item.get(key) or []
    for part in parts if isinstance(parts, list) else [parts]:
        match part:
            case str(text) | {"text": str(text)}:
                yield text
            case _:
                raise ValueError(f"its {key} must be a list of parts that have text")


def _agent_text(content: object) -> str:
    """Joins a message's parts. Codex marks a task as encrypted, but it is as the model wrote it."""
    parts = content if isinstance(content, list) else [content]
    return text_of([p.get("encrypted_content", p) if isinstance(p, dict) else p for p in parts])


def _output_of(item: Item) -> str:
    if item["type"] == "tool_search_output":  # the tools themselves join the request's
        tools = item.get("tools", [])
        return f"{len(tools) if isinstance(tools, list) else 0} tools were found and added."
    if item["type"] in ("function_call_output", "custom_tool_call_output"):
        refuse_misspelt(item, ("output", "call_id"))
        if "output" not in item and "content" in item:
            raise ValueError("a call's result goes in output, not in content")
        return _as_text(item.get("output", ""))
    return _as_text(item.get("output") or item.get("result") or item.get("status", ""))


def _as_text(output: object) -> str:
    """Returns a tool's output as text, with a note in place of media."""
    match output:
        case str(text) | {"type": "input_text" | "output_text" | "text", "text": str(text)}:
            return text
        case {"type": str(kind)} if kind in _MEDIA:
            return note_for(_MEDIA[kind])
        case [*parts] if all(isinstance(part, str | dict) for part in parts):
            return "\n".join(map(_as_text, parts))
    return json.dumps(output, ensure_ascii=False)


def _string(item: Item, key: str) -> str:
    if not isinstance(value := item.get(key), str):
        raise ValueError(f"its {key} must be a string")
    return value
