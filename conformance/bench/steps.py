"""Runs a model's steps over stand-in ops, with the runner's own functions, inputs and buckets."""

import logging
from collections.abc import Sequence
from functools import cache, partial
from itertools import product
from typing import Any

import numpy as np

from ferrule.backends.runner.backend import RunnerBackend
from ferrule.backends.runner.input_batch import InputBatch, InputBuilder
from ferrule.backends.runner.layout import layout_of
from ferrule.backends.runner.model_caches import plan_caches
from ferrule.backends.runner.sampling_state import SamplingState
from ferrule.backends.runner.slots import SlotTable
from ferrule.backends.runner.step_functions import (
    BodyInputs,
    BodyState,
    HeadInputs,
    ModelInputs,
    StepFunctions,
    run_model,
)
from ferrule.conformance.bench.timer import Copies, State, Timer
from ferrule.conformance.bench.trace import Trace, TracingOps
from ferrule.conformance.bench.workloads import Workload
from ferrule.core.contract.attention import Attention, AttentionBatch, AttentionParams, pad
from ferrule.core.contract.device import DType, HostArray
from ferrule.core.contract.graphs import StepShape
from ferrule.core.contract.latent import LatentAttention
from ferrule.core.contract.model import Model
from ferrule.core.contract.sampler import LogprobsSpec, SlotState
from ferrule.core.plan import Admission, Row, StateMove, StepPlan
from ferrule.core.sampling import SamplingParams
from ferrule.core.tree import Tree, map_leaves
from ferrule.models.layers.pooler import Pooler
from ferrule.models.loader.dummy import DummyWeights

logger = logging.getLogger(__name__)

_FILL_TOKENS = 512


class _SharedWeights(DummyWeights):
    """Random weights in which all matrices of one shape are one array."""

    def __init__(self, dtype: Any) -> None:
        super().__init__(dtype)
        self._matrix = cache(partial(DummyWeights(dtype).read, "matrix"))

    def read(self, name: str, *shape: int, part: tuple[slice, ...] = ()) -> HostArray:
        return (
            self._matrix(*shape)[part] if len(shape) > 1 else super().read(name, *shape, part=part)
        )


