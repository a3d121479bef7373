"""Finds the rewrites that a chat template needs, by rendering small test conversations."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from ferrule.core.tool_format import ToolCallFormat
from ferrule.frontend.chat.messages import Message, turn
from ferrule.frontend.chat.prompt import message_rewrites as rewrites
from ferrule.frontend.chat.prompt.message_rewrites import Rewrite

Render = Callable[[list[Message]], str | None]
"""Renders a conversation with a generation prompt, or returns None if the template fails on it."""

QUESTION, ANSWER = turn("user", "sample_question"), turn("assistant", "sample_answer")
RULE = turn("system", "sample_rule")

_SEQUEL, _REMINDER = turn("user", "sample_sequel"), turn("system", "sample_reminder")
_DEVELOPER = turn("developer", "sample_law")
_THOUGHT = "sample_thought"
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
    is_forced: bool = False


def _probes(tool_format: ToolCallFormat, has_tool_turns: bool) -> list[_Probe]:
    """Lists every rewrite. Each runs before those above it, so it can rely on them."""
    exchange, reasoned = tool_exchange(), tool_exchange(reasoning_content=_THOUGHT)
    # Only the call has to show, so the text before it is one that the prompt has anyway.
    after_text = tool_exchange(content=QUESTION["content"])
    return [
        _Probe(rewrites.with_content_as_parts, [[QUESTION]]),
        _Probe(rewrites.with_reasoning_in_every_reply, [[QUESTION, ANSWER, _SEQUEL]]),
        _Probe(rewrites.with_alternating_turns, [[QUESTION, _SEQUEL]]),
        _Probe(rewrites.with_text_arguments, [exchange]),
        _Probe(rewrites.with_names_in_ids, [exchange]),
        _Probe(partial(rewrites.with_calls_as_text, tool_format), [exchange, after_text]),
        _Probe(
            partial(rewrites.with_tool_use_as_text, tool_format), [exchange], not has_tool_turns
        ),
        _Probe(rewrites.with_short_ids, [tool_exchange("call_with_a_long_id"), tool_exchange("1")]),
        _Probe(rewrites.with_one_call_per_turn, [tool_exchange("call00001", "call00002")]),
        *(_Probe(partial(rewrites.with_reasoning_under, k), [reasoned]) for k in _REASONING_KEYS),
        _Probe(
            rewrites.with_preambles_as_reasoning,
            [tool_exchange(reasoning_content=_THOUGHT, content="sample_preamble")],
        ),
        _Probe(rewrites.with_no_empty_reply, [[QUESTION, turn("assistant", ""), _SEQUEL]]),
        _Probe(rewrites.with_a_reply_after_calls, [[*exchange, _SEQUEL]]),
        _Probe(rewrites.with_no_system_role, [[RULE, QUESTION]]),
        _Probe(rewrites.with_no_system_role_in_tool_use, [[RULE, *exchange]]),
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
                [RULE, *exchange, _REMINDER],
            ],
        ),
    ]


def needed_rewrites(
    render: Render, tool_format: ToolCallFormat, *, has_tool_turns: bool
) -> list[Rewrite]:
    """Returns the rewrites to run, in order. Without `has_tool_turns`, tool use becomes text."""
    needed: list[Rewrite] = []

    def outcome(chosen: list[Rewrite], samples: Sequence[list[Message]]) -> tuple[bool, bool]:
        """Returns whether the template renders all the samples, and whether it shows all."""
        prompts = [render(rewritten(sample, chosen)) for sample in samples]
        return None not in prompts, all(map(shows, prompts, samples))

    for rewrite, samples, is_forced in _probes(tool_format, has_tool_turns):
        if is_forced or outcome([rewrite, *needed], samples) > outcome(needed, samples):
            needed = [rewrite, *needed]

    # A user turn can change how a template writes the turns before it.
    if rewrites.with_later_instructions_as_user in needed:
        loop = tool_exchange(reasoning_content=_THOUGHT)
        before, after = (render(rewritten(loop + end, needed)) for end in ([], [_REMINDER]))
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
