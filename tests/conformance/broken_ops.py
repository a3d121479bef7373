"""Broken devices, ops and attentions, each with one mistake that a port is likely to make."""

from dataclasses import replace
from time import monotonic
from types import SimpleNamespace

import torch

from ferrule.backends.portable import ops, optional, sampler
from ferrule.backends.portable.attention import PortableAttention
from ferrule.backends.sdk import map_leaves
from ferrule.backends.sdk_torch import to_numpy
from tests.conformance.faults import Accelerator, HostDevice, SoundBackend, caught_by


@caught_by("ops.memory-readings")
class PeakIsNeverRestarted(Accelerator):
    def memory(self):
        reading = super().memory()
        self.peak = reading.peak
        return reading


@caught_by("ops.out-of-memory")
class VendorErrorIsUnknown(Accelerator):
    def exhausted(self):
        return RuntimeError("ACME_STATUS_NO_SPACE")


@caught_by("ops.download-order")
class DownloadIsPutOff(HostDevice):
    def download(self, tree):
        return SimpleNamespace(wait=lambda: map_leaves(lambda x: to_numpy(x).copy(), tree))


@caught_by("ops.linear")
class LinearTakesWidthForStride(ops.PortableLinear):
    def __call__(self, params, x):
        return super().__call__(params, x.as_strided(x.shape, (x.shape[1], 1)))


@caught_by("ops.rms-norm")
class EpsilonOutsideTheRoot(ops.PortableRMSNorm):
    def __call__(self, weight, x):
        runs = x.unflatten(1, (-1, self.spec.size))
        root = runs.square().mean(-1, keepdim=True).sqrt()
        return (runs / (root + self.spec.eps) * weight).flatten(1)


@caught_by("ops.rope")
class RopeUsesRowNumbers(ops.PortableRope):
    def __call__(self, table, positions, x):
        return super().__call__(table, torch.arange(len(x)), x)


@caught_by("ops.add")
class AddWorksInPlace(ops.PortableAdd):
    def __call__(self, x, y):
        return y.add_(x)


@caught_by("ops.gated-activation")
class EveryGateIsSilu(ops.PortableGatedActivation):
    def __call__(self, gate, up):
        return torch.nn.functional.silu(gate) * up


@caught_by("ops.layer-norm")
class VarianceFromTwoMeans(optional.PortableLayerNorm):
    def __call__(self, weight, bias, x):
        mean = x.mean(1, keepdim=True)
        variance = x.square().mean(1, keepdim=True) - mean.square()
        return (x - mean) * torch.rsqrt(variance + self.spec.eps) * weight + bias


@caught_by("ops.activate")
class OneGeluForBoth(optional.PortableActivate):
    def __init__(self, spec, ops):
        super().__init__(replace(spec, function=spec.function.removesuffix("_tanh")), ops)


@caught_by("ops.experts")
class AlwaysRenormalises(optional.PortableExperts):
    def __init__(self, spec, ops):
        super().__init__(replace(spec, renormalize=True), ops)


@caught_by("ops.packed-attention")
class SequencesSeeOneAnother(optional.PortablePackedAttention):
    def prepare(self, query_starts, shape):
        return super().prepare(query_starts[[0, -1]], shape)


@caught_by("ops.mean-rows")
class SpanEndIsInclusive(optional.PortableMeanRows):
    def __call__(self, x, starts, ends):
        return super().__call__(x, starts, (ends + 1).clamp(max=len(x)))


@caught_by("ops.fill-tokens")
class TokenZeroIsAPlaceholder(sampler.PortableFillTokens):
    def __call__(self, token_ids, last_tokens):
        return torch.where(token_ids > 0, token_ids, last_tokens[(-1 - token_ids).clamp(min=0)])


@caught_by("ops.put-sparse-rows")
class MasksLoseTheSignBit(sampler.PortablePutSparseRows):
    def __call__(self, table, rows):
        masks = None if rows.masks is None else rows.masks & 0x7FFFFFFF
        return super().__call__(table, rows._replace(masks=masks))


@caught_by("ops.greedy")
class StaleBiasIsAdded(sampler.PortableSampler):
    def __call__(self, logits, rows, state):
        return super().__call__(logits, rows._replace(biased=rows.biased * 0 + 1), state)


