"""Writes a chat completion's tool calls in the client's format.

The model sees only functions. A call goes back as a function call, a custom tool's call or the
deprecated `function_call`, according to what the request defined.
"""

from collections.abc import Collection
from typing import Any

from ferrule.frontend.delta import Delta, ToolCall, ToolCallEnd
from ferrule.server.custom_tools import parse_input


class ToolCallWriter:
    """Writes the tool calls of one reply. Each delta with a call must pass through `fields`."""

    def __init__(self, custom_names: Collection[str], *, is_legacy: bool, is_stream: bool) -> None:
        self._custom_names = custom_names
        self._is_legacy = is_legacy
        self._is_stream = is_stream
        # By choice. A custom tool's input is a JSON string, which is decoded once it is whole.
        self._pending: dict[int, tuple[ToolCall, list[str]]] = {}

    def fields(self, delta: Delta) -> dict[str, Any]:
        """Returns the fields that the delta's tool calls add to the message."""
        calls = []
        for event in delta.events:
            if isinstance(event, ToolCall):
                if event.name in self._custom_names:
                    self._pending[delta.index] = event, []
                if pending := self._pending.get(delta.index):
                    pending[1].append(event.arguments)
                else:
                    calls.append(self._function_call(event))
            elif isinstance(event, ToolCallEnd) and delta.index in self._pending:
                calls.append(self._custom_call(*self._pending.pop(delta.index)))
        if not calls:
            return {}
        return {"function_call": calls[0]["function"]} if self._is_legacy else {"tool_calls": calls}

    def finish_reason(self, delta: Delta) -> str | None:
        is_renamed = self._is_legacy and delta.finish_reason == "tool_calls"
        return "function_call" if is_renamed else delta.finish_reason

    def _function_call(self, call: ToolCall) -> dict[str, Any]:
        if call.id is None:
            return self._index_field(call) | {"function": {"arguments": call.arguments}}
        function = {"name": call.name, "arguments": call.arguments}
        return self._index_field(call) | {"id": call.id, "type": "function", "function": function}

    def _custom_call(self, call: ToolCall, pieces: list[str]) -> dict[str, Any]:
        custom = {"name": call.name, "input": parse_input("".join(pieces))}
        return self._index_field(call) | {"id": call.id, "type": "custom", "custom": custom}

    def _index_field(self, call: ToolCall) -> dict[str, Any]:
        return {"index": call.index} if self._is_stream else {}
