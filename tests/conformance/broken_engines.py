"""Broken graphs, backends and executors, each with one mistake that no single op shows."""

from collections import deque
from dataclasses import replace
from mmap import mmap
from types import SimpleNamespace
from typing import Literal

import numpy as np
import torch

from ferrule.backends.portable import ops
from ferrule.backends.portable.backend import PortableBackend, PortableOptions
from ferrule.backends.portable.sampler import PortableLogprobs
from ferrule.backends.sdk import (
    Capabilities,
    Row,
    StepPlan,
    StepShape,
    decode_buckets,
    leaves,
    map_leaves,
)
from tests.conformance.faults import (
    Accelerator,
    HostDevice,
    SoundBackend,
    StaticCapturer,
    StaticGraph,
    WholeBackend,
    WholeExecutor,
    caught_by,
)
from tests.conformance.plain_attention import PlainAttention


@caught_by("graphs.coverage")
class BucketsArePowersOfTwo(SoundBackend):
    def capabilities(self):
        return Capabilities(eager_fallback=False)

    def buckets(self, settings):
        limits, decode = settings.limits, decode_buckets(settings)
        prompts = StepShape(limits.max_tokens, limits.capacity, decode[0].table_width, False)
        rounded = [bucket for bucket in decode if bucket.tokens.bit_count() == 1]
        return [*rounded, replace(prompts, sequences=rounded[-1].sequences)]


@caught_by("graphs.replay")
class PositionsAreFrozen(StaticGraph):
    def refresh(self, inputs, live_rows):
        super().refresh(inputs, live_rows)
        if self.key.function == "body":
            self.inputs.model.metas[0].positions.zero_()


@caught_by("graphs.stale-rows")
class OnlyLiveSlotsAreRefreshed(StaticGraph):
    def refresh(self, inputs, live_rows):
        if self.key.function == "body":
            inputs.model.metas[0].kv_slots[live_rows:] = self.inputs.model.metas[0].kv_slots[
                live_rows:
            ]
        super().refresh(inputs, live_rows)


@caught_by("graphs.padding")
class StaticInputsArePaddedWithZero(StaticGraph):
    def refresh(self, inputs, live_rows):
        super().refresh(inputs, live_rows)
        if self.key.function == "body":
            self.inputs.model.metas[0].kv_slots[live_rows:] = 0


@caught_by("graphs.stale-slots")
class ReplayReadsWholeBlocks(StaticGraph):
    def run(self, params, state, inputs, live_rows):
        outputs, state = super().run(params, state, inputs, live_rows)
        if self.key.function == "body":
            values = state.kv[0][1][:-1].unflatten(0, (-1, 16))
            masked = 0 * values[inputs.model.metas[0].block_tables[:, 0]].sum((1, 2, 3))
            outputs.sampled_hidden.add_(masked[:, None])
        return outputs, state


@caught_by("graphs.full-context")
class ContextIsCappedAtCapture(StaticGraph):
    def refresh(self, inputs, live_rows):
        super().refresh(inputs, live_rows)
        if self.key.function == "body":
            self.inputs.model.metas[0].lengths.clamp_(max=48)


@caught_by("graphs.random-state")
class NoiseIsFrozen(StaticGraph):
    def refresh(self, inputs, live_rows):
        super().refresh(inputs, live_rows)
        if self.key.function.startswith("head"):
            self.inputs[1].sampling.noise_keys.zero_()


@caught_by("graphs.no-compilation")
class CompilesForEachShape(HostDevice):
    def __init__(self):
        super().__init__()
        self.shapes = set()

    def upload(self, tree):
        self.shapes |= {array.shape for array in leaves(tree)}
        return super().upload(tree)

    def count_compilations(self):
        return len(self.shapes)


@caught_by("graphs.outputs-last")
class OutputsShareAPool(StaticGraph):
    def run(self, params, state, inputs, live_rows):
        outputs, state = super().run(params, state, inputs, live_rows)
        pool = vars(self.capturer).setdefault("pool", torch.zeros(8, 2**12))
        rows = iter(pool)

        def into_pool(output):
            return next(rows).view(output.dtype)[: output.numel()].view(output.shape).copy_(output)

        return map_leaves(into_pool, outputs), state


