"""The runner of a model that generates: the body, then logits and sampling."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from ferrule.backends.runner import memory
from ferrule.backends.runner.executor import Runner
from ferrule.backends.runner.functions import (
    BodyInputs,
    BodyOutputs,
    BodyState,
    HeadInputs,
    HeadOutputs,
    ScoreInputs,
    StepFunctions,
)
from ferrule.backends.runner.launcher import body_key
from ferrule.backends.runner.packing import (
    NO_ROWS,
    SCORE_TILE_ROWS,
    StepRows,
    score_tile,
    score_tiles,
)
from ferrule.backends.runner.results import PendingResult
from ferrule.backends.runner.slots import RowWrite, SampledSlots
from ferrule.core.contract.device import HostArray
from ferrule.core.contract.executor import PendingStep
from ferrule.core.contract.graphs import GraphKey, StepShape
from ferrule.core.contract.model import Model, Weights
from ferrule.core.contract.sampler import LogprobRows, LogprobsSpec, SlotState
from ferrule.core.contract.slot_rows import PutSparseRows
from ferrule.core.plan import StepPlan, TokenMasks
from ferrule.core.tree import Tree

_LARGEST_SCORED_BUCKET = 1024
"""Prompt logprobs need a step's hidden states, which each graph would keep for ever. So a larger
step that has such a prompt runs eagerly, if it may."""


@cache
def _head_key(rows: int, logprobs: bool) -> GraphKey:
    return GraphKey("head_with_logprobs" if logprobs else "head", rows)


def _score_key(shape: StepShape) -> GraphKey:
    return GraphKey("score", SCORE_TILE_ROWS, shape)


def _head_sizes(buckets: Sequence[StepShape]) -> list[int]:
    return sorted({bucket.sequences for bucket in buckets})


class _Unsampled(NamedTuple):
    """A step whose body is launched, and whose head waits for masks."""

    rows: StepRows
    head_rows: int
    hidden: Any
    result: PendingResult


class GenerationRunner(Runner):
    takes_late_masks = True

    def load(self) -> None:
        super().load()
        self._captured_head_sizes: list[int] = []
        self._unsampled: _Unsampled | None = None
        self._has_eager_steps = self._backend.capabilities().eager_fallback
        device, shape = self._device, (self._slots.scratch_slot + 1, self._config.spec.vocab_size)
        with memory.naming_the_flags(device, "allocating request slots", "Lower --max-num-seqs"):
            self._slot_state = SlotState(
                last_tokens=device.zeros(shape[:1], "int32"),
                history=device.zeros(shape, "int32"),
                bias=device.zeros(shape, "float32"),
            )

    def sample(self, token_masks: TokenMasks) -> None:
        assert self._unsampled is not None
        (rows, head_rows, hidden, result), self._unsampled = self._unsampled, None
        if token_masks:
            self._write_rows(self._slots.restrict(token_masks))
        sampled, inputs = self._head_inputs(rows, head_rows)
        self._launch_head(sampled, hidden, self._device.upload(inputs), result)

    def _choose_head(self, model: Model[Any]) -> None:
        logprobs = LogprobsSpec(self._config.spec.vocab_size, self._settings.max_logprobs)
        self._functions = StepFunctions(model, self._ops, logprobs)
        self._put_rows: PutSparseRows[Any] = self._ops.get(PutSparseRows, logprobs.vocab_size)

    def _load_params(self, model: Model[Any], weights: Weights) -> Tree:
        return model.load(weights)

    def _graph_keys(self, buckets: Sequence[StepShape]) -> list[GraphKey]:
        return [
            *map(body_key, buckets),
            *(_head_key(rows, wanted) for rows in _head_sizes(buckets) for wanted in (False, True)),
            *(_score_key(bucket) for bucket in buckets if self._can_score(bucket)),
        ]

    def _can_score(self, bucket: StepShape) -> bool:
        is_small = bucket.tokens <= _LARGEST_SCORED_BUCKET
        return not bucket.decode_only and (is_small or not self._has_eager_steps)

    def _select(self, rows: StepRows, step: StepShape) -> StepShape | None:
        bucket = super()._select(rows, step)
        if bucket is None or bucket.decode_only or self._can_score(bucket):
            return bucket
        return None if self._packer.scored_spans(rows) else bucket

    def _capture(self) -> None:
        super()._capture()
        self._captured_head_sizes = _head_sizes(self._buckets)

    def _update_slots(self, plan: StepPlan) -> None:
        for write in self._slots.apply(plan):
            self._write_rows(write)
        if plan.token_masks:
            self._write_rows(self._slots.restrict(plan.token_masks))

    def _launch(
        self, plan: StepPlan, rows: StepRows, step: StepShape, bucket: StepShape | None
    ) -> PendingStep:
        device, packer = self._device, self._packer
        spans = packer.scored_spans(rows)
        shape, num_sampled = bucket or step, step.sequences - rows.first_sampled
        # A decode step's hidden states go to the head as they are, with no rows taken or added.
        is_sized = bucket is not None or shape.decode_only
        head_rows = shape.sequences if is_sized else self._head_size(num_sampled)
        sampled = head_inputs = None
        if num_sampled and not plan.masks_follow:
            sampled, head_inputs = self._head_inputs(rows, head_rows)
        body_inputs, head_inputs, tiles = device.upload(
            (packer.body(rows, shape, head_rows), head_inputs, score_tiles(spans))
        )
        sampled_hidden, hidden = self._body(shape, body_inputs, step.tokens, bool(spans))
        scores = [device.download(self._score(shape, hidden, t, SCORE_TILE_ROWS)) for t in tiles]
        result = PendingResult(spans, scores)
        if sampled is not None:
            self._launch_head(sampled, sampled_hidden, head_inputs, result)
        elif plan.masks_follow:
            self._unsampled = _Unsampled(rows, head_rows, sampled_hidden, result)
        return result

    def _head_inputs(
        self, rows: StepRows, head_rows: int
    ) -> tuple[SampledSlots, HeadInputs[HostArray]]:
        sampled = self._slots.sampled(rows.slots[rows.first_sampled :], head_rows)
        sampling = sampled.sampling_at(rows.ends[rows.first_sampled :])
        return sampled, HeadInputs(sampling, sampled.top_counts)

    def _launch_head(
        self, sampled: SampledSlots, hidden: Any, inputs: HeadInputs[Any], result: PendingResult
    ) -> None:
        rows, live_rows = len(sampled.top_counts), len(sampled.request_ids)
        outputs = self._head(rows, bool(sampled.logprobs_wanted), hidden, inputs, live_rows)
        result.head = sampled, self._device.download(outputs)

    def _run_padding(self, shape: StepShape) -> None:
        rows = shape.sequences
        nobody = self._slots.sampled(NO_ROWS.slots, rows)
        body_inputs, head_inputs, tile = self._device.upload(
            (
                self._packer.body(NO_ROWS, shape, rows),
                HeadInputs(nobody.sampling, nobody.top_counts),
                score_tile([]),
            )
        )
        is_eager = self._launcher.capturer is None and not shape.decode_only
        scores = is_eager or self._can_score(shape)
        sampled_hidden, hidden = self._body(shape, body_inputs, 0, scores)
        for logprobs in (True, False):
            self._head(rows, logprobs, sampled_hidden, head_inputs, live_rows=0)
        if scores:
            self._score(shape, hidden, tile, live_rows=0)

    def _head_size(self, num_sampled: int) -> int:
        """After an eager body the head can still replay a graph. Arrays never have zero rows."""
        sizes = self._captured_head_sizes
        index = bisect_left(sizes, num_sampled)
        return sizes[index] if index < len(sizes) else max(num_sampled, 1)

    def _write_rows(self, write: RowWrite) -> None:
        table = self._put_rows(getattr(self._slot_state, write.table), write.rows)
        self._slot_state = self._slot_state._replace(**{write.table: table})

    def _body(
        self, shape: StepShape, inputs: BodyInputs[Any], live_rows: int, scores: bool
    ) -> BodyOutputs[Any]:
        launcher, function = self._launcher, self._functions.body
        key: GraphKey | None = body_key(shape)
        if not shape.decode_only and not self._can_score(shape):
            key, function = (None, function) if scores else (key, self._functions.unscored_body)
        state = BodyState(launcher.kv, self._slot_state.last_tokens)
        outputs, state = launcher.run(key, function, state, inputs, live_rows)
        launcher.kv = state.kv
        if state.last_tokens is not self._slot_state.last_tokens:
            self._slot_state = self._slot_state._replace(last_tokens=state.last_tokens)
        return outputs

    def _head(
        self, rows: int, logprobs: bool, hidden: Any, inputs: HeadInputs[Any], live_rows: int
    ) -> HeadOutputs[Any]:
        function = self._functions.head_with_logprobs if logprobs else self._functions.head
        outputs, self._slot_state = self._launcher.run(
            _head_key(rows, logprobs), function, self._slot_state, (hidden, inputs), live_rows
        )
        return outputs

    def _score(
        self, shape: StepShape, hidden: Any, tile: ScoreInputs[Any], live_rows: int
    ) -> LogprobRows[Any]:
        key, function = _score_key(shape), self._functions.score
        return self._launcher.run(key, function, None, (hidden, tile), live_rows)[0]
