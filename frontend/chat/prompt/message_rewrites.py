"""Rewrites of a conversation, for chat templates that cannot render all that the APIs allow.

Examples are several tool calls in one turn, any id for a call, and a system message in the middle.
A rewrite leaves earlier messages alike when more are added, so the next turn hits the prefix cache.
"""

import re
from collections.abc import Callable, Mapping
from hashlib import sha256
from itertools import count, groupby, takewhile

from ferrule.core.tool_format import ToolCallFormat
from ferrule.frontend.chat.messages import Message, turn
from ferrule.frontend.chat.prompt.call_writer import as_json, write_calls

Rewrite = Callable[[list[Message]], list[Message]]

_BLANK = " "  # the least content that a template which refuses empty turns takes


def with_content_as_parts(messages: list[Message]) -> list[Message]:
    """Turns each text into a list of one part, for templates like SmolVLM's that read no other."""
    return [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]


def with_text_arguments(messages: list[Message]) -> list[Message]:
    """Turns each call's arguments into JSON text, for templates like DeepSeek's that join them."""

    def encoded(call: Message) -> Message:
        match call:
            case {"function": {"arguments": Mapping() as arguments} as function}:
                return call | {"function": function | {"arguments": as_json(arguments)}}
        return call

    return [_with_each_call(message, encoded) for message in messages]


def with_names_in_ids(messages: list[Message]) -> list[Message]:
    """Numbers the calls `functions.NAME:N`, for Kimi's templates, which show only a call's id."""
    numbers, new_ids = count(), dict[str, list[str]]()

    def renamed(call: Message) -> Message:
        new_id = f"functions.{call.get('function', {}).get('name')}:{next(numbers)}"
        new_ids.setdefault(str(call.get("id")), []).append(new_id)
        return call | {"id": new_id}

    rewritten = []
    for message in messages:
        if "tool_calls" in message:
            new_ids.clear()
        if _is_result(message) and (unanswered := new_ids.get(str(message.get("tool_call_id")))):
            message = message | {"tool_call_id": unanswered.pop(0)}
        rewritten.append(_with_each_call(message, renamed))
    return rewritten


def with_calls_as_text(tool_format: ToolCallFormat, messages: list[Message]) -> list[Message]:
    """Writes calls into the content, for templates like SmolLM3's that leave them out."""
    rewritten = []
    for message in map(dict, messages):
        calls = message.pop("tool_calls", ())
        if functions := [call["function"] for call in calls if "function" in call]:
            text = write_calls(tool_format, functions)
            message["content"] = _joined("\n", message["content"], text)
        rewritten.append(message)
    return rewritten


def with_tool_use_as_text(tool_format: ToolCallFormat, messages: list[Message]) -> list[Message]:
    """Also puts the results in user turns, in Hermes's tags, for templates with no tool turns."""
    rewritten: list[Message] = []
    for are_results, run in groupby(with_calls_as_text(tool_format, messages), _is_result):
        if are_results:
            texts = (f"<tool_response>\n{result['content']}\n</tool_response>" for result in run)
            rewritten.append(turn("user", "\n".join(texts)))
        else:
            rewritten += run
    return rewritten


def with_short_ids(messages: list[Message]) -> list[Message]:
    """Hashes call ids to the nine letters and digits that Mistral's templates require."""

    def shortened(fields: Message, key: str) -> Message:
        given = str(fields.get(key))
        fits = re.fullmatch("[A-Za-z0-9]{9}", given)
        return fields | {key: given if fits else sha256(ascii(given).encode()).hexdigest()[:9]}

    return [
        shortened(message, "tool_call_id")
        if _is_result(message)
        else _with_each_call(message, lambda call: shortened(call, "id"))
        for message in messages
    ]


def with_one_call_per_turn(messages: list[Message]) -> list[Message]:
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
            message = turn(message["role"], "")
    return rewritten


def with_reasoning_in_every_reply(messages: list[Message]) -> list[Message]:
    """Gives empty reasoning to each reply that has none, for templates that demand the key."""
    return [{"reasoning_content": ""} | m if m["role"] == "assistant" else m for m in messages]


def with_reasoning_under(key: str, messages: list[Message]) -> list[Message]:
    """Repeats each reply's reasoning under the key that the template reads."""
    return [m | {key: m["reasoning_content"]} if "reasoning_content" in m else m for m in messages]


