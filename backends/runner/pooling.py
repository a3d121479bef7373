"""The runner of a model that embeds or scores. A step is one function, and one download."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ferrule.backends.runner.executor import Runner
from ferrule.backends.runner.functions import ModelInputs, run_model
from ferrule.backends.runner.launcher import body_key
from ferrule.backends.runner.packing import NO_ROWS, StepRows
from ferrule.core.contract.attention import pad
from ferrule.core.contract.device import Download
from ferrule.core.contract.executor import PendingStep
from ferrule.core.contract.graphs import GraphKey, StepShape
from ferrule.core.contract.model import Model, Weights
from ferrule.core.plan import StepOutput, StepPlan
from ferrule.core.tree import Tree
from ferrule.models.layers.pooler import Pooler


@dataclass(frozen=True, slots=True)
class PendingRows(PendingStep):
    request_ids: Sequence[int]
    """Whose each leading row is. Fixed at launch, since a slot may have a new owner by the wait."""
    rows: Download | None

    def result(self) -> StepOutput:
        rows = self.rows.wait()[: len(self.request_ids)].astype("<f4") if self.rows else ()
        pooled = {key: row.tobytes() for key, row in zip(self.request_ids, rows, strict=True)}
        return StepOutput([[] for _ in pooled], pooled=pooled)


class PoolingRunner(Runner):
    def _choose_head(self, model: Model[Any]) -> None:
        assert self._config.spec.pooling is not None
        self._pooler = Pooler(self._config.spec.pooling, model.hidden_size, self._ops)

    def _load_params(self, model: Model[Any], weights: Weights) -> Tree:
        return model.load(weights), self._pooler.load(weights)

    def _planned_buckets(self) -> list[StepShape]:
        return [bucket for bucket in super()._planned_buckets() if not bucket.decode_only]

    def _graph_keys(self, buckets: Sequence[StepShape]) -> list[GraphKey]:
        return list(map(body_key, buckets))

    def _update_slots(self, plan: StepPlan) -> None:
        for admission in plan.admitted:
            self._slots.place(admission)

    def _launch(
        self, plan: StepPlan, rows: StepRows, step: StepShape, bucket: StepShape | None
    ) -> PendingStep:
        pooled = self._run(rows, bucket or step, step.tokens)
        finished = [row.request_id for row in plan.last_chunks]
        return PendingRows(finished, self._device.download(pooled) if finished else None)

    def _run_padding(self, shape: StepShape) -> None:
        self._run(NO_ROWS, shape, live_rows=0)

    def _run(self, rows: StepRows, shape: StepShape, live_rows: int) -> Any:
        ends = rows.lengths.cumsum(dtype=rows.lengths.dtype)
        starts, ends = (
            span[rows.first_sampled :] for span in self._pooler.spans(ends - rows.lengths, ends)
        )
        spans = pad(starts, shape.sequences), pad(ends, shape.sequences, fill=1)
        launcher, inputs = self._launcher, (self._packer.model(rows, shape), *spans)
        pooled, launcher.kv = launcher.run(
            body_key(shape), self._pool, launcher.kv, self._device.upload(inputs), live_rows
        )
        return pooled

    def _pool(
        self, params: Tree, kv: tuple[Tree, ...], inputs: tuple[ModelInputs[Any], Any, Any]
    ) -> tuple[Any, tuple[Tree, ...]]:
        (model_params, pooler_params), (model_inputs, starts, ends) = params, inputs
        hidden, kv = run_model(self._model, model_params, kv, model_inputs)
        return self._pooler(pooler_params, hidden, starts, ends), kv
