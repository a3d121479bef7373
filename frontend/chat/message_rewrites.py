"""Rewrites of a conversation, for chat templates that cannot render all that OpenAI's API allows.

Examples are several tool calls in one turn, any id for a call, and an empty assistant message.
"""

import json
import re
from collections.abc import Callable, Mapping
from hashlib import sha256
from itertools import takewhile

from ferrule.frontend.chat.messages import Message

Rewrite = Callable[[list[Message]], list[Message]]

_BLANK = " "  # the least content that a template which refuses empty turns takes


def _with_text_arguments(messages: list[Message]) -> list[Message]:
    """Turns each call's arguments into JSON text, for templates like DeepSeek's that join them."""

    def encoded(call: Message) -> Message:
        match call:
            case {"function": {"arguments": Mapping() as arguments} as function}:
                return call | {"function": function | {"arguments": _json(arguments)}}
        return call

    return [_with_each_call(message, encoded) for message in messages]


def _with_calls_as_text(messages: list[Message]) -> list[Message]:
    """Writes calls and their results into the content, for templates like Gemma's with no tools.

    The format is Hermes's, which a grammar also imposes when such a model must call a tool.
    """
    turns: list[tuple[Message, list[str]]] = []
    follows_result = False
    for message in messages:
        head, texts = dict(message), [message["content"]]
        if _is_result(message):
            head, texts = {"role": "user"}, [f"<tool_response>\n{texts[0]}\n</tool_response>"]
        for call in head.pop("tool_calls", ()):
            texts.append(f"<tool_call>\n{_json(call.get('function'))}\n</tool_call>")
        if follows_result and head["role"] == "user":
            turns[-1][1].extend(texts)
        else:
            turns.append((head, texts))
        follows_result = _is_result(message)
    return [head | {"content": "\n".join(filter(None, texts))} for head, texts in turns]


def _with_short_ids(messages: list[Message]) -> list[Message]:
    """Hashes call ids to the nine letters and digits that Mistral's templates require.

    An id always maps alike, so a result stays with its call and the next turn hits the prefix
    cache.
    """

    def shortened(fields: Message, key: str) -> Message:
        given = str(fields.get(key))
        fits = re.fullmatch("[A-Za-z0-9]{9}", given)
        return fields | {key: given if fits else sha256(ascii(given).encode()).hexdigest()[:9]}

    return [
        shortened(message, "tool_call_id")
        if message["role"] == "tool"
        else _with_each_call(message, lambda call: shortened(call, "id"))
        for message in messages
    ]


def _with_one_call_per_turn(messages: list[Message]) -> list[Message]:
    """Gives each call a turn of its own, for Llama 3's templates.

    Those show no ids, so each call is followed directly by its result.
    """
    rewritten: list[Message] = []
    position = 0
    while position < len(messages):
        message = messages[position]
        position += 1
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            rewritten.append(message)
            continue
        results = list(takewhile(_is_result, messages[position : position + len(calls)]))
        position += len(results)
        indexes = {str(call.get("id")): index for index, call in enumerate(calls)}
        is_paired = len(indexes) == len(calls)  # some servers give every call the same id
        answers: list[list[Message]] = [[] for _ in calls]
        for order, result in enumerate(results):
            index = indexes.get(str(result.get("tool_call_id")), order) if is_paired else order
            answers[index].append(result)
        for call, answer in zip(calls, answers, strict=True):
            rewritten += [message | {"tool_calls": [call]}, *answer]
            message = _turn(message["role"], "")
    return rewritten


def _with_no_empty_reply(messages: list[Message]) -> list[Message]:
    """Puts a space in each empty assistant message, such as a reply cut off while reasoning."""
    return [
        message | {"content": message["content"] or _BLANK}
        if message["role"] == "assistant" and "tool_calls" not in message
        else message
        for message in messages
    ]


def _with_a_reply_after_calls(messages: list[Message]) -> list[Message]:
    """Inserts an assistant turn between calls and the next user turn, for Mistral's templates."""
    filled: list[Message] = []
    for message in messages:
        follows_calls = filled and (_is_result(filled[-1]) or "tool_calls" in filled[-1])
        if follows_calls and message["role"] == "user":
            filled.append(_turn("assistant", _BLANK))
        filled.append(message)
    return filled


def _with_one_system_message(messages: list[Message]) -> list[Message]:
    """Joins the leading system messages, for templates like Gemma 3's that take only one."""
    opening = list(takewhile(lambda message: message["role"] == "system", messages))
    if len(opening) < 2:
        return messages
    content = "\n\n".join(message["content"] for message in opening)
    return [opening[0] | {"content": content}, *messages[len(opening) :]]


def _with_each_call(message: Message, change: Callable[[Message], Message]) -> Message:
    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(change, calls))} if calls else message


def _is_result(message: Message) -> bool:
    return bool(message["role"] == "tool")


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _tool_exchange(*call_ids: str) -> list[Message]:
    """Builds a test chat: a question, a turn of calls with these ids, and their results."""
    calls, results = [], []
    for number, call_id in enumerate(call_ids):
        function = {"name": "f", "arguments": {"x": f"sample_argument{number}"}}
        calls.append({"id": call_id, "type": "function", "function": function})
        results.append(_turn("tool", f"sample_result{number}") | {"tool_call_id": call_id})
    return [QUESTION, _turn("assistant", "") | {"tool_calls": calls}, *results]


QUESTION = _turn("user", "sample_question")
UNKNOWN_ROLE_SAMPLE = [
    QUESTION,
    _turn("assistant", "sample_answer"),
    _turn("narrator", "sample_story"),
]
# Each rewrite, in the order of use, with a sample that a template which needs it cannot show.
REWRITES: list[tuple[Rewrite, list[Message]]] = [
    (_with_text_arguments, _tool_exchange("call00001")),
    (_with_calls_as_text, _tool_exchange("call00001")),
    (_with_short_ids, _tool_exchange("call_with_a_long_id")),
    (_with_one_call_per_turn, _tool_exchange("call00001", "call00002")),
    (_with_no_empty_reply, [QUESTION, _turn("assistant", ""), QUESTION]),
    (_with_a_reply_after_calls, [*_tool_exchange("call00001"), QUESTION]),
    (
        _with_one_system_message,
        [_turn("system", "sample_rule"), _turn("system", "sample_law"), QUESTION],
    ),
]