def with_preambles_as_reasoning(messages: list[Message]) -> list[Message]:
    """Moves the text before a reply's calls to the end of its reasoning.

    gpt-oss's template refuses to have both, and Gemma 4's takes that text for the final answer.
    """

    def moved(reply: Message) -> Message:
        reasoning = _joined("\n\n", str(reply.get("reasoning_content", "")), reply["content"])
        return reply | {"reasoning_content": reasoning, "content": ""}

    return [moved(m) if "tool_calls" in m and m["content"] else m for m in messages]


def with_no_empty_reply(messages: list[Message]) -> list[Message]:
    """Puts a space in each empty assistant message, such as a reply cut off while reasoning."""
    return [
        message | {"content": message["content"] or _BLANK}
        if message["role"] == "assistant" and "tool_calls" not in message
        else message
        for message in messages
    ]


def with_a_reply_after_calls(messages: list[Message]) -> list[Message]:
    """Inserts an assistant turn between calls and the next user turn, for Mistral's templates."""
    filled: list[Message] = []
    for message in messages:
        follows_calls = filled and (_is_result(filled[-1]) or "tool_calls" in filled[-1])
        if follows_calls and message["role"] == "user":
            filled.append(turn("assistant", _BLANK))
        filled.append(message)
    return filled


def with_alternating_turns(messages: list[Message]) -> list[Message]:
    """Joins consecutive user turns, and consecutive replies without calls."""
    joined: list[Message] = []
    for role, run in groupby(messages, lambda m: None if "tool_calls" in m else m["role"]):
        turns = list(run)
        joined += [_as_one(turns)] if role in ("user", "assistant") else turns
    return joined


def with_no_developer_role(messages: list[Message]) -> list[Message]:
    return [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]


def with_no_system_role(messages: list[Message]) -> list[Message]:
    """Moves the opening system messages into the first user turn."""
    if not (opening := opening_instructions(messages)):
        return messages
    rest = messages[len(opening) :]
    question = [message for message in rest[:1] if message["role"] == "user"]
    return [_as_one(opening + question) | {"role": "user"}, *rest[len(question) :]]


def with_no_system_role_in_tool_use(messages: list[Message]) -> list[Message]:
    """The same, for templates like Mistral NeMo's that show them only if a user's turn is last.

    Any other chat keeps the prompt that the model was trained on.
    """
    is_plain = messages[-1]["role"] == "user" and not any(map(_is_result, messages))
    return messages if is_plain else with_no_system_role(messages)


def with_one_system_message(messages: list[Message]) -> list[Message]:
    """Joins the opening system messages, for templates like Gemma 3's that take only one."""
    opening = opening_instructions(messages)
    return [_as_one(opening), *messages[len(opening) :]] if opening else messages


def with_later_instructions_as_user(messages: list[Message]) -> list[Message]:
    """Turns each system message in mid-conversation into a user turn that is marked as one."""
    start = len(opening_instructions(messages))
    later = (turn("user", _marked(m)) if _is_instruction(m) else m for m in messages[start:])
    return [*messages[:start], *later]


def with_instructions_in_results(messages: list[Message]) -> list[Message]:
    """Appends a system message that follows a tool's result to that result.

    As a user turn it would end the tool loop for templates like Qwen3.5's, which then drop the
    loop's reasoning, and with it the cached prefix.
    """
    runs: list[list[Message]] = []
    for message in messages:
        if _is_instruction(message) and runs and _is_result(runs[-1][0]):
            runs[-1].append(turn("tool", _marked(message)))
        else:
            runs.append([message])
    return [run[0] | {"content": _as_one(run)["content"]} for run in runs]


def opening_instructions(messages: list[Message]) -> list[Message]:
    """Returns the system and developer messages that a conversation starts with."""
    return list(takewhile(_is_instruction, messages))


def _as_one(messages: list[Message]) -> Message:
    return messages[0] | {"content": _joined("\n\n", *(m["content"] for m in messages))}


def _marked(instruction: Message) -> str:
    return f"<system>\n{instruction['content']}\n</system>"


def _with_each_call(message: Message, change: Callable[[Message], Message]) -> Message:
    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(change, calls))} if calls else message


def _is_instruction(message: Message) -> bool:
    return message["role"] in ("system", "developer")


def _is_result(message: Message) -> bool:
    return bool(message["role"] == "tool")


def _joined(separator: str, *texts: str) -> str:
    return separator.join(filter(None, texts))
