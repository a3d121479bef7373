"""Sends requests through the real scheduler to the executor under test."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from ferrule.conformance.check import Mismatch, NotRun, case, pluralize, require
from ferrule.conformance.compare import logprob_tolerance
from ferrule.conformance.families import POISON_TOKEN
from ferrule.conformance.harness.engine import EngineHarness
from ferrule.conformance.harness.request_record import RequestRecord
from ferrule.core.contract.device import HostArray
from ferrule.core.contract.executor import Executor, ExecutorCounters, PendingStep
from ferrule.core.engine import Engine
from ferrule.core.extra_inputs import ExtraInputs
from ferrule.core.plan import StepOutput, StepPlan, TokenMasks
from ferrule.core.request import Request
from ferrule.core.sampling import SamplingParams


def greedy(max_tokens: int | None, **settings: Any) -> SamplingParams:
    """Returns greedy sampling parameters that ask for logprobs and ignore the end token."""
    defaults = {"temperature": 0, "logprobs": 2, "ignore_eos": True}
    return SamplingParams(max_tokens=max_tokens, **defaults | settings)


def ascending_tokens(max_tokens: int | None, first: int = 10, **settings: Any) -> SamplingParams:
    """Returns parameters that give `first` and its successors only if penalties track output."""
    bias = {first + step: 100 - 15 * step for step in range(5)}
    defaults = {"logit_bias": bias, "repetition_penalty": 4}
    return greedy(max_tokens, **defaults | settings)


def uniform_sampling(max_tokens: int, **settings: Any) -> SamplingParams:
    """Returns parameters whose temperature is so high that noise alone picks each token."""
    return SamplingParams(
        temperature=1e6,
        max_tokens=max_tokens,
        min_tokens=max_tokens,
        stop_token_ids=(POISON_TOKEN,),
        **settings,
    )


class TrafficGenerator:
    """Runs requests on a fresh scheduler, and verifies their outputs against the reference.

    The prefix cache starts empty, and only `pool_tokens` of the KV pool are used.
    """

    def __init__(
        self,
        harness: EngineHarness,
        pool_tokens: int,
        *,
        overlap: bool = False,
    ) -> None:
        self.harness = harness
        self.plans: list[StepPlan] = []
        self.records: dict[int, RequestRecord] = {}
        self.tolerance = logprob_tolerance(harness.precision, harness.config)
        self.largest_error = 0.0
        self.block_ids: Sequence[int] | None = None
        """If set, the executor's block for each of the scheduler's."""
        self._verified: set[RequestRecord] = set()
        self.reseed(0)
        size = harness.settings.block_size
        num_blocks = min(harness.plan.num_blocks, pool_tokens // size)
        longest = harness.settings.max_model_len
        if harness.config.spec.keeps_kv:
            longest = min(longest, num_blocks * size)
        settings = replace(harness.settings, overlap=overlap, max_model_len=longest)
        harness.release_slots()
        self.takes_late_masks = harness.executor.takes_late_masks
        # This object stands in as the executor: the engine calls `submit`, `sample` and `counters`.
        self.engine = Engine(
            harness.config, settings, cast(Executor, self), num_blocks, harness.plan.layout
        )

    def reseed(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)

    def prompt(self, length: int) -> list[int]:
        """Returns random token ids, none of which is the poison token."""
        tokens: list[int] = self.rng.integers(POISON_TOKEN, size=length).tolist()
        return tokens

    def add(
        self,
        prompt: int | list[int],
        params: SamplingParams | None = None,
        *,
        constrained: bool = False,
        second_segment: int | None = None,
    ) -> RequestRecord:
        """Adds a request. `prompt` is token ids, or the length of a random prompt."""
        tokens = self.prompt(prompt) if isinstance(prompt, int) else prompt
        record = RequestRecord(next(self.harness.request_ids), tokens, params, second_segment)
        constraint = (
            _ShiftingConstraint(record, self.harness.config.spec.vocab_size)
            if constrained
            else None
        )
        self.engine.add(
            Request(record.request_id, tokens, params, extra_inputs=ExtraInputs(second_segment)),
            constraint,
        )
        self.records[record.request_id] = record
        return record

    def abort(self, *records: RequestRecord) -> None:
        for record in records:
            self.engine.abort(record.request_id)
            record.ended = True

    def step(self) -> None:
        vocab_size = self.harness.config.spec.vocab_size
        for update in self.engine.step():
            valid = all(0 <= token < vocab_size for token in update.token_ids)
            require(valid, f"token ids below {vocab_size}", update.token_ids)
            record = self.records[update.request_id]
            if update.internal_error is not None and POISON_TOKEN not in record.prompt:
                last = len(record.prompt) + len(record.token_ids) - 1
                with case(record.steps.get(last, "a prompt step")):
                    raise Mismatch("finite results", "NaN or infinity")
            record.extend(update)

    def until(self, happened: Callable[[], object], what: str) -> None:
        """Steps until `happened()` is true. The check is not run if the work ends first."""
        while not happened():
            if not self.engine.has_work:
                self.finish()
                raise NotRun(f"the step limits do not allow {what}")
            self.step()

    def finish(self) -> None:
        """Runs all requests to their end, and verifies each against the reference."""
        while self.engine.has_work:
            self.step()
        for record in self.records.values():
            if record not in self._verified and POISON_TOKEN not in record.prompt:
                error = record.verify(self.harness.reference, self.tolerance)
                self.largest_error = max(self.largest_error, error)
                self._verified.add(record)

    def discard(self) -> None:
        """Aborts all requests without verifying them."""
        self.abort(*self.records.values())
        self._verified.update(self.records.values())
        self.finish()

    def run(
        self, prompts: Iterable[int | list[int]], params: SamplingParams | None = None
    ) -> list[RequestRecord]:
        added = [self.add(prompt, params) for prompt in prompts]
        self.finish()
        return added

    def decode_batches(self, sizes: Sequence[int]) -> None:
        """Runs a decode step of each size. The oldest requests leave, so the rest change rows."""
        live: list[RequestRecord] = []
        for size in sizes:
            live = [record for record in live if not record.ended]
            self.abort(*live[:-size])
            live = live[-size:]
            live += [self.add(1 + i % 3, greedy(None)) for i in range(size - len(live))]
            self._until_decode_step(size)
            if self.engine.settings.overlap:
                self.step()  # or its result would be dropped with the aborted requests
        self.abort(*live)
        self.finish()

    def summary(self) -> str:
        values = "rows" if self.harness.config.spec.pooling else "logprobs"
        return f"{pluralize(len(self.plans), 'step')}, {values} within {self.largest_error:.1e}"

    def submit(self, plan: StepPlan) -> PendingStep:
        self.plans.append(plan)
        description = self.harness.describe(plan)
        for row in plan.rows:
            for position in range(row.start, row.start + row.length):
                self.records[row.request_id].steps.setdefault(position, description)
        pending = self.harness.submit(_moved(plan, self.block_ids) if self.block_ids else plan)
        return _CheckedPoolingStep(pending, plan) if self.harness.config.spec.pooling else pending

    def sample(self, token_masks: TokenMasks) -> None:
        self.harness.sample(token_masks)

    def counters(self) -> ExecutorCounters:
        return self.harness.executor.counters()

    def _until_decode_step(self, size: int) -> None:
        seen = len(self.plans)
        self.until(
            lambda: any(len(p.rows) == len(p.generation) == size for p in self.plans[seen:]),
            f"a decode step of {size}",
        )


def _moved(plan: StepPlan, block_ids: Sequence[int]) -> StepPlan:
    def moved(blocks: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(block_ids[block] for block in blocks)

    return replace(
        plan,
        admitted=tuple(replace(a, block_ids=moved(a.block_ids)) for a in plan.admitted),
        generation=tuple(
            row._replace(new_block_ids=moved(row.new_block_ids)) for row in plan.generation
        ),
    )


@dataclass(frozen=True, slots=True)
class _CheckedPoolingStep(PendingStep):
    """A pending pooling step that must return a row for each finished prompt and no other."""

    pending: PendingStep
    plan: StepPlan

    def result(self) -> StepOutput:
        output = self.pending.result()
        actual = sorted(output.pooled)
        expected = sorted(row.request_id for row in self.plan.last_chunks)
        require(actual == expected, f"rows for the requests {expected}", actual)
        return output


class _ShiftingConstraint:
    """A `Constraint` that allows every seventh token, from an offset that each output moves."""

    def __init__(self, record: RequestRecord, vocab_size: int) -> None:
        self._masks: list[HostArray] = record.masks
        self._token_ids = np.arange(vocab_size)
        self.advance(0)

    def allowed_tokens(self) -> bytes:
        return np.packbits(self._masks[-1], bitorder="little").tobytes()

    def advance(self, token_id: int) -> None:
        self._masks.append(
            ((self._token_ids - token_id) % 7 == 1) & (self._token_ids != POISON_TOKEN)
        )
