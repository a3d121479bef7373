"""Normalizes the many forms of OpenAI messages to the one that chat templates expect."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from pydantic_core import to_json

from ferrule.core.errors import InvalidRequestError
from ferrule.frontend.spelling import refuse_misspelt

Message = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool", "function")

_KEYS = ("role", "content", "tool_calls", "tool_call_id", "function_call")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


def normalize_messages(
    messages: Sequence[Mapping[str, Any]], role_for: Callable[[str], str]
) -> list[Message]:
    """Returns the messages with string content, call arguments as objects, and no null fields.

    A reply's reasoning goes to `reasoning_content`, and a tool's result gets its function's name.
    `role_for` gives the template's name for a role, or raises `ValueError`.
    """
    if not messages:
        raise InvalidRequestError("messages: there must be at least one", "messages")
    normalized: list[Message] = []
    last_call_id = ""
    for index, message in enumerate(messages):
        try:
            fields = _fields_of(message)
            # The deprecated form of a call and its result, which have no id to pair them.
            if (call := fields.pop("function_call", None)) and not fields.get("tool_calls"):
                last_call_id = f"call{index:05}"
                fields["tool_calls"] = [{"id": last_call_id, "function": call}]
            if fields["role"] == "function":
                fields = {"tool_call_id": last_call_id} | fields | {"role": "tool"}
            normalized.append(_normalize_message(fields) | {"role": role_for(fields["role"])})
        except ValueError as error:
            raise InvalidRequestError(f"messages[{index}]: {error}", "messages") from None
    _name_results(normalized)
    return _with_results_in_order(normalized)


def turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def text_of(content: object) -> str:
    """Returns the text of a message's content, without its reasoning."""
    return "\n".join(text for text, is_reasoning in _parts(content) if not is_reasoning)


def _fields_of(message: object) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise ValueError("a message is an object with a role and content")
    fields = {key: value for key, value in message.items() if value is not None}
    refuse_misspelt(message, _KEYS)
    if "audio" in fields:
        raise ValueError("audio is not supported")
    return fields


def _normalize_message(normalized: Message) -> Message:
    if "content" not in normalized and normalized["role"] not in ("assistant", "tool"):
        raise ValueError("it has no content")
    parts = list(_parts(normalized.get("content", normalized.get("refusal", ""))))
    if normalized["role"] == "assistant":
        thoughts = "\n".join(text for text, is_reasoning in parts if is_reasoning)
        given = [normalized.pop(key, None) for key in _REASONING_KEYS]
        if reasoning := next(filter(None, given), thoughts):
            normalized["reasoning_content"] = reasoning
        parts = [(text, is_reasoning) for text, is_reasoning in parts if not is_reasoning]
    normalized["content"] = "\n".join(text for text, _ in parts)
    # Templates ask whether the key is there, so an empty list would render as a call.
    if calls := normalized.pop("tool_calls", None):
        if not isinstance(calls, list) or not all(isinstance(call, Mapping) for call in calls):
            raise ValueError("tool_calls must be a list of objects")
        normalized["tool_calls"] = list(map(_normalize_call, calls))
    return normalized


def _name_results(messages: list[Message]) -> None:
    """Names each tool result after its call. Some templates need that, and few clients send it."""
    names: dict[str, list[object]] = {}
    for message in messages:
        if "tool_calls" in message:
            names = {}
        for call in message.get("tool_calls", ()):
            if "function" in call:
                names.setdefault(str(call.get("id")), []).append(call["function"]["name"])
        # Some servers give every call the same id. Their results then come in order.
        if message["role"] == "tool" and (
            unanswered := names.get(str(message.get("tool_call_id")))
        ):
            message.setdefault("name", unanswered.pop(0))


def _with_results_in_order(messages: list[Message]) -> list[Message]:
    """Sorts each run of tool results as their calls were made.

    Most templates show no ids, and Claude Code sends results in the order that they finished.
    """
    ordered: list[Message] = []
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        calls = ordered[-1].get("tool_calls", ()) if is_result and ordered else ()
        places = {str(call.get("id")): place for place, call in enumerate(calls)}
        if len(places) == len(calls) and all(str(m.get("tool_call_id")) in places for m in run):
            run.sort(key=lambda result: places[str(result.get("tool_call_id"))])
        ordered += run
    return ordered


def _parts(content: object) -> Iterator[tuple[str, bool]]:
    """Yields the text of each content part, and whether it is reasoning."""
    for part in content if isinstance(content, list | tuple) else [content]:
        match part:
            case (
                str(text)
                | {"type": "text" | "input_text" | "output_text", "text": str(text)}
                | {"type": "refusal", "refusal": str(text)}
            ):
                yield text, False
            case {"type": "thinking" | "reasoning" as kind, **rest}:
                yield text_of(rest.get(kind) or rest.get("text") or ""), True
            case {"type": "redacted_thinking"}:  # only the server that wrote it can read it
                pass
            case {"type": str(kind)} if kind != "text":
                raise ValueError(f"a part of the type {kind!r:.40} is not supported; only text is")
            case {"text": str(text)}:
                yield text, False
            case _:
                raise ValueError(
                    'content must be a string or a list of parts like {"type": "text", "text": ...}'
                )


def _normalize_call(call: Mapping[str, Any]) -> Message:
    """Reduces a call's `function` to its name and arguments, since some templates print it all."""
    match call:
        case {"function": {"name": name} as given}:
            function = {"name": name, "arguments": parse_arguments(given.get("arguments"))}
        case {"custom": {"name": name, "input": text}}:
            function = {"name": name, "arguments": {"input": text}}
        case {"function": _}:
            raise ValueError("a tool call's function must be an object with a name")
        case _:
            return dict(call)
    kept = {key: value for key, value in call.items() if value is not None and key != "custom"}
    return kept | {"type": "function", "function": function}


def parse_arguments(arguments: object) -> object:
    """Parses a call's arguments from the API's JSON text into the object that templates need.

    A model's own call may be cut short or malformed, and must not end the conversation. Text that
    is no JSON object is kept whole, as the value of one argument.
    """
    if isinstance(arguments, Mapping):
        return arguments
    if arguments is None or (isinstance(arguments, str) and arguments.strip() in ("", "null")):
        return {}
    if isinstance(arguments, str):
        for text in (arguments, arguments + "}"):
            with suppress(ValueError, RecursionError):
                if isinstance(parsed := json.loads(text, strict=False), dict):
                    to_json(parsed)  # fails on a lone surrogate or deep nesting, as rendering would
                    return parsed
    return {"arguments": arguments}
