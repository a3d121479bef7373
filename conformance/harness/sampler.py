"""Calls the sampler op on test rows, and checks its tokens and state."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ferrule.conformance.check import case, require
from ferrule.conformance.compare import require_equal, require_unchanged
from ferrule.conformance.harness.ops import OpHarness
from ferrule.core.contract.device import HostArray
from ferrule.core.contract.sampler import Sampler, SamplingRows, SlotState
from ferrule.core.sampling import SamplingParams

GREEDY = SamplingParams(temperature=0)


@dataclass(frozen=True, slots=True)
class Draw:
    """One row for the sampler and the token expected from it; None accepts any valid token."""

    description: str
    logits: HostArray
    expected: int | None
    params: SamplingParams = GREEDY
    key: Sequence[int] = (0, 0)
    prompt: Sequence[int] = ()
    output: Sequence[int] = ()
    banned: Sequence[int] = ()


def try_draws(harness: OpHarness, draws: Sequence[Draw], *, sliced: bool = False) -> None:
    """Samples all draws in one call, and checks the tokens and the updated slot state.

    Rows get slots in reverse order, and state that the contract calls stale is filled with junk.
    """
    op: Sampler[Any] = harness.op(Sampler, len(draws[0].logits))
    slots = np.arange(len(draws), dtype=np.int32)[::-1].copy()
    before = _state(draws, slots, harness.rng)
    table = np.stack([draw.logits for draw in draws])
    logits, guards = harness.put_between_guards(table) if sliced else (harness.put(table), None)
    state = SlotState(*(harness.put(x, "float32") for x in before))
    rows = harness.device.upload(_rows(draws, slots))
    inputs = harness.get((logits, guards))
    tokens, after = harness.get(op(logits, rows, state))
    in_place = "the logits are adjusted in place, but logprobs are taken from them afterwards"
    require_unchanged("logits", harness.get((logits, guards)), inputs, in_place)

    found = f"{tokens.dtype} {tokens.shape}"
    require(found == f"int32 {slots.shape}", f"tokens of int32 {slots.shape}", found)
    for draw, slot, token in zip(draws, slots, tokens.tolist(), strict=True):
        with case(draw.description):
            require(0 <= token < len(draw.logits), "a token id within the vocabulary", token)
            require(draw.expected in (None, token), f"token {draw.expected}", token)
        before.last_tokens[slot] = token
        before.history[slot, token] += 2
    unrecorded = "the token is not recorded, or is recorded by its row and not by its slot"
    require_equal("last_tokens", after.last_tokens, before.last_tokens, unrecorded)
    penalized = [slot for draw, slot in zip(draws, slots, strict=True) if draw.params.has_penalties]
    require_equal("history", after.history[penalized], before.history[penalized], unrecorded)
    require_equal("bias", after.bias, before.bias, "the bias is changed in place")


def _state(draws: Sequence[Draw], slots: HostArray, rng: np.random.Generator) -> SlotState[Any]:
    size = len(draws) + 1, len(draws[0].logits)
    history = rng.integers(9, size=size, dtype=np.int32)
    bias = rng.choice(np.array([-np.inf, -50, 50], np.float32), size)
    for draw, slot in zip(draws, slots, strict=True):
        if draw.params.has_penalties:
            history[slot] = 2 * np.bincount(np.array(draw.output, int), minlength=size[1])
            history[slot, list(draw.prompt)] |= 1
        if _is_biased(draw):
            added = draw.params.logit_bias or {}
            bias[slot] = 0
            bias[slot, list(added)] = list(added.values())
            bias[slot, list(draw.banned)] = -np.inf
    return SlotState(np.full(size[0], 5, np.int32), history, bias)


def _is_biased(draw: Draw) -> bool:
    return bool(draw.params.logit_bias or len(draw.banned))


def _rows(draws: Sequence[Draw], slots: HostArray) -> SamplingRows[HostArray]:
    def column(name: str) -> HostArray:
        return np.array([getattr(draw.params, name) for draw in draws], np.float32)

    return SamplingRows(
        slots=slots,
        noise_keys=np.array([draw.key for draw in draws], np.int32),
        biased=np.array([_is_biased(draw) for draw in draws], np.int32),
        repetition_penalty=column("repetition_penalty"),
        frequency_penalty=column("frequency_penalty"),
        presence_penalty=column("presence_penalty"),
        temperature=column("temperature"),
        top_k=np.array([draw.params.top_k or len(draw.logits) for draw in draws], np.int32),
        top_p=column("top_p"),
        min_p=column("min_p"),
    )