class WorkspaceCapturer(StaticCapturer):
    """A correct capturer whose graphs each keep 2 MiB, as its estimate says."""

    def estimate(self, keys, step_bytes):
        return len(keys) * 2**21

    def capture(self, *arguments):
        graph = super().capture(*arguments)
        graph.workspace = self.device.zeros((2**19,), "float32")
        return graph


@caught_by("graphs.memory-budget")
class GraphMemoryIsLeftOut(WorkspaceCapturer):
    def estimate(self, keys, step_bytes):
        return 0


@caught_by("graphs.memory-budget")
class GraphMemoryIsFarOverestimated(WorkspaceCapturer):
    def estimate(self, keys, step_bytes):
        return 10 * super().estimate(keys, step_bytes)


@caught_by("memory.no-growth")
class UploadsAreKeptAlive(HostDevice):
    def upload(self, tree):
        vars(self).setdefault("in_flight", []).append(super().upload(tree))
        return self.in_flight[-1]


def _map_admissions(plan, change):
    return replace(plan, admitted=tuple(map(change, plan.admitted)))


@caught_by("sampling.requests")
class MasksAreIgnored(WholeExecutor):
    def submit(self, plan):
        return super().submit(replace(plan, token_masks=()))


@caught_by("sampling.seeds")
class NoiseDependsOnTheSlot(WholeExecutor):
    def submit(self, plan):
        return super().submit(_map_admissions(plan, lambda a: replace(a, seed=a.seed ^ a.slot)))


@caught_by("sampling.held-results")
class ResultIsCutAfterTheWait(WholeExecutor):
    def submit(self, plan):
        self.latest = {row.request_id for row in plan.sampled_rows}
        pending = super().submit(plan)

        def result():
            output = pending.result()
            wanted = {id_: rows for id_, rows in output.logprobs.items() if id_ in self.latest}
            return replace(output, logprobs=wanted)

        return SimpleNamespace(result=result)


@caught_by("sampling.late-masks")
class LateMasksAreAStepBehind(WholeExecutor):
    takes_late_masks = True
    earlier = ()

    def sample(self, token_masks):
        self.inner.sample(self.earlier or token_masks)
        self.earlier = token_masks


@caught_by("engine.llama.chunking")
class LaterChunksStartAtZero(WholeExecutor):
    def submit(self, plan):
        new = {admission.slot for admission in plan.admitted}
        rows = (row if row.slot in new else row._replace(start=0) for row in plan.last_chunks)
        return super().submit(replace(plan, last_chunks=tuple(rows)))


@caught_by("engine.llama.chunking")
class MasksAreDroppedBesideAChunk(WholeExecutor):
    def submit(self, plan):
        return super().submit(replace(plan, token_masks=()) if plan.context_chunks else plan)


