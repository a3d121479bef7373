"""The items of a response's output, each of which writes its own events as it grows."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar, Literal

import msgspec

from ferrule.frontend.delta import ToolCall
from ferrule.server.custom_tools import parse_input
from ferrule.server.encoded_reasoning import encode_reasoning
from ferrule.server.json_encoding import Json
from ferrule.server.responses.toolset import ClientTool

Status = Literal["in_progress", "completed", "incomplete"]


class OutputItem(ABC):
    """An item whose text arrives in pieces. Its events are `open`, any of `add`, then `close`."""

    _TYPE: ClassVar[str]
    _ID_PREFIX: ClassVar[str]

    def __init__(self, output_index: int) -> None:
        self.status: Status = "in_progress"
        self._id = f"{self._ID_PREFIX}_{uuid.uuid4().hex}"
        self._output_index = output_index
        self._pieces: list[str] = []

    def json(self) -> Json:
        """Returns the item as it stands. An open one has no parts yet."""
        return {"id": self._id, "type": self._TYPE, "status": self.status, **self._fields()}

    def open(self) -> Iterator[Json]:
        yield self._item_event("added")
        yield from self._opening()

    def add(self, text: str) -> Iterator[Json]:
        if text:  # a call's first piece may have only its name
            self._pieces.append(text)
            yield from self._deltas(text)

    def keep_alive(self) -> Iterator[Json]:
        return self._deltas("")

    def close(self, status: Status) -> Iterator[Json]:
        self.status, self._pieces = status, [self._text]
        yield from self._closing()
        yield self._item_event("done")

    @property
    def _text(self) -> str:
        return "".join(self._pieces)

    @property
    def _is_open(self) -> bool:
        return self.status == "in_progress"

    @abstractmethod
    def _fields(self) -> Json: ...

    @abstractmethod
    def _deltas(self, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def _closing(self) -> Iterator[Json]: ...

    def _opening(self) -> Iterator[Json]:
        return iter(())

    def _event(self, name: str, **fields: object) -> Json:
        place = {"item_id": self._id, "output_index": self._output_index}
        return {"type": f"response.{name}", **place, **fields}

    def _item_event(self, stage: str) -> Json:
        kind = f"response.output_item.{stage}"
        return {"type": kind, "output_index": self._output_index, "item": self.json()}


class MessageItem(OutputItem):
    """A span of the answer."""

    _TYPE, _ID_PREFIX = "message", "msg"

    def __init__(self, output_index: int) -> None:
        super().__init__(output_index)
        self._logprobs: list[msgspec.Raw] = []
        self._num_sent_logprobs = 0

    def add_logprobs(self, entries: Sequence[msgspec.Raw]) -> None:
        """Adds the entries of the next piece. They come encoded, since five events list each."""
        self._logprobs += entries

    def _fields(self) -> Json:
        return {"role": "assistant", "content": [] if self._is_open else [self._part()]}

    def _part(self) -> Json:
        scored = {"text": self._text, "logprobs": list(self._logprobs)}
        return {"type": "output_text", **scored, "annotations": []}

    def _opening(self) -> Iterator[Json]:
        yield self._event("content_part.added", content_index=0, part=self._part())

    def _deltas(self, text: str) -> Iterator[Json]:
        logprobs = self._logprobs[self._num_sent_logprobs :]
        self._num_sent_logprobs = len(self._logprobs)
        yield self._event("output_text.delta", content_index=0, delta=text, logprobs=logprobs)

    def _closing(self) -> Iterator[Json]:
        scored = {"text": self._text, "logprobs": self._logprobs}
        yield self._event("output_text.done", content_index=0, **scored)
        yield self._event("content_part.done", content_index=0, part=self._part())


class ReasoningItem(OutputItem):
    """A span of reasoning. No second model sums it up, so its summary is the same text."""

    _TYPE, _ID_PREFIX = "reasoning", "rs"

    def __init__(self, output_index: int, *, has_summary: bool, is_packed: bool) -> None:
        super().__init__(output_index)
        self._has_summary = has_summary
        self._is_packed = is_packed

    def _fields(self) -> Json:
        if self._is_open:
            return {"summary": [], "content": []}
        summary = [self._part("summary_text")] if self._has_summary else []
        packed = {"encrypted_content": encode_reasoning(self._text)} if self._is_packed else {}
        return {"summary": summary, "content": [self._part("reasoning_text")], **packed}

    def _part(self, kind: str) -> Json:
        return {"type": kind, "text": self._text}

    def _opening(self) -> Iterator[Json]:
        return self._part_events("added")

    def _deltas(self, text: str) -> Iterator[Json]:
        return self._text_events("delta", delta=text)

    def _closing(self) -> Iterator[Json]:
        yield from self._text_events("done", text=self._text)
        yield from self._part_events("done")

    def _part_events(self, stage: str) -> Iterator[Json]:
        part = self._part("reasoning_text")
        yield self._event(f"content_part.{stage}", content_index=0, part=part)
        if self._has_summary:
            part = self._part("summary_text")
            yield self._event(f"reasoning_summary_part.{stage}", summary_index=0, part=part)

    def _text_events(self, stage: str, **fields: str) -> Iterator[Json]:
        yield self._event(f"reasoning_text.{stage}", content_index=0, **fields)
        if self._has_summary:
            yield self._event(f"reasoning_summary_text.{stage}", summary_index=0, **fields)


class FunctionCallItem(OutputItem):
    """A call to a function. `tool` is None if the model made up its name."""

    _TYPE, _ID_PREFIX = "function_call", "fc"

    def __init__(self, output_index: int, call: ToolCall, tool: ClientTool | None) -> None:
        super().__init__(output_index)
        self._head = {"call_id": call.id} | (tool.reference() if tool else {"name": call.name})

    def _fields(self) -> Json:
        return self._head | {"arguments": self._text}

    def _deltas(self, text: str) -> Iterator[Json]:
        yield self._event("function_call_arguments.delta", delta=text)

    def _closing(self) -> Iterator[Json]:
        yield self._event("function_call_arguments.done", arguments=self._text)


class CustomCallItem(FunctionCallItem):
    """A call to a custom tool. Its input is a JSON string, which is decoded once it is whole."""

    _TYPE, _ID_PREFIX = "custom_tool_call", "ctc"

    def _fields(self) -> Json:
        return self._head | {"input": parse_input(self._text)}

    def add(self, text: str) -> Iterator[Json]:
        self._pieces.append(text)
        return iter(())

    def _deltas(self, text: str) -> Iterator[Json]:
        yield self._event("custom_tool_call_input.delta", delta=text)

    def _closing(self) -> Iterator[Json]:
        text = parse_input(self._text)
        yield from self._deltas(text)
        yield self._event("custom_tool_call_input.done", input=text)
