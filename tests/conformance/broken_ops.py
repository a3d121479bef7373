"""Broken devices and ops, each with one mistake that a port is likely to make."""

from dataclasses import replace
from functools import partial
from time import monotonic
from types import SimpleNamespace

import numpy as np
import torch

from ferrule.backends.portable import ops, optional, sampler
from ferrule.backends.sdk import leaves, map_leaves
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


@caught_by("ops.download-order")
class LargeDownloadsArePutOff(HostDevice):
    def download(self, tree):
        copy = partial(super().download, tree)
        is_large = any(array.nbytes > 4096 for array in leaves(tree))
        return SimpleNamespace(wait=lambda: copy().wait()) if is_large else copy()


@caught_by("ops.copies")
class StoreTruncates(HostDevice):
    def store(self, array, dtype):
        if array.dtype == np.float32 and dtype == "bfloat16":
            array = (array.view(np.int32) & -(2**16)).view(np.float32)
        return super().store(array, dtype)


@caught_by("ops.copies")
class StoreGoesThroughFloat16(HostDevice):
    def store(self, array, dtype):
        return (
            super().store(array, "float16").bfloat16()
            if dtype == "bfloat16"
            else super().store(array, dtype)
        )


@caught_by("ops.copies", "full")
class StagingBufferHolds16MiB(HostDevice):
    def upload(self, tree):
        def staged(array):
            copy = array.copy()
            copy.reshape(-1)[2**22 :] = 0
            return copy

        return super().upload(map_leaves(staged, tree))


@caught_by("ops.copies", "full")
class ConversionDropsItsLastChunk(HostDevice):
    def store(self, array, dtype):
        stored, chunk = super().store(array, dtype), 2**24 // array.itemsize
        if array.dtype.name != dtype:
            stored.view(-1)[max(array.size // chunk, 1) * chunk :] = 0
        return stored


@caught_by("ops.copies")
class DownloadsViewARingOfBuffers(HostDevice):
    def download(self, tree):
        def staged(tensor):
            ring = vars(self).setdefault(f"ring {tensor.shape} {tensor.dtype}", [])
            ring.append(ring.pop(0).copy_(tensor) if len(ring) == 8 else tensor.clone())
            return to_numpy(ring[-1])

        arrays = map_leaves(staged, tree)
        return SimpleNamespace(wait=lambda: arrays)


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


@caught_by("ops.multiply")
class FactorForEachRowIsSpreadOverColumns(optional.PortableMultiply):
    def __call__(self, x, y):
        return super().__call__(x, y.T if y.numel() == x.shape[1] == len(y) else y)


@caught_by("ops.take-columns")
class ViewLosesItsOffset(optional.PortableTakeColumns):
    def __call__(self, x):
        shape = len(x), self.spec.stop - self.spec.start
        return x.as_strided(shape, x.stride(), self.spec.start)


@caught_by("ops.packed-radius")
class RadiusIsExclusive(optional.PortablePackedAttention):
    def __init__(self, spec, ops):
        super().__init__(replace(spec, radius=spec.radius and spec.radius - 1), ops)


@caught_by("ops.packed-bias")
class DistanceHasTheWrongSign(optional.PortablePackedAttention):
    def __call__(self, q, k, v, meta, bias=None):
        return super().__call__(q, k, v, meta, None if bias is None else bias.flip(1))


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
    def __call__(self, logits, rows, state):
        in_prompt = state.history & 1
        tokens, state = super().__call__(
            logits, rows, state._replace(history=state.history + in_prompt)
        )
        return tokens, state._replace(history=state.history - in_prompt)


@caught_by("ops.noise")
class GlobalGenerator(sampler.PortableSampler):
    def __call__(self, logits, rows, state):
        keys = torch.randint_like(rows.noise_keys, 2**31 - 1)
        return super().__call__(logits, rows._replace(noise_keys=keys), state)


@caught_by("ops.filters")
class TopPIgnoresTopK(sampler.PortableSampler):
    def __call__(self, logits, rows, state):
        weights = (logits.float() / rows.temperature[:, None]).softmax(1)
        kth = weights.sort(1, descending=True).values.gather(1, rows.top_k[:, None].long() - 1)
        left = torch.where(weights >= kth, weights, 0).sum(1)
        top_p = torch.where(rows.top_p < 1, rows.top_p / left, 1).nan_to_num(1).clamp(max=1)
        return super().__call__(logits, rows._replace(top_p=top_p), state)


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
        outputs = super().__call__(params, x)
        return (outputs[0].to(x.dtype).float(),) if self.spec.logits else outputs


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