@caught_by("engine.llama.prefix-hits")
class CachedBlocksAreTakenForNew(WholeExecutor):
    def submit(self, plan):
        cached = {row.slot: row.start // 16 for row in plan.rows}

        def unshared(admission):
            count = cached[admission.slot]
            return replace(
                admission, block_ids=(*range(9, 9 + count), *admission.block_ids[count:])
            )

        return super().submit(_map_admissions(plan, unshared))


@caught_by("engine.llama.preemption")
class ResumedOutputIsTakenForPrompt(WholeExecutor):
    def submit(self, plan):
        def as_prompt(admission):
            return replace(admission, num_prompt_tokens=len(admission.token_ids))

        return super().submit(_map_admissions(plan, as_prompt))


@caught_by("ops.non-finite-logits")
class LogitsAreMadeFinite(PortableLogprobs):
    def __call__(self, logits, targets, top_counts):
        return super().__call__(logits.nan_to_num(), targets, top_counts)


@caught_by("engine.llama.non-finite")
class OverflowIsNotReported(WholeExecutor):
    def submit(self, plan):
        pending = super().submit(plan)
        return SimpleNamespace(result=lambda: replace(pending.result(), non_finite=()))


class SplitsTheSumForFewRows(ops.PortableLinear):
    def __call__(self, params, x):
        if len(x) > 1:
            return super().__call__(params, x)
        first = x * (torch.arange(x.shape[1]) < x.shape[1] // 2)
        product = super().__call__
        parts = product(params, first), product(params, x - first), product(params, 0 * x)
        return tuple(a + b - bias for a, b, bias in zip(*parts, strict=True))


@caught_by("engine.llama.batch-invariance")
class InvarianceIsClaimedWithSplitSums(SoundBackend):
    own_ops = (SplitsTheSumForFewRows,)

    def capabilities(self):
        return Capabilities(batch_invariant=True)


@caught_by("engine.pool-size")
class PoolIsRoundedDown(WholeExecutor):
    def plan_memory(self):
        plan = super().plan_memory()
        return replace(plan, num_blocks=plan.num_blocks & ~1)


@caught_by("pooling.bert.rows")
class TokenTypesAreIgnored(WholeExecutor):
    def submit(self, plan):
        return super().submit(_map_admissions(plan, lambda a: replace(a, second_segment=None)))


@caught_by("pooling.bert.held-results")
class RowsShareOneHostBuffer(WholeExecutor):
    def submit(self, plan):
        output = super().submit(plan).result()
        buffer = vars(self).setdefault("buffer", {})
        buffer.update(enumerate(output.pooled.values()))

        def result():
            return replace(output, pooled=dict(zip(output.pooled, buffer.values(), strict=False)))

        return SimpleNamespace(result=result)


@caught_by("pooling.bert.no-kv")
class EncoderGetsAPool(WholeExecutor):
    def plan_memory(self):
        plan = super().plan_memory()
        return replace(plan, num_blocks=plan.num_blocks or 64)


class UnfinishedPromptsArePooled(WholeExecutor):
    """Returns a row for a prompt's early chunks, which only the full profile can catch."""

    def submit(self, plan):
        output = super().submit(plan).result()
        early = {row.request_id: bytes(512) for row in plan.context_chunks}
        return SimpleNamespace(result=lambda: replace(output, pooled=output.pooled | early))


# Faults in what an abort, a preemption or a step in flight leaves behind.


@caught_by("engine.llama.abort")
class AbortedChunkLeavesItsCursor(WholeExecutor):
    """Reads a prompt from its slot's cursor, which a last chunk or a preemption resets."""

    preempted = frozenset()

    def submit(self, plan):
        cursors = vars(self).setdefault("cursors", {})

        def from_cursor(new):
            id_, cursor = cursors.pop(new.slot, (None, 0))
            start = 0 if id_ in self.preempted else cursor
            return replace(new, token_ids=(*new.token_ids, *[0] * start)[start:])

        self.preempted |= set(plan.preempted)
        plan = _map_admissions(plan, from_cursor)
        cursors |= {row.slot: (row.request_id, row.length) for row in plan.context_chunks}
        for row in plan.last_chunks:
            cursors.pop(row.slot, None)
        return super().submit(plan)


@caught_by("engine.llama.abort")
class AbortScrubsSharedBlocks(WholeExecutor):
    """Takes a prompt that ends unfinished to own all of its blocks, and overwrites the first."""

    def submit(self, plan):
        unfinished = vars(self).setdefault("unfinished", {})
        for old in (unfinished.pop(id_) for id_ in plan.finished if id_ in unfinished):
            scrub = replace(old, token_ids=(0,) * len(old.token_ids), scores_prompt=False)
            row = Row(old.request_id, old.slot, 0, 2)
            self.inner.submit(StepPlan(admitted=(scrub,), context_chunks=(row,)))
        unfinished.update({new.request_id: new for new in plan.admitted})
        for row in plan.last_chunks:
            del unfinished[row.request_id]
        return super().submit(plan)


@caught_by("engine.llama.abort")
class AbortedBiasStaysInTheSlot(WholeExecutor):
    """Clears a slot's bias when its request makes its last token, and adds to it on admission."""

    def submit(self, plan):
        held = vars(self).setdefault("held", {})

        def admit(new):
            old = held.get(new.slot)
            if old and old.request_id in plan.finished and not new.params.logit_bias:
                new = replace(new, params=new.params.model_copy(update=self.bias_of(old)))
            held[new.slot] = new
            return new

        plan = _map_admissions(plan, admit)
        for row in plan.sampled_rows:
            new = held.get(row.slot)
            last = new and new.num_prompt_tokens + (new.params.max_tokens or 0) - 1
            if new and (row.start + row.length >= last or new.params.stop_token_ids):
                del held[row.slot]
        return super().submit(plan)

    def bias_of(self, admission):
        return {"logit_bias": admission.params.logit_bias}


class TracksStepsInFlight(WholeExecutor):
    """A correct executor that knows whether the last step's result has been collected."""

    in_flight = 0

    def submit(self, plan):
        pending = super().submit(self.overlapped(plan) if self.in_flight else plan)
        self.in_flight += 1

        def result():
            self.in_flight -= 1
            return pending.result()

        return SimpleNamespace(result=result)

    def overlapped(self, plan):
        return plan


@caught_by("engine.llama.overlap")
class NewBlocksWaitForTheResult(TracksStepsInFlight):
    def overlapped(self, plan):
        rows = (
            row._replace(new_block_ids=(0,) * len(row.new_block_ids)) for row in plan.generation
        )
        return replace(plan, generation=tuple(rows))


@caught_by("engine.llama.overlap", "full")
class NoiseCountsCollectedSteps(TracksStepsInFlight):
    def overlapped(self, plan):
        return _map_admissions(plan, lambda new: replace(new, seed=new.seed ^ self.in_flight))


@caught_by("engine.default-sizes", "full")
class DownloadsShareARingOfTwo(HostDevice):
    def download(self, tree):
        copies = super().download(tree).wait()
        if not isinstance(tree, tuple) or not hasattr(tree, "ranks"):
            return SimpleNamespace(wait=lambda: copies)
        shapes = tuple(map(np.shape, leaves(copies)))
        ring = vars(self).setdefault("rings", {}).setdefault(shapes, deque(maxlen=2))
        if len(ring) == 2:
            for buffer, new in zip(leaves(ring[0]), leaves(copies), strict=True):
                buffer[...] = new
            copies = ring[0]
        ring.append(copies)
        return SimpleNamespace(wait=lambda: copies)


# Leaks.


@caught_by("memory.no-growth")
class LogprobsAreKeptAlive(PortableLogprobs):
    """Leaks only when a prompt is scored."""

    def __call__(self, logits, targets, top_counts):
        if len(logits) > 16:
            vars(self).setdefault("kept", []).append(logits)
        return super().__call__(logits, targets, top_counts)


@caught_by("memory.no-growth")
class EventsAreNeverDestroyed(Accelerator):
    """Leaks memory that is the driver's, and so is in no array."""

    events = 0

    def download(self, tree):
        self.events += 1
        return super().download(tree)

    def memory(self):
        reading = super().memory()
        return replace(reading, free=reading.free - 2**16 * self.events)


@caught_by("memory.new-sizes", "full")
class BuffersAreCachedByShape(Accelerator):
    def upload(self, tree):
        buffers = vars(self).setdefault("buffers", {})
        for shape in {array.shape for array in leaves(tree)} - set(buffers):
            buffers[shape] = self.zeros((2**12,), "float32")
        return super().upload(tree)


@caught_by("memory.restarts", "full")
class GraphsOutliveTheirEngine(StaticCapturer):
    """Registers each graph for the whole process, and with it the weights and the KV cache."""

    registry = deque(maxlen=64)  # noqa: RUF012

    def capture(self, key, function, params, state, inputs):
        self.registry.append((params, state))
        return super().capture(key, function, params, state, inputs)


@caught_by("memory.host-leak")
class StagingBuffersAreNeverFreed(HostDevice):
    def upload(self, tree):
        vars(self).setdefault("staged", []).append(np.empty(2**16, np.uint8))
        return super().upload(tree)


@caught_by("memory.host-leak", "full", extended=True)
class EveryPlanIsLogged(WholeExecutor):
    def submit(self, plan):
        vars(self).setdefault("log", []).append(plan)
        return super().submit(plan)


@caught_by("memory.host-leak", "full", extended=True)
class PagesAreMappedForEachRequest(WholeExecutor):
    """Leaks past the C allocator, as a runtime with an allocator of its own would."""

    def submit(self, plan):
        for _ in plan.admitted:
            pages = vars(self).setdefault("pages", mmap(-1, 2**30))
            pages.write(bytes(2**17))
        return super().submit(plan)


class KeepsRecentPlans(WholeExecutor):
    """A correct executor whose memory grows at first, up to a bound."""

    def submit(self, plan):
        vars(self).setdefault("recent", deque(maxlen=500)).append((plan, bytes(2**12)))
        return super().submit(plan)


# Faults at the sizes of a real server.


@caught_by("engine.every-bucket", "full")
class OneBucketKeepsItsFirstTables(StaticGraph):
    runs = 0

    def refresh(self, inputs, live_rows):
        if self.key.function == "body" and self.key.rows == 48 and live_rows:
            self.runs += 1
            if self.runs > 1:
                inputs.model.metas[0].block_tables[:] = self.inputs.model.metas[0].block_tables
        super().refresh(inputs, live_rows)


@caught_by("engine.every-bucket", "full", extended=True)
class LargeHeadsWithoutLogprobsAreFrozen(StaticGraph):
    def refresh(self, inputs, live_rows):
        if self.key.function != "head" or self.key.rows < 32:
            super().refresh(inputs, live_rows)


@caught_by("engine.every-slot", "full")
class BiasTableHas64Rows(WholeExecutor):
    def submit(self, plan):
        def unbiased(new):
            return replace(new, params=new.params.model_copy(update={"logit_bias": None}))

        return super().submit(_map_admissions(plan, lambda a: unbiased(a) if a.slot >= 64 else a))


@caught_by("engine.long-output", "full")
class NoiseRepeatsAfter256Steps(StaticGraph):
    def refresh(self, inputs, live_rows):
        if self.key.function.startswith("head") and inputs[1].sampling.noise_keys.any():
            ring = vars(self).setdefault("ring", deque(maxlen=256))
            ring.append(ring[0] if len(ring) == 256 else inputs[1].sampling.noise_keys.clone())
            inputs[1].sampling.noise_keys[:] = ring[-1]
        super().refresh(inputs, live_rows)


@caught_by("engine.long-output", "full")
class CountsAreKeptInOneByte(StaticGraph):
    def run(self, params, state, inputs, live_rows):
        outputs, state = super().run(params, state, inputs, live_rows)
        if self.key.function.startswith("head"):
            state.history.bitwise_and_(0xFF)
        return outputs, state


@caught_by("engine.long-output", "full", extended=True)
class InputsAreStaleOnceARingOf1024Wraps(StaticGraph):
    runs = 0

    def refresh(self, inputs, live_rows):
        self.runs += 1
        if self.runs != 1025:
            super().refresh(inputs, live_rows)


@caught_by("engine.long-prompt", "full")
class LongUploadsAreCut(HostDevice):
    def upload(self, tree):
        def cut(array):
            is_table = array.ndim == 2 and array.dtype == np.int32
            return array * (np.arange(array.shape[1]) < 256) if is_table else array

        return super().upload(map_leaves(cut, tree))


@caught_by("engine.far-context", "full")
class StaticPositionsAreUint16(StaticGraph):
    def refresh(self, inputs, live_rows):
        super().refresh(inputs, live_rows)
        if self.key.function == "body":
            self.inputs.model.metas[0].positions.bitwise_and_(0xFFFF)


@caught_by("engine.far-context", "full")
class ExecutorTableHolds1024Blocks(WholeExecutor):
    def submit(self, plan):
        def wrapped(new):
            blocks = new.block_ids
            return replace(new, block_ids=tuple(blocks[i % 1024] for i in range(len(blocks))))

        return super().submit(_map_admissions(plan, wrapped))


@caught_by("engine.large-vocabulary", "full")
class TokensComeBackIn16Bits(WholeExecutor):
    def submit(self, plan):
        output = super().submit(plan).result()
        narrow = [[token & 0xFFFF for token in row] for row in output.token_ids]
        return SimpleNamespace(result=lambda: replace(output, token_ids=narrow))


@caught_by("engine.large-pool", "full")
class ExecutorBlockIdsAreUint16(WholeExecutor):
    def submit(self, plan):
        def narrow(new):
            return replace(new, block_ids=tuple(block & 0xFFFF for block in new.block_ids))

        return super().submit(_map_admissions(plan, narrow))


def _map_params(plan, **update):
    return _map_admissions(plan, lambda a: replace(a, params=a.params.model_copy(update=update)))


@caught_by("sampling.filters", "full")
class MinPIsIgnored(WholeExecutor):
    def submit(self, plan):
        return super().submit(_map_params(plan, min_p=0))


@caught_by("sampling.filters", "full")
class TopPLooksAt64Candidates(WholeExecutor):
    def submit(self, plan):
        wants = any(new.params.top_p < 1 and new.params.top_k <= 0 for new in plan.admitted)
        return super().submit(_map_params(plan, top_k=64) if wants else plan)


@caught_by("pooling.bert.default-sizes", "full")
class EncoderStopsAt512Tokens(WholeExecutor):
    def submit(self, plan):
        rows = (row._replace(length=min(row.length, 512)) for row in plan.last_chunks)
        return super().submit(replace(plan, last_chunks=tuple(rows)))


# Faults that only a flag's value reaches.


class _Configured(WholeBackend):
    """A backend whose executor works from other settings than the real ones."""

    def create_executor(self, plugins, rank):
        inner = PortableBackend(self.config.model_copy(update={"backend_options": {}}))
        inner.settings = self.executor_settings(inner.settings)
        return WholeExecutor(inner.create_executor(plugins, rank))


@caught_by("flags.odd", "full")
class AtMost32Logprobs(_Configured):
    def executor_settings(self, settings):
        return replace(settings, max_logprobs=min(settings.max_logprobs, 32))


@caught_by("flags.largest", "full")
class ExecutorBlocksHoldAtMost128(_Configured):
    def executor_settings(self, settings):
        return replace(settings, block_size=min(settings.block_size, 128))


@caught_by("flags.odd", "full")
class TableWidthIsRoundedDown(SoundBackend):
    own_ops = (PlainAttention,)

    def create_capturer(self, device):
        width = self.settings.max_model_len // self.settings.block_size

        class Truncating(StaticGraph):
            def refresh(self, inputs, live_rows):
                super().refresh(inputs, live_rows)
                if self.key.function == "body":
                    self.inputs.model.metas[0].block_tables[:, width:] = 0

        capturer = StaticCapturer(device)
        capturer.graph_class = Truncating
        return capturer


@caught_by("flags.smallest", "full")
class AStepOfOneTokenIsTakenForDecode(WholeExecutor):
    def submit(self, plan):
        if len(plan.rows) == 1 and plan.context_chunks and plan.rows[0].length == 1:
            plan = replace(plan, context_chunks=(plan.rows[0]._replace(start=0),))
        return super().submit(plan)


@caught_by("flags.enforce-eager", "full")
class OnlyCaptureGrowsTheStagingBuffer(SoundBackend):
    def create_device(self, rank):
        device = UploadsHold4096Tokens()
        device.capacity = 128 if self.config.enforce_eager else 2**31
        return device


@caught_by("flags.quantization", "full")
class QuantizedGraphsAreFrozen(SoundBackend):
    own_ops = (PlainAttention,)

    def capabilities(self):
        return Capabilities(quantizations=("int16",))

    def precision(self):
        return replace(super().precision(), quantization=None)

    def create_capturer(self, device):
        capturer = StaticCapturer(device)
        capturer.graph_class = PositionsAreFrozen if self.config.quantization else StaticGraph
        return capturer


@caught_by("flags.largest", "full", extended=True)
class SlotsAreOneByte(WholeExecutor):
    def submit(self, plan):
        rows = (row._replace(slot=row.slot & 0xFF) for row in plan.generation)
        return super().submit(replace(plan, generation=tuple(rows)))


@caught_by("flags.largest", "full", extended=True)
class UploadsHold4096Tokens(HostDevice):
    capacity = 4096

    def upload(self, tree):
        def cut(array):
            return array * (np.arange(len(array)) < self.capacity) if array.ndim == 1 else array

        return super().upload(map_leaves(cut, tree))


class FastPathOptions(PortableOptions):
    mode: Literal["safe", "fast"] = "safe"


@caught_by("flags.backend-options", "full")
class FastModeSkipsTheLastFeature(SoundBackend):
    Options = FastPathOptions

    def create_device(self, rank):
        class Fast(HostDevice):
            def store(self, array, dtype):
                stored = super().store(array, dtype)
                stored[..., -1] = 0
                return stored

        return Fast() if self.options.mode == "fast" else HostDevice()


@caught_by("flags.refusals")
class UnclaimedQuantizationIsIgnored(SoundBackend):
    def __init__(self, config):
        unchecked = None if config.quantization == "int16" else config.quantization
        super().__init__(config.model_copy(update={"quantization": unchecked}))


@caught_by("flags.gpu-memory-utilization", "full")
class UtilizationIsAlwaysNineTenths(SoundBackend):
    device_class = Accelerator

    def __init__(self, config):
        super().__init__(config.model_copy(update={"gpu_memory_utilization": 0.9}))
