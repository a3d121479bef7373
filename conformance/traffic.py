"""Requests sent through the real scheduler to a rig's executor."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from ferrule.conformance.check import Mismatch, NotRun, case, counted, require
from ferrule.conformance.compare import LOGPROB_TOLERANCE, coarsest
from ferrule.conformance.engine_rig import EngineRig
from ferrule.conformance.families import POISON_TOKEN
from ferrule.conformance.transcript import Transcript
from ferrule.core.contract.device import HostArray
from ferrule.core.contract.executor import Executor, ExecutorCounters, PendingStep
from ferrule.core.engine import Engine
from ferrule.core.extra_inputs import ExtraInputs
from ferrule.core.plan import StepOutput, StepPlan, TokenMasks
from ferrule.core.request import Request
from ferrule.core.sampling import SamplingParams


def greedy(max_tokens: int | None, **settings: Any) -> SamplingParams:
    usual = {"temperature": 0, "logprobs": 2, "ignore_eos": True}
    return SamplingParams(max_tokens=max_tokens, **usual | settings)


def staircase(max_tokens: int, **settings: Any) -> SamplingParams:
    """Takes tokens 10, 11 and so on in turn, for as long as the penalty knows which were taken."""
    bias = {10 + step: 100 - 15 * step for step in range(5)}
    usual = {"logit_bias": bias, "repetition_penalty": 4}
    return greedy(max_tokens, **usual | settings)


def pure_noise(max_tokens: int, **settings: Any) -> SamplingParams:
    """So hot that the noise alone picks each token, and no rounding of a logit can change it."""
    return SamplingParams(
        temperature=1e6,
        max_tokens=max_tokens,
        min_tokens=max_tokens,
        stop_token_ids=(POISON_TOKEN,),
        **settings,
    )


class Traffic:
    """Has a scheduler of its own, and so an empty prefix cache.

    It uses `pool_tokens` of the pool. With `both_ends` its blocks are, in the order in
    which they are handed out, the pool's first, last, second and so on.
    """

    def __init__(
        self,
        rig: EngineRig,
        pool_tokens: int,
        *,
        overlap: bool = False,
        both_ends: bool = False,
    ) -> None:
        self.rig = rig
        self.plans: list[StepPlan] = []
        self.transcripts: dict[int, Transcript] = {}
        self.tolerance = LOGPROB_TOLERANCE[coarsest(rig.precision.activations, rig.precision.kv)]
        self.largest_error = 0.0
        self._both_ends = both_ends
        self._judged: set[Transcript] = set()
        self._rng = np.random.default_rng(0)
        size = rig.settings.block_size
        num_blocks = min(rig.plan.num_blocks, pool_tokens // size)
        longest = rig.settings.max_model_len
        if rig.config.spec.keeps_kv:
            longest = min(longest, num_blocks * size)
        settings = replace(rig.settings, overlap=overlap, max_model_len=longest)
        rig.hand_over()
        self.takes_late_masks = rig.executor.takes_late_masks
        # Of its executor, a running engine calls only `submit`, `sample` and `counters`.
        self.engine = Engine(rig.config, settings, cast(Executor, self), num_blocks)

    def prompt(self, length: int) -> list[int]:
        tokens: list[int] = self._rng.integers(POISON_TOKEN, size=length).tolist()
        return tokens

    def add(
        self,
        prompt: int | list[int],
        params: SamplingParams | None = None,
        *,
        constrained: bool = False,
        second_segment: int | None = None,
    ) -> Transcript:
        """`prompt` is its tokens, or the length of a new random one."""
        tokens = self.prompt(prompt) if isinstance(prompt, int) else prompt
        transcript = Transcript(next(self.rig.request_ids), tokens, params, second_segment)
        constraint = _Shifting(transcript, self.rig.config.spec.vocab_size) if constrained else None
        self.engine.add(
            Request(
                transcript.request_id, tokens, params, extra_inputs=ExtraInputs(second_segment)
            ),
            constraint,
        )
        self.transcripts[transcript.request_id] = transcript
        return transcript

    def abort(self, *transcripts: Transcript) -> None:
        for transcript in transcripts:
            self.engine.abort(transcript.request_id)
            transcript.ended = True

    def step(self) -> None:
        vocab_size = self.rig.config.spec.vocab_size
        for update in self.engine.step():
            valid = all(0 <= token < vocab_size for token in update.token_ids)
            require(valid, f"token ids below {vocab_size}", update.token_ids)
            transcript = self.transcripts[update.request_id]
            if update.failure is not None and POISON_TOKEN not in transcript.prompt:
                last = len(transcript.prompt) + len(transcript.token_ids) - 1
                with case(transcript.steps.get(last, "a prompt step")):
                    raise Mismatch("finite results", "NaN or infinity")
            transcript.extend(update)

    def until(self, happened: Callable[[], object], what: str) -> None:
        while not happened():
            if not self.engine.has_work:
                self.finish()
                raise NotRun(f"the step limits do not allow {what}")
            self.step()

    def finish(self) -> None:
        """Run all requests to their end, and hold each to the reference."""
        while self.engine.has_work:
            self.step()
        for transcript in self.transcripts.values():
            if transcript not in self._judged and POISON_TOKEN not in transcript.prompt:
                error = transcript.judge(self.rig.reference, self.tolerance)
                self.largest_error = max(self.largest_error, error)
                self._judged.add(transcript)

    def discard(self) -> None:
        """End all requests unjudged."""
        self.abort(*self.transcripts.values())
        self._judged.update(self.transcripts.values())
        self.finish()

    def run(
        self, prompts: Iterable[int | list[int]], params: SamplingParams | None = None
    ) -> list[Transcript]:
        added = [self.add(prompt, params) for prompt in prompts]
        self.finish()
        return added

    def decode_batches(self, sizes: Sequence[int]) -> None:
        """A decode step of each size in turn. The oldest requests go, so the rest change rows."""
        live: list[Transcript] = []
        for size in sizes:
            live = [transcript for transcript in live if not transcript.ended]
            self.abort(*live[:-size])
            live = live[-size:]
            live += [self.add(1 + i % 3, greedy(None)) for i in range(size - len(live))]
            self._until_decode_step(size)
            if self.engine.settings.overlap:
                self.step()  # or its result would be dropped with the aborted requests
        self.abort(*live)
        self.finish()

    def summary(self) -> str:
        values = "rows" if self.rig.config.spec.pooling else "logprobs"
        return f"{counted(len(self.plans), 'step')}, {values} within {self.largest_error:.1e}"

    def submit(self, plan: StepPlan) -> PendingStep:
        self.plans.append(plan)
        description = self.rig.describe(plan)
        for row in plan.rows:
            for position in range(row.start, row.start + row.length):
                self.transcripts[row.request_id].steps.setdefault(position, description)
        pending = self.rig.submit(self._spread(plan) if self._both_ends else plan)
        return _Owed(pending, plan) if self.rig.config.spec.pooling else pending

    def sample(self, token_masks: TokenMasks) -> None:
        self.rig.sample(token_masks)

    def counters(self) -> ExecutorCounters:
        return self.rig.executor.counters()

    def _until_decode_step(self, size: int) -> None:
        seen = len(self.plans)
        self.until(
            lambda: any(len(p.rows) == len(p.generation) == size for p in self.plans[seen:]),
            f"a decode step of {size}",
        )

    def _spread(self, plan: StepPlan) -> StepPlan:
        def moved(blocks: tuple[int, ...]) -> tuple[int, ...]:
            last = self.rig.plan.num_blocks - 1
            return tuple(last - block // 2 if block % 2 else block // 2 for block in blocks)

        return replace(
            plan,
            admitted=tuple(replace(a, block_ids=moved(a.block_ids)) for a in plan.admitted),
            generation=tuple(
                row._replace(new_block_ids=moved(row.new_block_ids)) for row in plan.generation
            ),
        )


@dataclass(frozen=True, slots=True)
class _Owed(PendingStep):
    """Holds a pooling step to a row for each last chunk, and none for any other request."""

    pending: PendingStep
    plan: StepPlan

    def result(self) -> StepOutput:
        output, owed = (
            self.pending.result(),
            sorted(row.request_id for row in self.plan.last_chunks),
        )
        require(
            sorted(output.pooled) == owed, f"rows for the requests {owed}", sorted(output.pooled)
        )
        return output


class _Shifting:
    """A `Constraint` that allows every seventh token, from an offset that each output moves."""

    def __init__(self, transcript: Transcript, vocab_size: int) -> None:
        self._masks: list[HostArray] = transcript.masks
        self._token_ids = np.arange(vocab_size)
        self.advance(0)

    def allowed_tokens(self) -> bytes:
        return np.packbits(self._masks[-1], bitorder="little").tobytes()

    def advance(self, token_id: int) -> None:
        self._masks.append(
            ((self._token_ids - token_id) % 7 == 1) & (self._token_ids < POISON_TOKEN)
        )
