"""Fits a conversation to what one chat template can render.

OpenAI's API allows more than many templates do: several calls in a turn, any id for a call, an
empty reply. Each template is tried once on small samples, and a conversation is rewritten only in
the ways that its template was found to need.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from itertools import takewhile
from typing import Any

from ferrule.frontend.chat.messages import ROLES, Message, plain_messages
from ferrule.frontend.spelling import intended_name

Render = Callable[[list[Message], list[dict[str, Any]]], str]
"""Renders messages and tools with the template."""
_Rewrite = Callable[[list[Message]], list[Message]]

_BLANK = " "  # the least content that a template which refuses empty turns takes


class TemplateFit:
    """The roles that a template knows, and the rewrites that it needs."""

    def __init__(self, template: str, render: Render) -> None:
        self._render = render
        self._quoted_words = frozenset(re.findall(r"""(?<=["'])[\w -]+(?=["'])""", template))
        self._rewrites: list[_Rewrite] = []
        for rewrite, sample in _REWRITES:
            if not self._shows(sample):
                self._rewrites.append(rewrite)
                if not self._shows(sample):
                    self._rewrites.pop()
        self._takes_any_role = self._shows([_ASK, _ANSWER, _turn("narrator", "piece_story")])

    def conversation(self, messages: Sequence[Mapping[str, Any]]) -> list[Message]:
        return self._rewritten(plain_messages(messages, self._role_for))

    def _role_for(self, role: str) -> str:
        if role in self._quoted_words:
            return role
        if role in ROLES:
            return "system" if role == "developer" else role
        if meant := intended_name(role, ROLES):
            raise ValueError(f"the role {role!r:.40} is not known; did you mean {meant!r}?")
        if not self._takes_any_role:  # most templates would leave the message out in silence
            raise ValueError(f"the chat template has no role {role!r:.40}")
        return role

    def _rewritten(self, messages: list[Message]) -> list[Message]:
        for rewrite in self._rewrites:
            messages = rewrite(messages)
        return messages

    def _shows(self, sample: list[Message]) -> bool:
        """Whether the template renders the sample with all its text, and all its calls or none."""
        with suppress(Exception):  # a template is a program, and fails as one
            text = self._render(self._rewritten(sample), [_TOOL])
            calls = [call for message in sample for call in message.get("tool_calls", ())]
            shown = {call["function"]["arguments"]["x"] in text for call in calls}
            return len(shown) < 2 and all(message["content"] in text for message in sample)
        return False


def _with_text_arguments(messages: list[Message]) -> list[Message]:
    """For templates that join the arguments to other text, as DeepSeek's do."""

    def encoded(call: Message) -> Message:
        match call:
            case {"function": {"arguments": Mapping() as arguments} as function}:
                return call | {"function": function | {"arguments": _json(arguments)}}
        return call

    return [_with_each_call(message, encoded) for message in messages]


def _with_calls_as_text(messages: list[Message]) -> list[Message]:
    """For templates with no turn for a tool's result, as Gemma's. Forced calls have this form."""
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
    """For Mistral's templates, which take nine letters and digits. An id always maps alike, so a
    result stays with its call and the next turn finds its prefix cached."""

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


def _with_one_call_a_turn(messages: list[Message]) -> list[Message]:
    """For Llama 3's templates. Each call is followed by its result, since no id is shown."""
    split: list[Message] = []
    position = 0
    while position < len(messages):
        message = messages[position]
        position += 1
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            split.append(message)
            continue
        results = list(takewhile(_is_result, messages[position : position + len(calls)]))
        position += len(results)
        places = {str(call.get("id")): place for place, call in enumerate(calls)}
        is_paired = len(places) == len(calls)  # some servers give every call the same id
        answers: list[list[Message]] = [[] for _ in calls]
        for order, result in enumerate(results):
            place = places.get(str(result.get("tool_call_id")), order) if is_paired else order
            answers[place].append(result)
        for call, answer in zip(calls, answers, strict=True):
            split += [message | {"tool_calls": [call]}, *answer]
            message = _turn(message["role"], "")
    return split


def _with_no_empty_reply(messages: list[Message]) -> list[Message]:
    """A reply is empty when it ends at once, or while the model is still reasoning."""
    return [
        message | {"content": message["content"] or _BLANK}
        if message["role"] == "assistant" and "tool_calls" not in message
        else message
        for message in messages
    ]


def _with_a_reply_after_calls(messages: list[Message]) -> list[Message]:
    """For Mistral's templates, where a turn of calls does not count as the answer to a user."""
    filled: list[Message] = []
    for message in messages:
        follows_calls = filled and (_is_result(filled[-1]) or "tool_calls" in filled[-1])
        if follows_calls and message["role"] == "user":
            filled.append(_turn("assistant", _BLANK))
        filled.append(message)
    return filled


def _with_one_system_message(messages: list[Message]) -> list[Message]:
    """For templates that take a system message only as the first, as Gemma 3's."""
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


def _exchange(*call_ids: str) -> list[Message]:
    """A question, a turn of calls with these ids, and their results."""
    calls, results = [], []
    for number, call_id in enumerate(call_ids):
        function = {"name": "f", "arguments": {"x": f"piece_argument{number}"}}
        calls.append({"id": call_id, "type": "function", "function": function})
        results.append(_turn("tool", f"piece_result{number}") | {"tool_call_id": call_id})
    return [_ASK, _turn("assistant", "") | {"tool_calls": calls}, *results]


_ASK, _ANSWER = _turn("user", "piece_question"), _turn("assistant", "piece_answer")
_PARAMETERS = {
    "type": "object",
    "properties": {"x": {"type": "string", "description": "A text."}},
    "required": ["x"],
}
_TOOL = {
    "type": "function",
    "function": {"name": "f", "description": "A tool.", "parameters": _PARAMETERS},
}
# Each rewrite, in the order of use, with a sample that a template which needs it cannot show.
_REWRITES: list[tuple[_Rewrite, list[Message]]] = [
    (_with_text_arguments, _exchange("call00001")),
    (_with_calls_as_text, _exchange("call00001")),
    (_with_short_ids, _exchange("call_with_a_long_id")),
    (_with_one_call_a_turn, _exchange("call00001", "call00002")),
    (_with_no_empty_reply, [_ASK, _turn("assistant", ""), _ASK]),
    (_with_a_reply_after_calls, [*_exchange("call00001"), _ASK]),
    (_with_one_system_message, [_turn("system", "piece_rule"), _turn("system", "piece_law"), _ASK]),
]
