"""Calls the sampler op on test rows, and checks its tokens and state."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ferrule.conformance.check import case, require
from ferrule.conformance.compare import require_equal, require_unchanged
from ferrule.conformance.harness.ops import OpHarness
from ferrule.core.contract.attention import pad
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


def try_draws(
    harness: OpHarness,
    draws: Sequence[Draw],
    *,
    padding: int = 0,
    idle_slots: int = 1,
    sliced: bool = False,
) -> None:
    """Samples all draws in one call, and checks the tokens and the updated slot state.

    Slots are scattered among idle ones, alike in every call of one size. State that the contract
    calls stale is filled with junk.
    """
    size, num_slots = len(draws[0].logits), len(draws) + idle_slots + 1
    op: Sampler[Any] = harness.op(Sampler, size)
    slots = np.random.default_rng(0).permutation(num_slots - 2)[: len(draws)].astype(np.int32)
    slots[0] = num_slots - 2  # the highest that a request can have
    before = _state(draws, slots, num_slots, harness.rng)
    padded = [*draws, *[Draw("padding", draws[0].logits, None)] * padding]
    table = np.stack([draw.logits for draw in padded])
    logits, guards = (
        harness.put_between_guards(table)
        if sliced
        else (harness.put(table, harness.logits_type), None)
    )
    state = SlotState(*(harness.put(x, "float32") for x in before))
    settings = _rows(padded, pad(slots, len(padded), fill=num_slots - 1))
    rows = harness.device.upload(settings)
    inputs = harness.get((logits, guards, rows))
    tokens, after = harness.get(op(logits, rows, state))
    in_place = "logits or settings are adjusted in place, but the runner uses them again"
    require_unchanged("argument array", harness.get((logits, guards, rows)), inputs, in_place)

    found, wanted = f"{tokens.dtype} {tokens.shape}", f"int32 {(len(padded),)}"
    require(found == wanted, f"tokens of {wanted}", found)
    for row, (draw, token) in enumerate(zip(padded, tokens.tolist(), strict=True)):
        with case(f"row {row} of {len(padded)}: {draw.description}"):
            require(0 <= token < size, "a token id within the vocabulary", token)
            require(draw.expected in (None, token), f"token {draw.expected}", token)
    before.last_tokens[slots] = tokens[: len(draws)]
    before.history[slots, tokens[: len(draws)]] += 2
    unrecorded = "the token is not recorded, or is recorded by its row and not by its slot"
    require_equal("last_tokens", after.last_tokens[:-1], before.last_tokens[:-1], unrecorded)
    stale = [slot for draw, slot in zip(draws, slots, strict=True) if not draw.params.has_penalties]
    before.history[[*stale, -1]] = after.history[[*stale, -1]]
    require_equal("history", after.history, before.history, unrecorded)
    require_equal("bias", after.bias, before.bias, "the bias is changed in place")


def _state(
    draws: Sequence[Draw], slots: HostArray, num_slots: int, rng: np.random.Generator
) -> SlotState[Any]:
    size = len(draws[0].logits)
    junk = rng.integers(9, size=(num_slots, size), dtype=np.uint8)
    history, bias = junk.astype(np.int32), np.array([-np.inf, -50, 50] * 3, np.float32).take(junk)
    for draw, slot in zip(draws, slots, strict=True):
        if draw.params.has_penalties:
            history[slot] = 2 * np.bincount(np.array(draw.output, int), minlength=size)
            history[slot, list(draw.prompt)] |= 1
        if _is_biased(draw):
            added = draw.params.logit_bias or {}
            bias[slot] = 0
            bias[slot, list(added)] = list(added.values())
            bias[slot, list(draw.banned)] = -np.inf
    return SlotState(np.full(num_slots, 5, np.int32), history, bias)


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
