"""Renders the frontend's deltas as a response, either whole or as the events of a stream."""

import json
import time
import uuid
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import count

import msgspec

from ferrule.core.request import TokenLogprobs
from ferrule.frontend.delta import Answer, Delta, Event, Reasoning, ToolCall, ToolCallEnd
from ferrule.frontend.request_state import RequestState
from ferrule.server.errors import ApiError
from ferrule.server.json_encoding import Json
from ferrule.server.logprobs import LogprobWriter
from ferrule.server.reply import Reply
from ferrule.server.responses.output_items import (
    CustomCallItem,
    FunctionCallItem,
    MessageItem,
    OutputItem,
    ReasoningItem,
    Status,
)
from ferrule.server.responses.protocol import ResponsesRequest
from ferrule.server.responses.tool_choice import echo_choice


class ResponsesReply(Reply):
    """The reply to `/v1/responses`. A whole one is the response that its stream would end with."""

    body: ResponsesRequest

    def __init__(self, body: ResponsesRequest, request_state: RequestState) -> None:
        super().__init__(body, request_state)
        # Encoded here, in a worker thread: they may be megabytes, and several events repeat them.
        self._settings = {name: _encoded(value) for name, value in self._echo().items()}
        self._items: list[OutputItem] = []
        self._open: OutputItem | None = None
        self._sequence_numbers = count()
        self._logprobs = LogprobWriter(request_state.tokenizer)
        self._status: Status = "completed"

    def whole(self, choices: list[Delta]) -> Json:
        deque(self._item_events(choices[0]), maxlen=0)
        return self._final_response()

    def opening(self) -> Iterable[Json]:
        return self._numbered(map(self._progress, ("created", "in_progress")))

    def events(self, delta: Delta) -> Iterable[Json]:
        return self._numbered(self._item_events(delta))

    def keep_alive(self) -> Iterable[Json]:
        """Sends a real event, since Codex does not count a comment as life.

        OpenAI's TypeScript client takes `response.in_progress` for the whole state so far, so
        inside an item the event is an empty delta.
        """
        if self._open is not None:
            return self._numbered(self._open.keep_alive())
        return self._numbered([self._progress("in_progress")])

    def ending(self) -> Iterable[Json]:
        event = {"type": f"response.{self._status}", "response": self._final_response()}
        return self._numbered([event])

    def failure(self, error: ApiError) -> Iterable[Json]:
        """Reports the error twice: the `openai` package raises on one event, Codex on the other."""
        deque(self._close("incomplete"), maxlen=0)  # unsent, or Codex would run half a call
        error = replace(error, message=error.message.encode(errors="replace").decode())
        fields = json.loads(error.encode())["error"]
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        response = self._response("failed", error={"code": code, "message": error.message})
        return self._numbered(
            [
                fields | {"type": "error", "error": fields},
                {"type": "response.failed", "response": response},
            ]
        )

    def _numbered(self, events: Iterable[Json]) -> Iterator[Json]:
        for event in events:
            event["sequence_number"] = next(self._sequence_numbers)
            yield event

    def _item_events(self, delta: Delta) -> Iterator[Json]:
        shares = self._logprobs_by_answer(delta) if delta.text_logprobs else iter(())
        for event in delta.events:
            if isinstance(event, ToolCallEnd):
                yield from self._close("completed" if event.is_complete else "incomplete")
                continue
            if isinstance(event, Reasoning) and not self.body.include_reasoning:
                continue
            if (item := self._new_item(event)) is not None:
                yield from self._start(item)
            assert self._open is not None
            if isinstance(self._open, MessageItem):
                self._open.add_logprobs(next(shares, ()))
            yield from self._open.add(
                event.arguments if isinstance(event, ToolCall) else event.text
            )
        if delta.finish_reason is not None:
            self._status = "incomplete" if delta.finish_reason == "length" else "completed"
            if not self._items:  # so that the history has a turn for it, as a chat's has
                yield from self._start(MessageItem(0))
            yield from self._close(self._status)

    def _new_item(self, event: Event) -> OutputItem | None:
        """Returns the item that an event starts, or None if it continues the open one."""
        index, body = len(self._items), self.body
        if isinstance(event, Answer) and not isinstance(self._open, MessageItem):
            return MessageItem(index)
        if isinstance(event, Reasoning) and not isinstance(self._open, ReasoningItem):
            return ReasoningItem(
                index,
                has_summary=body.reasoning.wanted_summary is not None,
                is_packed="reasoning.encrypted_content" in body.include,
            )
        if isinstance(event, ToolCall) and event.name is not None:
            tool = body.toolset.find(event.name)
            kind = CustomCallItem if tool and tool.type == "custom" else FunctionCallItem
            return kind(index, event, tool)
        return None

    def _start(self, item: OutputItem) -> Iterator[Json]:
        yield from self._close("completed")
        self._open = item
        self._items.append(item)
        yield from item.open()

    def _close(self, status: Status) -> Iterator[Json]:
        item, self._open = self._open, None
        if item is not None:
            yield from item.close(status)

    def _logprobs_by_answer(self, delta: Delta) -> Iterator[list[msgspec.Raw]]:
        """Shares a delta's logprobs out among its spans of answer, by the bytes that they cover.

        Whitespace is not counted, since the parser drops it around calls and reasoning.
        """
        entries, tokenizer = deque(delta.text_logprobs), self.request_state.tokenizer
        for answer in [event for event in delta.events if isinstance(event, Answer)][:-1]:
            share: list[TokenLogprobs] = []
            missing = _visible_length(answer.text.encode())
            while entries and missing > 0:
                share.append(entries.popleft())
                missing -= _visible_length(tokenizer.token_bytes(share[-1].token_id))
            yield [_encoded(self._logprobs.entry(each)) for each in share]
        yield [_encoded(self._logprobs.entry(each)) for each in entries]

    def _progress(self, name: str) -> Json:
        return {"type": f"response.{name}", "response": self._response("in_progress")}

    def _final_response(self) -> Json:
        if self._status == "incomplete":
            return self._response("incomplete", incomplete_details={"reason": "max_output_tokens"})
        return self._response("completed", completed_at=int(time.time()))

    def _response(self, status: str, **fields: object) -> Json:
        state: Json = {
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [item.json() for item in self._items],
            "usage": None if status == "in_progress" else self._usage(),
        }
        return self._settings | state | fields

    def _usage(self) -> Json:
        state = self.request_state
        cached = {"cached_tokens": state.num_cached_tokens, "cache_write_tokens": 0}
        return {
            "input_tokens": state.num_prompt_tokens,
            "input_tokens_details": cached,
            "output_tokens": state.num_output_tokens,
            "output_tokens_details": {"reasoning_tokens": state.num_reasoning_tokens},
            "total_tokens": state.num_prompt_tokens + state.num_output_tokens,
        }

    def _echo(self) -> Json:
        """Returns the fields that never change: the response's id, and the settings in effect."""
        body, params, toolset = self.body, self.request_state.params, self.body.toolset
        return {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": body.model,
            "instructions": body.instructions,
            "tools": toolset.echo(),
            "tool_choice": echo_choice(body.tool_choice, toolset),
            "parallel_tool_calls": body.parallel_tool_calls,
            "reasoning": {
                "effort": body.reasoning.effort,
                "summary": body.reasoning.wanted_summary,
            },
            "text": {"format": body.text.format.echo()},
            "temperature": params.temperature,
            "top_p": params.top_p,
            "top_logprobs": body.top_logprobs,
            "max_output_tokens": params.max_tokens,
            "truncation": body.truncation,
            "metadata": {key: v for key, v in body.metadata.items() if isinstance(v, str)},
            "previous_response_id": None,
            "background": False,
            "store": False,
        }


def _encoded(value: object) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(value))


def _visible_length(text: bytes) -> int:
    return sum(map(len, text.split()))
