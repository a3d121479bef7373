"""Broken recurrent ops, each with one mistake that a kernel is likely to make."""

from dataclasses import replace

import numpy as np
import torch

from ferrule.backends.portable.recurrent import PortableLinearAttention, PortableShortConv
from tests.conformance.broken_layers import caught_in
from tests.conformance.faults import SoundBackend, caught_by


def with_layout(batch, **columns):
    return replace(batch, layout=batch.layout._replace(**columns))


@caught_by("ops.short-conv")
class TapsAreReversed(PortableShortConv):
    def __call__(self, params, *arguments):
        return super().__call__(params._replace(weight=params.weight.flip(0)), *arguments)


@caught_by("ops.short-conv")
class ShortChunkLosesOlderInputs(PortableShortConv):
    def prepare(self, batch):
        meta = super().prepare(batch)
        kept = len(meta.kept) // 2  # the rows of the states come first, and that of zeros last
        is_lost = (meta.kept < kept) & (not batch.shape.decode_only)
        return meta._replace(kept=np.where(is_lost, kept + batch.shape.tokens, meta.kept))


@caught_by("ops.short-conv")
class PaddingWritesTheLastBlock(PortableShortConv):
    def allocate(self, num_blocks):
        return super().allocate(num_blocks - 1)


@caught_by("ops.short-conv")
class NewSequenceClearsByAProduct(PortableShortConv):
    def __call__(self, params, x, state, meta):
        sources, targets = meta.sources, meta.written[: len(meta.sources)]
        state[targets[sources < 0]] *= 0
        meta = meta._replace(sources=sources.where(sources >= 0, targets))
        return super().__call__(params, x, state, meta)


@caught_by("ops.linear-attention")
class StateIsUpdatedInPlace(PortableLinearAttention):
    def prepare(self, batch):
        sources, targets = batch.layout.sources, batch.layout.targets
        return super().prepare(with_layout(batch, sources=np.where(sources < 0, sources, targets)))


@caught_by("ops.linear-attention")
class SnapshotIsTakenAtTheEnd(PortableLinearAttention):
    def prepare(self, batch):
        lengths = np.diff(batch.layout.query_starts) * (batch.layout.snapshots >= 0)
        return super().prepare(with_layout(batch, snapshot_lengths=lengths))


@caught_by("ops.linear-attention")
class DecodeLeavesNoSnapshot(PortableLinearAttention):
    def prepare(self, batch):
        if batch.shape.decode_only:
            batch = with_layout(batch, snapshots=np.full_like(batch.layout.snapshots, -1))
        return super().prepare(batch)


@caught_by("ops.linear-attention")
class KernelForRealHeadsIgnoresSources(StateIsUpdatedInPlace):
    @classmethod
    def why_unsupported(cls, spec, ops):
        return None if spec.key_size == 128 else "keys of 128 only"


@caught_by("ops.linear-attention")
class StateIsBfloat16(PortableLinearAttention):
    def _read(self, state, sources):
        return super()._read(state, sources).bfloat16().float()


@caught_by("ops.linear-attention")
class DtLimitsAreIgnored(PortableLinearAttention):
    def __init__(self, spec, ops):
        super().__init__(replace(spec, dt_limits=(0, torch.inf)), ops)


@caught_by("ops.linear-attention")
class TriangleIsInvertedBySquaring(PortableLinearAttention):
    def _invert(self, lower):
        power, inverse = -lower, torch.eye(lower.shape[-1])
        for _ in range(lower.shape[-1].bit_length()):
            power, inverse = power @ power, inverse + inverse @ power
        return inverse


@caught_by("ops.linear-attention")
class SoftplusOverflows(PortableLinearAttention):
    def _terms(self, params, qkv, a, b):
        return super()._terms(params, qkv, a.exp().log(), b)


@caught_by("ops.linear-attention")
class NextRowIsMaskedByAProduct(PortableLinearAttention):
    def _terms(self, params, qkv, a, b):
        return super()._terms(params, qkv + 0 * qkv.roll(-1, 0), a, b)


class ClaimsInvariance(SoundBackend):
    def capabilities(self):
        return replace(super().capabilities(), batch_invariant=True)


@caught_in(ClaimsInvariance, "ops.batch-invariance")
class ChunksStartWhereTheStepDoes(PortableLinearAttention):
    pass
