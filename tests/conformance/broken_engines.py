"""Broken graphs, backends and executors, each with one mistake that no single op shows."""

from dataclasses import replace
from types import SimpleNamespace

import torch

from ferrule.backends.portable import ops
from ferrule.backends.portable.sampler import PortableLogprobs
from ferrule.backends.sdk import Capabilities, StepShape, decode_buckets, leaves, map_leaves
from tests.conformance.faults import (
    HostDevice,
    SoundBackend,
    StaticCapturer,
    StaticGraph,
    WholeExecutor,
    caught_by,
)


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
