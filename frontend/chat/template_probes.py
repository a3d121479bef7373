"""Finds the rewrites that a chat template needs, by rendering small test conversations."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from ferrule.frontend.chat import message_rewrites as rewrites
from ferrule.frontend.chat.message_rewrites import Rewrite
from ferrule.frontend.chat.messages import Message, turn

Render = Callable[[list[Message]], str | None]
"""Renders a conversation with a generation prompt, or returns None if the template fails on it."""

QUESTION, ANSWER = turn("user", "sample_question"), turn("assistant", "sample_answer")
RULE = turn("system", "sample_rule")

_SEQUEL, _REMINDER = turn("user", "sample_sequel"), turn("system", "sample_reminder")
_DEVELOPER = turn("developer", "sample_law")
_REASONING_KEYS = ("thinking", "reasoning", "thought", "tool_plan")


def tool_exchange(*call_ids: str, **reply: str) -> list[Message]:
    """Builds a test chat: a question, a reply with calls of these ids, and their results."""
    calls, results = [], []
    for number, call_id in enumerate(call_ids or ["call00001"]):
        function = {"name": "sample_name", "arguments": {"x": f"sample_argument{number}"}}
        calls.append({"id": call_id, "type": "function", "function": function})
        result = turn("tool", f"sample_result{number}")
        results.append(result | {"tool_call_id": call_id, "name": function["name"]})
    return [QUESTION, turn("assistant", "") | reply | {"tool_calls": calls}, *results]


class _Probe(NamedTuple):
    """A rewrite, and test chats of which a template that needs it cannot show all."""

    rewrite: Rewrite
    samples: Sequence[list[Message]]


_EXCHANGE = tool_exchange()
_REASONED = tool_exchange(reasoning_content="sample_thought")
# Each rewrite runs before those above it, so it can rely on them.
_PROBES = [
    _Probe(rewrites.with_reasoning_in_every_reply, [[QUESTION, ANSWER, _SEQUEL]]),
    _Probe(rewrites.with_alternating_turns, [[QUESTION, _SEQUEL]]),
    _Probe(rewrites.with_text_arguments, [_EXCHANGE]),
    _Probe(rewrites.with_names_in_ids, [_EXCHANGE]),
    _Probe(rewrites.with_calls_as_text, [_EXCHANGE]),
    _Probe(rewrites.with_tool_use_as_text, [_EXCHANGE]),
    _Probe(rewrites.with_short_ids, [tool_exchange("call_with_a_long_id")]),
    _Probe(rewrites.with_one_call_per_turn, [tool_exchange("call00001", "call00002")]),
    *(_Probe(partial(rewrites.with_reasoning_under, key), [_REASONED]) for key in _REASONING_KEYS),
    _Probe(
        rewrites.with_preambles_as_reasoning,
        [tool_exchange(reasoning_content="sample_thought", content="sample_preamble")],
    ),
    _Probe(rewrites.with_no_empty_reply, [[QUESTION, turn("assistant", ""), _SEQUEL]]),
    _Probe(rewrites.with_a_reply_after_calls, [[*_EXCHANGE, _SEQUEL]]),
    _Probe(rewrites.with_no_system_role, [[RULE, QUESTION], [RULE, *_EXCHANGE]]),
    _Probe(rewrites.with_no_developer_role, [[_DEVELOPER, QUESTION]]),
    _Probe(
        rewrites.with_one_system_message,
        [[RULE, _REMINDER, QUESTION], [RULE, _DEVELOPER, QUESTION]],
    ),
    _Probe(
        rewrites.with_later_instructions_as_user,
        [
            [QUESTION, ANSWER, _REMINDER, _SEQUEL],
            [RULE, QUESTION, _DEVELOPER],
            [RULE, *_EXCHANGE, _REMINDER],
        ],
    ),
]


def needed_rewrites(render: Render, *, has_tool_turns: bool) -> list[Rewrite]:
    """Returns the rewrites to run, in order. Without `has_tool_turns`, tool use becomes text."""
    needed: list[Rewrite] = []

    def shows_all(chosen: list[Rewrite], samples: Sequence[list[Message]]) -> bool:
        return all(shows(render(rewritten(sample, chosen)), sample) for sample in samples)

    for rewrite, samples in _PROBES:
        helps = not shows_all(needed, samples) and shows_all([rewrite, *needed], samples)
        if helps or (rewrite is rewrites.with_tool_use_as_text and not has_tool_turns):
            needed = [rewrite, *needed]

    # A user turn can change how a template writes the turns before it.
    if rewrites.with_later_instructions_as_user in needed:
        before, after = (render(rewritten(_REASONED + end, needed)) for end in ([], [_REMINDER]))
        if before and after and not after.startswith(before.partition("sample_result")[0]):
            needed = [rewrites.with_instructions_in_results, *needed]
    return needed


def rewritten(messages: list[Message], chosen: list[Rewrite]) -> list[Message]:
    for rewrite in chosen:
        messages = rewrite(messages)
    return messages


def shows(prompt: str | None, sample: list[Message]) -> bool:
    """Whether a prompt has all of a test chat, with the turns after the opening in their order."""
    if prompt is None:
        return False
    opening = rewrites.opening_instructions(sample)
    functions = [call["function"] for message in sample for call in message.get("tool_calls", ())]
    words = [message.get(key, "") for message in sample for key in ("reasoning_content", "content")]
    words += [word for f in functions for word in (f["name"], f["arguments"]["x"])]
    places = [prompt.find(m["content"]) for m in sample[len(opening) :] if m["content"]]
    return all(word in prompt for word in words) and places == sorted(places)