class StepTracer:
    """A model built over `ops`, whose steps it traces."""

    def __init__(
        self, backend: RunnerBackend, model: type[Model[Any]], ops: TracingOps, timer: Timer
    ) -> None:
        self._backend, self._ops, self._timer = backend, ops, timer
        self._spec, self._settings = spec, settings = backend.config.spec, backend.settings
        self._model = model(spec, ops, settings)
        self._groups = plan_caches(self._model, settings, frees_windows=False)
        weights = _SharedWeights(spec.dtype)
        self._params = self._model.load(weights)
        if spec.pooling:
            self._pooler = Pooler(spec.pooling, self._model.hidden_size, ops)
            self._pooler_params = self._pooler.load(weights)
        else:
            logprobs = LogprobsSpec(spec.vocab_size, settings.max_logprobs)
            self._functions = StepFunctions(self._model, self._groups, ops, logprobs)
        self._cache_ops = [op for op, _ in self._groups.meta_users]
        self._rng = np.random.default_rng(0)

    def trace(
        self,
        workloads: Sequence[Workload],
        has_graphs: bool,
        working_set_bytes: int,
        fills_kv: bool,
    ) -> list[Trace]:
        """Traces each workload over one cache for each kind of attention or recurrent layer."""
        buckets = set(self._backend.buckets(self._settings)) if has_graphs else set()
        self._buckets = sorted(b for b in buckets if not (b.decode_only and self._spec.pooling))
        recurrent = [op for op in self._cache_ops if getattr(op, "keeps_state", False)]
        paged = [op for op in self._cache_ops if op not in recurrent]
        self._num_blocks = max(
            *(self._blocks_of(each) * each.sequences for each in workloads),
            *(working_set_bytes // op.bytes_per_block() for op in paged),
            0,
        )
        # A convolution's states are tiny, so the largest kind decides how many there are.
        largest = max((op.bytes_per_block() for op in recurrent), default=working_set_bytes + 1)
        self._num_states = max(
            *(each.sequences for each in workloads), working_set_bytes // largest
        )
        self._caches = {op: State(op.allocate(self._num_blocks)) for op in paged}
        self._caches |= {op: State(op.allocate(self._num_states)) for op in recurrent}
        for op in paged:
            # A fused block with a cache of its own could fill it only by running all its matmuls.
            if fills_kv and getattr(op, "kind", None) in (Attention.kind, LatentAttention.kind):
                logger.info("writing %d KV blocks", self._num_blocks)
                self._fill(op)
        return list(map(self._trace_step, workloads))

    def _trace_step(self, workload: Workload) -> Trace:
        logger.info("tracing %s", workload)
        ops, trace = self._ops, self._ops.begin()
        plan, slots = self._plan(workload, copy=0)
        batch = InputBatch.of(plan)
        step = batch.shape(self._settings.block_size)
        bucket = self._backend.select(self._buckets, step)
        shape, ops.in_graph, ops.live_rows = bucket or step, bucket is not None, step.tokens
        inputs = self._inputs(workload, shape)
        kv = tuple(self._caches[op] for op in self._model.attentions)
        ends = batch.lengths.cumsum(dtype=np.int32)
        if self._spec.pooling:
            hidden, _ = run_model(self._model, self._groups, self._params, kv, inputs)
            starts, ends = self._pooler.spans(ends - batch.lengths, ends)
            spans = pad(starts, shape.sequences), pad(ends, shape.sequences, fill=1)
            ops.live_rows = step.sequences
            self._pooler(self._pooler_params, hidden, *self._store(spans))
            return trace

        table = slots.scratch_slot + 1, self._spec.vocab_size
        last_tokens = self._rng.integers(table[1], size=table[0], dtype=np.int32)
        last_rows = None if shape.decode_only else self._store(pad(ends - 1, shape.sequences))
        body, _ = self._functions.body(
            self._params, BodyState(kv, self._store(last_tokens)), BodyInputs(inputs, last_rows)
        )
        sampling = SamplingState(slots, self._spec.vocab_size)
        sampling.update(plan)
        sampled = sampling.batch(batch.slots, shape.sequences)
        head_inputs = self._store(HeadInputs(sampled.sampling_at(batch.ends), sampled.top_counts))
        zeros = ops.device.zeros
        state: Any = State(
            SlotState(zeros(table[:1], "int32"), zeros(table, "int32"), zeros(table, "float32"))
        )
        ops.live_rows = step.sequences
        self._functions.head(self._params, state, (body.sampled_hidden, head_inputs))
        return trace

    def _inputs(self, workload: Workload, shape: StepShape) -> ModelInputs[Any]:
        """Builds a step's inputs. Each copy of its metadata points at other blocks of the cache."""
        blocks = self._blocks_of(workload) * workload.sequences

        def build(copy: int) -> ModelInputs[HostArray]:
            plan, slots = self._plan(workload, copy)
            builder = InputBuilder(slots, self._model, self._groups, self._settings.block_size)
            return builder.build(InputBatch.of(plan), shape)

        def meta(index: int, copy: int) -> Tree:
            return self._store(build(copy).metas[index])

        groups, metas = self._groups.layout.groups, []
        for index, (_, group) in enumerate(self._groups.meta_users):
            states = self._num_states // workload.sequences
            limit = states if groups[group].is_recurrent else self._num_blocks // blocks
            metas.append(Copies(partial(meta, index), limit=limit, is_input=True))
        inputs: ModelInputs[Any] = self._store(build(0)._replace(metas=()))
        return inputs._replace(metas=tuple(metas))

    def _plan(self, workload: Workload, copy: int) -> tuple[StepPlan, SlotTable]:
        width, length = self._blocks_of(workload), workload.length
        admitted, rows, moves = [], [], []
        for slot in range(workload.sequences):
            index = copy * workload.sequences + slot
            blocks = tuple(range(index * width, (index + 1) * width))
            prompt = tuple(self._rng.integers(self._spec.vocab_size, size=length).tolist())
            admitted.append(Admission(slot, slot, prompt, length, blocks, SamplingParams(), slot))
            rows.append(Row(slot, slot, workload.cached, workload.tokens))
            moves.append(StateMove(slot, index if workload.cached else -1, index, -1, 0))
        if workload.is_decode:
            plan = StepPlan(tuple(admitted), generation=tuple(rows), state_moves=tuple(moves))
        else:
            plan = StepPlan(tuple(admitted), last_chunks=tuple(rows), state_moves=tuple(moves))
        slots = SlotTable(self._settings, self._groups.layout)
        slots.update(plan)
        return plan, slots

    def _fill(self, op: Any) -> None:
        """Writes every block, through the op since the layout is its own.

        In host memory all unwritten pages are one page, which would always be in cache. The
        prompts are as short as the step limits allow, so that attending to them costs little.
        """
        limits, size = self._settings.limits, self._settings.block_size
        tokens = min(_FILL_TOKENS, limits.max_tokens)
        sequences = max(1, min(limits.max_prefills, limits.capacity, tokens // size))
        length = min(tokens // sequences, self._settings.max_model_len)
        length, width = length - length % size or length, max(1, length // size)
        step = StepShape(sequences * length, sequences, width, decode_only=False)
        bucket = self._backend.select(self._buckets, step)
        shape = bucket or step

        def meta(first: int) -> Tree:
            blocks = range(first, min(first + sequences * width, self._num_blocks))
            tables = [list(blocks[start : start + width]) for start in range(0, len(blocks), width)]
            layout = layout_of([(each, 0, min(length, len(each) * size)) for each in tables], size)
            return self._store(op.prepare(AttentionBatch(shape, layout)))

        arguments = self._random_arguments(op, shape.tokens, length)
        kind: Any = Attention if op.kind == Attention.kind else LatentAttention
        attention = self._ops.untraced(kind, op.spec)
        metas = list(map(meta, range(0, self._num_blocks, sequences * width)))
        launch = self._timer.launcher(
            lambda fixed, kv, meta: attention(*fixed, kv, meta),
            self._caches[op],
            [(arguments, each) for each in metas],
            step.tokens,
            in_graph=bucket is not None and self._ops.can_capture(attention),
        )
        for _ in metas:
            self._ops.device.download(launch()).wait()

    def _random_arguments(self, op: Any, tokens: int, length: int) -> tuple[Tree, ...]:
        """Returns what an attention takes before its cache, for prompts of `length` tokens."""
        spec, dtype = op.spec, self._ops.precision.activations

        def normal(dtype: DType, *sizes: int) -> Any:
            return self._ops.device.store(self._rng.standard_normal(sizes, np.float32), dtype)

        if op.kind == LatentAttention.kind:
            sizes = product((spec.num_heads, 1), (spec.latent_size, spec.rope_size))
            return tuple(normal(dtype, tokens, heads * size) for heads, size in sizes)
        norm = None if spec.qk_norm_eps is None else normal("float32", spec.head_size)
        sinks = normal("float32", spec.num_heads) if spec.sinks else None
        params = AttentionParams(normal("float32", length, spec.head_size), norm, norm, sinks)
        heads = spec.num_heads, spec.num_kv_heads, spec.num_kv_heads
        return params, *(normal(dtype, tokens, each * spec.head_size) for each in heads)

    def _blocks_of(self, workload: Workload) -> int:
        return -(-workload.length // self._settings.block_size)

    def _store(self, tree: Tree) -> Tree:
        """Copies inputs to the device for good, whereas an upload lasts only until the next."""
        store = self._ops.device.store
        return map_leaves(
            lambda array: store(array, "int32" if array.dtype.kind == "i" else "float32"), tree
        )
