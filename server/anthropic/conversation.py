"""Converts a request's `system` and `messages`, with their content blocks, to chat messages."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from ferrule.core.errors import InvalidRequestError
from ferrule.frontend.chat.messages import Message
from ferrule.frontend.spelling import refuse_misspelt
from ferrule.server.encoded_reasoning import decode_reasoning
from ferrule.server.media import note_for

_Block = Mapping[str, Any]

# Claude Code's first line changes with each request, so nothing after it would stay cached.
_BILLING_HEADER = re.compile(r"\A\s*x-anthropic-billing-header:.*\s*", re.IGNORECASE)
_SAYS_ERROR = re.compile(r"<?(tool_use_)?error\b", re.IGNORECASE)
_FROM_ANOTHER_SERVER = re.compile(
    r"redacted_thinking|fallback|mcp_tool_listing|(server|mcp)_tool_use|\w+_tool_result"
)
"""The types of the blocks that record what another server did, which only it can read."""
_MEDIA = {"image": "An image", "document": "A file"}


class _NotTextError(ValueError):
    """A block holds an image or a file."""

    def __init__(self, kind: str) -> None:
        super().__init__(f"a block of the type {kind!r} is not supported unless it holds only text")
        self.note = note_for(_MEDIA[kind])


class _Turn:
    """Gathers an assistant's blocks into the message that chat completions would have returned."""

    def __init__(self) -> None:
        self._thoughts: list[str] = []
        self._texts: list[str] = []
        self._calls: list[Message] = []
        self._follows_text = False

    def add(self, block: _Block) -> None:
        kind = block["type"]
        if kind == "thinking":
            shown = _string(block, "thinking") if block.get("thinking") else ""
            with suppress(ValueError):  # any signature is taken
                self._thoughts.append(shown or decode_reasoning(block.get("signature")))
        elif kind == "tool_use":
            function = {"name": _string(block, "name"), "arguments": block.get("input")}
            call = {"id": _string(block, "id"), "type": "function", "function": function}
            self._calls.append(call)
        elif not _FROM_ANOTHER_SERVER.fullmatch(kind):
            self._texts.append("\n" * self._follows_text + _text(block))
        self._follows_text = kind == "text"

    def message(self) -> Message:
        optional = {"reasoning_content": "".join(self._thoughts), "tool_calls": self._calls}
        given = {key: value for key, value in optional.items() if value}
        return {"role": "assistant", "content": "".join(self._texts), **given}


def to_messages(system: object, messages: Sequence[Mapping[str, Any]]) -> list[Message]:
    """Returns the chat messages. A run of assistant messages is one turn, as the API defines."""
    with _blaming("system", "system"):
        converted: list[Message | _Turn] = [*_system_message(system or None)]
    last_user = max((i for i, each in enumerate(messages) if each.get("role") == "user"), default=0)
    for index, message in enumerate(messages):
        with _blaming(f"messages[{index}]", "messages"):
            refuse_misspelt(message, ("role", "content"))
            if message.get("tool_calls"):
                raise ValueError("a call is a tool_use block in its content, not in tool_calls")
            match message.get("role"), message.get("content"):
                case "system" | "developer", content:
                    if index >= last_user or message.get("clear_at") != "next_user_message":
                        converted += _system_message(content)
                case "user", None:
                    raise ValueError("it has no content")
                case "user", content:
                    converted += _user_messages(_blocks(content))
                case "assistant", content:
                    if not (converted and isinstance(turn := converted[-1], _Turn)):
                        converted.append(turn := _Turn())
                    for block in _blocks(content):
                        turn.add(block)
                case _:
                    raise ValueError("its role must be user, assistant or system")
    return [each.message() if isinstance(each, _Turn) else each for each in converted]


@contextmanager
def _blaming(place: str, field: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InvalidRequestError(f"{place}: {error}", field) from None


def _system_message(content: object) -> Iterator[Message]:
    cut = (_BILLING_HEADER.subn("", _text(block)) for block in _blocks(content))
    if texts := [text for text, had_header in cut if text or not had_header]:
        yield {"role": "system", "content": "\n".join(texts)}


def _user_messages(blocks: list[_Block]) -> Iterator[Message]:
    """Yields the tool results, which must follow their calls, and then the user's own text."""
    texts = []
    for block in blocks:
        if block["type"] == "tool_result":
            yield _tool_message(block)
        else:
            texts.append(_text(block))
    if texts or not blocks:
        yield {"role": "user", "content": "\n".join(texts)}


def _tool_message(result: _Block) -> Message:
    refuse_misspelt(result, ("tool_use_id", "content", "is_error"))
    text = "\n".join(map(_result_text, _blocks(result.get("content"))))
    if result.get("is_error") and not _SAYS_ERROR.match(text):  # templates have no such flag
        text = f"Error: {text}"
    return {"role": "tool", "tool_call_id": _string(result, "tool_use_id"), "content": text}


def _result_text(block: _Block) -> str:
    """Returns a result's text. Media become a note, since a 400 would end the agent's run."""
    try:
        return _text(block)
    except _NotTextError as error:
        return error.note


def _blocks(content: object) -> list[_Block]:
    """Returns content as a list of blocks, each with a `type`."""
    items: list[Any] = (
        [] if content is None else content if isinstance(content, list) else [content]
    )
    blocks: list[_Block] = []
    for item in items:
        match item:
            case {"type": str()}:
                blocks.append(item)
            case str(text) | {"text": str(text)}:
                blocks.append({"type": "text", "text": text})
            case _:
                raise ValueError("content must be a string or a list of blocks, each with a type")
    return blocks


def _text(block: _Block) -> str:
    match block:
        case {"type": "text"}:
            return _string(block, "text")
        case {"type": "document", "source": {"type": "text" | "content"} as source}:
            content = source.get("data", source.get("content"))
            return _with_heading(block, ("title", "context"), content)
        case {"type": "search_result"}:
            return _with_heading(block, ("title", "source"), block.get("content"))
        case {"type": "tool_reference"}:  # every tool is in the prompt already, deferred or not
            return f"The tool {_string(block, 'tool_name')} is available."
        case {"type": "tool_addition", "tool": {"type": "tool_reference", "name": str(name)}}:
            return f"The tool {name} is available."
        case {"type": "compaction", "content": str(summary)}:
            return summary
        case {"type": kind} if kind in _MEDIA:
            raise _NotTextError(kind)
    raise ValueError(f"a block of the type {block['type']!r:.60} is not supported here")


def _with_heading(block: _Block, keys: Sequence[str], content: object) -> str:
    heading = [_string(block, key) for key in keys if block.get(key)]
    return "\n".join([*heading, *map(_text, _blocks(content))])


def _string(block: _Block, key: str) -> str:
    if not isinstance(value := block.get(key), str):
        raise ValueError(f"the {key} of a {block['type']} block must be a string")
    return value
