"""Renders the frontend's deltas as a message, either whole or as the events of a stream."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from uuid import uuid4

import msgspec

from ferrule.core.errors import InvalidRequestError
from ferrule.frontend.chat.messages import parse_arguments
from ferrule.frontend.delta import Answer, Delta, Reasoning, ToolCall, ToolCallEnd
from ferrule.frontend.request_state import RequestState
from ferrule.server.anthropic.errors import REQUEST_ID_HEADER, encode_error, new_request_id
from ferrule.server.anthropic.protocol import MessagesRequest
from ferrule.server.encoded_reasoning import encode_reasoning
from ferrule.server.errors import ApiError
from ferrule.server.json_body import check_values
from ferrule.server.json_encoding import Json, ServerEvent
from ferrule.server.reply import Reply

_INPUT_DEPTH = 5
"""The containers around a call's input when a client sends it back in a body."""


class MessageReply(Reply):
    """The reply to `/v1/messages`. Each run of reasoning or of text, and each call, is a block."""

    body: MessagesRequest

    def __init__(
        self,
        body: MessagesRequest,
        request_state: RequestState,
        max_model_len: int,
        max_json_depth: int,
    ) -> None:
        super().__init__(body, request_state)
        self.headers = {REQUEST_ID_HEADER: new_request_id()}
        self._max_model_len = max_model_len
        self._max_json_depth = max_json_depth
        self._omits_thinking = body.thinking is not None and body.thinking.display == "omitted"
        self._eager_tools = {tool.name for tool in body.tools if tool.eager_input_streaming}
        self._has_calls = False
        self._stop: Json = {"stop_reason": None, "stop_sequence": None}
        # The open block of a stream
        self._index = -1
        self._open_type: str | None = None
        self._is_held = False
        self._held: list[str] = []

    def whole(self, choices: list[Delta]) -> Json:
        (choice,), content = choices, list[Json]()
        for event, following in zip(choice.events, [*choice.events[1:], None], strict=False):
            match event, following:
                case Answer(text), _:
                    content.append({"type": "text", "text": text})
                case Reasoning(text), _:
                    shown, omitted = ("", text) if self._omits_thinking else (text, "")
                    content.append(_thinking_block(shown, encode_reasoning(omitted)))
                case ToolCall() as call, ToolCallEnd() as end:
                    content.append(_call_block(call, self._input(call.arguments, end)))
        self._has_calls = bool(choice.tool_calls)
        return self._message(content) | self._stop_fields(choice)

    def opening(self) -> Iterable[ServerEvent]:
        return ({"type": "message_start", "message": self._message([]) | self._stop},)

    def events(self, delta: Delta) -> Iterator[Json]:
        for event in delta.events:
            match event:
                case Answer(text):
                    if self._open_type != "text":
                        yield from self._start_block({"type": "text", "text": ""})
                    yield self._block_delta("text_delta", "text", text)
                case Reasoning(text):
                    if self._open_type != "thinking":
                        block = _thinking_block("", "")
                        yield from self._start_block(block, is_held=self._omits_thinking)
                    yield from self._send_or_hold("thinking_delta", "thinking", text)
                case ToolCall(name=name, arguments=text):
                    if name is not None:
                        # The SDK raises on invalid JSON, so arguments wait until they are checked.
                        self._has_calls, is_held = True, name not in self._eager_tools
                        yield from self._start_block(_call_block(event, {}), is_held=is_held)
                    yield from self._send_or_hold("input_json_delta", "partial_json", text)
                case ToolCallEnd():
                    if self._is_held:
                        arguments = self._input("".join(self._held), event)
                        text = msgspec.json.encode(arguments).decode()
                        yield self._block_delta("input_json_delta", "partial_json", text)
                    yield from self._stop_block()
        if delta.finish_reason is not None:
            self._stop = self._stop_fields(delta)

    def keep_alive(self) -> Iterable[ServerEvent]:
        return ({"type": "ping"},)

    def ending(self) -> Iterator[ServerEvent]:
        yield from self._stop_block()
        yield {"type": "message_delta", "delta": self._stop, "usage": self._usage()}
        yield {"type": "message_stop"}

    def failure(self, error: ApiError) -> Iterable[ServerEvent]:
        data = encode_error(error, self.headers[REQUEST_ID_HEADER])
        return (b"event: error\ndata: %b\n\n" % data,)

    def _start_block(self, block: Json, *, is_held: bool = False) -> Iterator[Json]:
        yield from self._stop_block()
        self._index += 1
        self._open_type, self._is_held, self._held = block["type"], is_held, []
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _send_or_hold(self, kind: str, key: str, text: str) -> Iterator[Json]:
        if self._is_held:
            self._held.append(text)
        elif text:
            yield self._block_delta(kind, key, text)

    def _block_delta(self, kind: str, key: str, text: str) -> Json:
        delta = {"type": kind, key: text}
        return {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _stop_block(self) -> Iterator[Json]:
        if self._open_type == "thinking":
            signature = encode_reasoning("".join(self._held))
            yield self._block_delta("signature_delta", "signature", signature)
        if self._open_type is not None:
            self._open_type = None
            yield {"type": "content_block_stop", "index": self._index}

    def _input(self, arguments: str, end: ToolCallEnd) -> object:
        """Returns a call's arguments as an object that the client can send back.

        Text that is no such object is kept whole under one key, as the next prompt would have it.
        So are arguments that were left unfinished, whose first part could pass for a whole call.
        """
        if end.is_complete:
            with suppress(InvalidRequestError):
                parsed = parse_arguments(arguments)
                check_values([parsed], "arguments", self._max_json_depth, _INPUT_DEPTH)
                return parsed
        return {"arguments": arguments}

    def _message(self, content: list[Json]) -> Json:
        return {
            "id": f"msg_{uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": self.body.model,
            "content": content,
            "usage": self._usage(),
        }

    def _stop_fields(self, last: Delta) -> Json:
        state, sequence = self.request_state, None
        if last.finish_reason == "length":
            is_full = state.num_prompt_tokens + state.num_output_tokens >= self._max_model_len
            was_clamped = is_full and state.num_output_tokens != state.params.max_tokens
            reason = "model_context_window_exceeded" if was_clamped else "max_tokens"
        elif last.finish_reason == "stop" and isinstance(last.stop_reason, str):
            reason, sequence = "stop_sequence", last.stop_reason
        else:
            reason = "tool_use" if self._has_calls else "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        state = self.request_state
        return {
            "input_tokens": state.num_prompt_tokens - state.num_cached_tokens,
            "cache_read_input_tokens": state.num_cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": state.num_output_tokens,
            "output_tokens_details": {"thinking_tokens": state.num_reasoning_tokens},
        }


def _thinking_block(text: str, signature: str) -> Json:
    return {"type": "thinking", "thinking": text, "signature": signature}


def _call_block(call: ToolCall, arguments: object) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}
