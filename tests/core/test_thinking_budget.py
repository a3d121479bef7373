"""The thinking budget's tracker, and what it costs the scheduler."""

from dataclasses import replace

import pytest

from ferrule.core.thinking_budget import ThinkingBudget, ThinkingTracker, TokenBytes
from tests.core.harness import Harness, prompt_of

PIECES = [
    *(b"<think>", b"</think>", b"<|end|>", b"<|start|>", b"<|channel|>", b"<|message|>"),
    *(b"a", b"\n", b"<", b"</", b"think", b">", b">a", b"analysis", b"assistant", b"final"),
    *(b"a\xf0", b"\xe0", b"\x80", b"\x9f", b"\xa0", b"\x98\x80", b"\x80\xe0"),
]
ID = {piece: token_id for token_id, piece in enumerate(PIECES)}


def ids(text):
    return tuple(ID[piece] for piece in text.encode("latin-1").split(b" "))


TOKENS = ThinkingBudget(2, ids("<think>"), (ids("</think>"),), ids("</think>"))
SPELLED = ThinkingBudget(4, ("<think>",), (("</think>",),), ids("</ think >"))
CHANNELS = ThinkingBudget(
    3,
    (*ids("<|channel|>"), "analysis", *ids("<|message|>")),
    (ids("<|end|>"),),
    ids("<|end|> <|start|> assistant"),
    may_resume=True,
)
ANALYSIS = "<|channel|> analysis <|message|>"


def written(budget, wanted, grammar_mask=None):
    """Returns what a model writes that tries each wanted token, and obeys a mask that bars it.

    As in the runner, a mask stays in force until another replaces it.
    """
    tracker, output, mask = ThinkingTracker(budget, TokenBytes(PIECES)), [], None
    remaining, was_expected = list(ids(wanted)), True
    while remaining:
        new_mask = tracker.allowed_tokens(grammar_mask)
        assert was_expected or new_mask is grammar_mask, "the step may have been planned"
        mask, was_expected = new_mask or mask, tracker.may_mask
        allowed = [i for i in ID.values() if not mask or mask[i // 8] >> i % 8 & 1]
        output.append(remaining.pop(0) if remaining[0] in allowed else allowed[0])
        tracker.accept_token(output[-1])
    return " ".join(PIECES[token_id].decode("latin-1") for token_id in output)


@pytest.mark.parametrize(
    ("budget", "script"),
    [
        (TOKENS, "<think> a a [</think>] a a a"),
        (TOKENS, "\n <think> a a [</think>] a"),
        (TOKENS, "<think> a </think> a a a"),
        (TOKENS, "a <think> a a a"),
        (TOKENS, "< think > a a a"),
        (TOKENS, "<think> a a </think> <think> a a a"),
        (replace(TOKENS, num_tokens=0), "<think> [</think>] a"),
        (replace(TOKENS, num_tokens=0), "a a"),
        (replace(TOKENS, num_tokens=0, is_begun=True), "[</think>] a"),
        (replace(TOKENS, num_tokens=4, is_begun=True), "</ think > a [</think>] a"),
        (SPELLED, "< think > a a a a [</ think >] a"),
        (SPELLED, "< think > a </ think >a a a a"),
        (SPELLED, "< think > a a a </ think > a a"),
        (SPELLED, "< a think > a a a a a"),
        (CHANNELS, f"{ANALYSIS} a a a [<|end|> <|start|> assistant] <|channel|> final a a a"),
        (CHANNELS, f"{ANALYSIS} a <|end|> a a {ANALYSIS} a [<|end|> <|start|> assistant] a"),
        (CHANNELS, "<|channel|> final <|message|> analysis a a a a"),
    ],
)
def test_the_ending_is_forced_where_the_budget_runs_out(budget, script):
    """Forced tokens are in brackets."""
    before, _, rest = script.partition("[")
    wanted = before + rest.partition("] ")[2]
    assert written(budget, wanted) == script.replace("[", "").replace("]", "")


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        ("a a\xf0 \x9f \x98\x80 a", "a a\xf0 \x9f \x98\x80 </think> a"),
        ("a \xe0 \xa0 \x80\xe0", "a \xe0 \xa0 \x80 </think> \x80\xe0"),  # it would start another
        ("a \xe0 a", "a \xe0 \xa0 \x80 </think> a"),  # E0 80 starts no character
        ("a \x80 a", "a \x80 </think> a"),
    ],
    ids=range(4),
)
def test_a_character_is_finished_first(wanted, expected):
    assert written(replace(TOKENS, is_begun=True), wanted) == expected


def test_the_model_cannot_start_again_straight_after_the_ending():
    budget = replace(TOKENS, is_begun=True, restart_id=ID[b"<think>"])
    tracker, masks = ThinkingTracker(budget, TokenBytes(PIECES)), []
    for token_id in ids("a a </think> a a"):
        tracker.accept_token(token_id)
        masks.append((mask := tracker.allowed_tokens(None)) and int.from_bytes(mask, "little"))
    every = (1 << len(PIECES)) - 1
    assert masks == [None, 1 << ID[b"</think>"], every - (1 << ID[b"<think>"]), every, None]


def test_an_ending_stops_where_the_grammar_goes_another_way():
    mask = ((1 << len(PIECES)) - 1 - (1 << ID[b"<|start|>"])).to_bytes(3, "little")
    budget = replace(CHANNELS, is_begun=True)
    assert written(budget, "a a a a a", mask) == "a a a <|end|> a a"


def test_steps_wait_for_masks_only_around_the_end_of_the_budget():
    harness = Harness(async_scheduling=True)
    budget = ThinkingBudget(20, (1,), ((63,),), (63,), is_begun=True)
    output = harness.run(prompt_of(6), max_tokens=40, thinking_budget=budget).token_ids
    assert output.index(63) == 20
    assert [at for at, plan in enumerate(harness.plans) if plan.masks_follow] == [20, 21, 22]
    assert not any(plan.token_masks for plan in harness.plans)