@caught_by("ops.logprobs")
class TiesCountTowardsTheRank(sampler.PortableLogprobs):
    def __call__(self, logits, targets, top_counts):
        ranks = (logits >= logits.gather(1, targets[:, None].long())).sum(1)
        return super().__call__(logits, targets, top_counts)._replace(ranks=ranks.int())


@caught_by("ops.penalties")
class PromptCountsAsOutput(sampler.PortableSampler):
    def _apply_penalties(self, scores, rows, state):
        return super()._apply_penalties(
            scores, rows, state._replace(history=state.history + 1 & ~1)
        )


@caught_by("ops.noise")
class GlobalGenerator(sampler.PortableSampler):
    def _gumbel_argmax(self, scores, rows):
        keys = torch.randint_like(rows.noise_keys, 2**31 - 1)
        return super()._gumbel_argmax(scores, rows._replace(noise_keys=keys))


@caught_by("ops.filters")
class TopPIgnoresTopK(sampler.PortableSampler):
    def _gumbel_argmax(self, scores, rows):
        weights = (scores / rows.temperature[:, None]).softmax(1)
        kth = weights.sort(1, descending=True).values.gather(1, rows.top_k[:, None].long() - 1)
        left = torch.where(weights >= kth, weights, 0).sum(1)
        top_p = torch.where(rows.top_p < 1, rows.top_p / left, 1).nan_to_num(1).clamp(max=1)
        return super()._gumbel_argmax(scores, rows._replace(top_p=top_p))


@caught_by("attention.causal")
class ScaleIsAssumed(PortableAttention):
    def __init__(self, spec, ops):
        super().__init__(replace(spec, scale=spec.head_size**-0.5), ops)


@caught_by("attention.grouped-heads")
class KvHeadByRemainder(PortableAttention):
    def _attend_tile(self, queries, kv, table, length):
        order = torch.arange(self.spec.num_heads).view(self.spec.group_size, -1).T.flatten()
        return super()._attend_tile(queries[:, order], kv, table, length)[:, order.argsort()]


@caught_by("attention.windows")
class WindowIsOneTooLong(PortableAttention):
    def __init__(self, spec, ops):
        super().__init__(replace(spec, window=spec.window and spec.window + 1), ops)


@caught_by("attention.softcap")
class SoftcapIsClaimedAndIgnored(PortableAttention):
    def __init__(self, spec, ops):
        super().__init__(replace(spec, softcap=None), ops)


@caught_by("attention.chunks")
class PromptsSkipTheCache(PortableAttention):
    def _attend_tile(self, queries, kv, table, length):
        if 1 < len(queries) < length:
            size, start = self.spec.block_size, length - len(queries)
            table, length = table[start // size :], length - start // size * size
        return super()._attend_tile(queries, kv, table, length)


@caught_by("attention.stale-slots")
class MasksByMultiplying(PortableAttention):
    def _attend_tile(self, queries, kv, table, length):
        size = self.spec.block_size
        whole_block = kv[1][table[(length - 1) // size] * size :][:size]
        return super()._attend_tile(queries, kv, table, length) + 0 * whole_block.sum()


@caught_by("attention.padding")
class PaddingWrapsToTheLastSlot(PortableAttention):
    def allocate(self, num_blocks):
        return tuple(cache[:-1] for cache in super().allocate(num_blocks))


@caught_by("attention.block-bytes")
class ValuesAreNotCounted(PortableAttention):
    def bytes_per_block(self):
        return super().bytes_per_block() // 2


@caught_by("ops.device")
class SoundDeviceReportsAFault(HostDevice):
    def fault(self):
        return "no error"


@caught_by("ops.memory-readings")
class OverheadCountsArrays(Accelerator):
    def memory(self):
        reading = super().memory()
        return replace(reading, overhead=reading.total - reading.free)


class LogitsWidenedLate(ops.PortableLinear):
    def __call__(self, params, x):
        if not self.spec.logits:
            return super().__call__(params, x)
        return (ops.linear(x, *params).float(),)


@caught_by("ops.logits")
class LogitsAreRoundedFirst(SoundBackend):
    own_ops = (LogitsWidenedLate,)

    def precision(self):
        return replace(super().precision(), float32_logits=True)


class DeviceWithItsUptime(HostDevice):
    def fingerprint(self):
        return f"up for {monotonic()} s"


@caught_by("ops.self-check")
class FingerprintChanges(SoundBackend):
    device_class, own_ops = DeviceWithItsUptime, (ops.PortableLinear,)

    def self_checks(self):
        return True
