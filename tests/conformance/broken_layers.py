"""Broken layer ops whose mistake shows only at some sizes, on some values or after another call."""

from dataclasses import replace

import numpy as np
import torch
from torch.nn import functional

from ferrule.backends.portable import ops, optional
from ferrule.backends.sdk import (
    MLP,
    AddLayerNorm,
    AddRMSNorm,
    GatedMLP,
    Linear,
    LinearSpec,
    Precision,
    StepLimits,
)
from ferrule.backends.sdk_torch import to_tensor
from tests.conformance.faults import Accelerator, SoundBackend, caught_by


def truncated(x, dtype):
    """Converts float32 to bfloat16 by dropping bits, as a bare shift does."""
    is_cut = dtype == torch.bfloat16
    return ((x.float().view(torch.int32) & -(2**16)).view(torch.float32) if is_cut else x).to(dtype)


def caught_in(base, check, profile="small"):
    """Registers an op as a fault that shows only on a backend like `base`."""
    return lambda op: caught_by(check, profile)(type(op.__name__, (base,), {"own_ops": (op,)}))


class InBfloat16(SoundBackend):
    def capabilities(self):
        return replace(super().capabilities(), dtypes=("bfloat16",))

    def precision(self):
        return Precision("bfloat16", "bfloat16", "bfloat16")


def without_last_row(out):
    return torch.cat([out[:-1], torch.zeros_like(out[-1:])])


class PlainLinear(Linear):
    """A sound `Linear` as a vendor would write it. Faults override `multiply` or `convert`."""

    def pack(self, weights, biases=()):
        weight = np.concatenate([self.convert(part.astype(np.float32)) for part in weights])
        bias = np.concatenate([part.astype(np.float32) for part in biases or [0 * weight[:, 0]]])
        return self.device.store(weight, "float32"), self.device.store(bias, "float32")

    def convert(self, weight):
        return weight

    def multiply(self, x, weight):
        return x.float() @ weight.T

    def __call__(self, params, x):
        out = self.multiply(x, params[0]) + params[1]
        is_wide = self.spec.logits and self.precision.float32_logits
        return (out if is_wide else self.narrow(out, x.dtype)).split(self.spec.out_features, 1)

    def narrow(self, out, dtype):
        return out.to(dtype)


@caught_by("ops.linear")
class Float32GoesThroughTF32(PlainLinear):
    def multiply(self, x, weight):
        return super().multiply(x.half() if x.abs().max() < 6e4 else x, weight)


@caught_by("ops.linear")
class SplitKDropsItsRemainder(PlainLinear):
    def multiply(self, x, weight):
        depth = x.shape[1] - x.shape[1] % 512 * (len(x) <= 8 and x.shape[1] > 4096)
        return super().multiply(x[:, :depth], weight[:, :depth])


@caught_in(InBfloat16, "ops.linear")
class ProductsAreTruncated(PlainLinear):
    def narrow(self, out, dtype):
        return truncated(out, dtype)


@caught_by("ops.linear")
class PackKeepsTheBiasInTheOp(PlainLinear):
    def pack(self, weights, biases=()):
        weight, self.bias = super().pack(weights, biases)
        return weight

    def __call__(self, params, x):
        return super().__call__((params, self.bias), x)


@caught_in(InBfloat16, "ops.linear", "full")
class AlignedKernelFor33To64RowsLosesOne(PlainLinear):
    @classmethod
    def why_unsupported(cls, spec, ops):
        is_aligned = not any(size % 128 for size in (spec.in_features, *spec.out_features))
        return None if is_aligned and ops.precision.activations == "bfloat16" else "not aligned"

    def multiply(self, x, weight):
        out = super().multiply(x, weight)
        return without_last_row(out) if 32 < len(x) < 64 else out


@caught_by("ops.linear", "full")
class WeightsArePackedThroughFloat16(PlainLinear):
    def convert(self, weight):
        return np.where(abs(weight).max() < 2**-24, 0, weight)


@caught_by("ops.linear", "full", extended=True)
class PartialSumsAreFloat16(PlainLinear):
    def multiply(self, x, weight):
        if x.dtype != torch.float16:
            return super().multiply(x, weight)
        tiles = zip(x.split(128, 1), weight.split(128, 1), strict=True)
        return sum(PlainLinear.multiply(self, *tile).half() for tile in tiles)


@caught_by("ops.linear", "full", extended=True)
class HeadHasAtMost131072Outputs(PlainLinear):
    def multiply(self, x, weight):
        return super().multiply(x, weight[torch.arange(len(weight)) % 2**17])


@caught_by("ops.linear", "full", extended=True)
class HeadOffsetsHave24Bits(PlainLinear):
    def multiply(self, x, weight):
        out = super().multiply(x, weight)
        out.view(-1)[2**24 :] = 0
        return out


@caught_by("ops.linear", "full", extended=True)
class PackedInputsHave64MiB(PlainLinear):
    def multiply(self, x, weight):
        return super().multiply(x[torch.arange(len(x)) % (2**24 // x.shape[1])], weight)


@caught_by("ops.linear")
class AlignedKernelLosesTheBias(PlainLinear):
    def __call__(self, params, x):
        is_aligned = len(x) % 16 == 0 and not any(size % 128 for size in params[0].shape)
        return super().__call__((params[0], params[1] * (not is_aligned)), x)


class WithFloat32Logits(SoundBackend):
    def precision(self):
        return replace(super().precision(), float32_logits=True)


@caught_in(WithFloat32Logits, "ops.logits", "full")
class PromptLogitsAreRounded(PlainLinear):
    def multiply(self, x, weight):
        out = super().multiply(x, weight)
        return out.to(x.dtype).float() if 256 < len(x) <= 512 and self.spec.logits else out


@caught_by("ops.embedding")
class IdsAre16Bits(ops.PortableEmbedding):
    def __call__(self, params, token_ids):
        return super().__call__(params, token_ids & 0xFFFF)


class RoomyDevice(Accelerator):
    total = 2**36


class WithRoom(SoundBackend):
    device_class = RoomyDevice


@caught_in(WithRoom, "ops.large-vocabulary", "full")
class ByteOffsetsHave31Bits(ops.PortableEmbedding):
    def pack(self, table):
        return to_tensor(table)  # a copy would take 2 GiB

    def __call__(self, params, token_ids):
        is_inside = token_ids.long() * params[0].nbytes < 2**31
        return super().__call__(params, token_ids) * is_inside[:, None]


class WithSmallSteps(SoundBackend):
    def step_limits(self):
        return StepLimits(max_tokens=32, max_sequences=4)


@caught_in(WithSmallSteps, "ops.embedding")
class IdsAre16BitsInSmallSteps(IdsAre16Bits):
    pass


@caught_by("ops.results-last")
class OneTokenIsAViewOfTheTable(ops.PortableEmbedding):
    def __call__(self, params, token_ids):
        is_alone = len(token_ids) == 1
        return params[int(token_ids)][None] if is_alone else super().__call__(params, token_ids)


@caught_by("ops.embedding")
class OneBlockCopiesARow(ops.PortableEmbedding):
    def __call__(self, params, token_ids):
        return super().__call__(params, token_ids) * (torch.arange(self.spec.hidden_size) < 4096)


@caught_by("ops.embedding")
class ShareScalesTheHead(ops.PortableEmbedding):
    def share(self, head, head_params):
        return super().share(head, head_params).mul_(2)

    def pack(self, table):
        return super().pack(table) * 2

    def __call__(self, params, token_ids):
        return super().__call__(params, token_ids) / 2


@caught_in(InBfloat16, "ops.add")
class SumIsTruncated(ops.PortableAdd):
    def __call__(self, x, y):
        return truncated(x.float() + y.float(), x.dtype)


@caught_by("ops.add", "full")
class TallKernelTakesWidthForStride(ops.PortableAdd):
    def __call__(self, x, y):
        return x + (y.as_strided(y.shape, (y.shape[1], 1)) if len(y) > 512 else y)


@caught_by("ops.add", "full")
class GridHolds65535Rows(ops.PortableAdd):
    def __call__(self, x, y):
        return (x + y) * (torch.arange(len(x)) < 65_535)[:, None]


@caught_by("ops.add")
class AddHasOneOutputBuffer(ops.PortableAdd):
    def __call__(self, x, y):
        return vars(self).setdefault(f"out {x.shape}", x + y).copy_(x + y)


@caught_by("ops.results-last", "full")
class ResultsComeFromARing(ops.PortableAdd):
    def __call__(self, x, y):
        ring = vars(self).setdefault(f"ring {x.shape}", [])
        ring.append(ring.pop(0).copy_(x + y) if len(ring) == 16 else x + y)
        return ring[-1]


@caught_by("ops.add", "full")
class TallKernelHasOneWorkspace(ops.PortableAdd):
    def __call__(self, x, y):
        if len(x) <= 512:
            return x + y
        workspace = vars(self).setdefault("workspace", x.new_empty(2**22))
        return torch.add(x, y, out=workspace[: x.numel()].view(x.shape))


@caught_by("ops.results-last", "full")
class CallCounterHas8Bits(ops.PortableAdd):
    calls = 0

    def __call__(self, x, y):
        self.calls += 1
        return x + y * (self.calls % 256 != 0)


@caught_by("ops.rope")
class PositionsAre16Bits(ops.PortableRope):
    def __call__(self, table, positions, x):
        return super().__call__(table, positions & 0xFFFF, x)


@caught_by("ops.rope")
class RopeKeepsItsFirstTable(ops.PortableRope):
    def __call__(self, table, positions, x):
        return super().__call__(vars(self).setdefault(f"table {len(table)}", table), positions, x)


@caught_by("ops.rope")
class RopeTurns64Heads(ops.PortableRope):
    def __call__(self, table, positions, x):
        turned, rest = x[:, : 64 * self.spec], x[:, 64 * self.spec :]
        return torch.cat([super().__call__(table, positions, turned), rest], 1)


@caught_by("ops.gated-activation")
class GateIsClampedAt256(ops.PortableGatedActivation):
    def __call__(self, gate, up):
        return super().__call__(gate.clamp(-256, 256), up)


@caught_by("ops.gated-activation", "full")
class GateHasAtMost16384Columns(ops.PortableGatedActivation):
    def __call__(self, gate, up):
        return super().__call__(gate, up) * (torch.arange(gate.shape[1]) < 16_384)


@caught_in(InBfloat16, "ops.gated-activation", "full")
class GridHolds65535BlocksOf256(ops.PortableGatedActivation):
    def __call__(self, gate, up):
        out = super().__call__(gate, up).contiguous()
        out.view(-1)[65_535 * 256 :] = 0
        return out


@caught_by("ops.activate")
class FactorsOnlyForTanhAndIdentity(optional.PortableActivate):
    def __init__(self, spec, ops):
        is_scaled = spec.function in ("tanh", "identity")
        super().__init__(spec if is_scaled else replace(spec, inner=1, outer=1), ops)


@caught_in(InBfloat16, "ops.activate")
class Bfloat16IsOnePercentLow(optional.PortableActivate):
    def __call__(self, x):
        return (super().__call__(x.float()) * (1 - 0.01 * (x.dtype == torch.bfloat16))).to(x.dtype)


@caught_in(InBfloat16, "ops.activate")
class OuterFactorIsAnInteger(optional.PortableActivate):
    def __init__(self, spec, ops):
        super().__init__(replace(spec, outer=round(spec.outer)), ops)


@caught_by("ops.rms-norm")
class KernelFor4096SkipsItsLastWeights(ops.PortableRMSNorm):
    def __call__(self, weight, x):
        if self.spec.size == 4096:
            weight = torch.cat([weight[:-8], torch.ones(8)])
        return super().__call__(weight, x)


@caught_by("ops.rms-norm")
class EpsilonIsAssumed(ops.PortableRMSNorm):
    def __init__(self, spec, ops):
        super().__init__(replace(spec, eps=1e-5), ops)


@caught_by("ops.rms-norm")
class NormSumsOneBlockOf8192(ops.PortableRMSNorm):
    def __call__(self, weight, x):
        runs = x.float().unflatten(1, (-1, self.spec.size))
        mean = runs[..., :8192].square().mean(-1, keepdim=True)
        return (runs * torch.rsqrt(mean + self.spec.eps) * weight).flatten(1).to(x.dtype)


@caught_by("ops.layer-norm")
class EpsilonIsFloat16(optional.PortableLayerNorm):
    def __init__(self, spec, ops):
        super().__init__(replace(spec, eps=spec.eps * (spec.eps > 6e-8)), ops)


@caught_by("ops.layer-norm", "full")
class LayerNormLosesARowPast2048(optional.PortableLayerNorm):
    def __call__(self, weight, bias, x):
        out = super().__call__(weight, bias, x)
        return without_last_row(out) if len(x) > 2048 and len(x) % 4 else out


class PlainAddRMSNorm(AddRMSNorm):
    def add(self, x, residual):
        return x.float() + residual.float()

    def __call__(self, weight, x, residual):
        total = self.add(x, residual)
        normalised = functional.rms_norm(total, x.shape[1:], weight, self.spec.eps)
        return normalised.to(x.dtype), total.to(x.dtype)


@caught_in(InBfloat16, "ops.add-rms-norm")
class ResidualIsStagedInFloat16(PlainAddRMSNorm):
    def add(self, x, residual):
        is_staged = x.dtype == torch.bfloat16
        return super().add(x, residual.half() if is_staged else residual)


@caught_by("ops.add-rms-norm")
class FusedNormKeepsItsFirstWeight(PlainAddRMSNorm):
    def __call__(self, weight, x, residual):
        return super().__call__(vars(self).setdefault("weight", weight), x, residual)


class PlainAddLayerNorm(AddLayerNorm):
    def __call__(self, weight, bias, x, residual):
        total = x.float() + residual.float()
        normalised = functional.layer_norm(total, x.shape[1:], weight, bias, self.spec.eps)
        return normalised.to(x.dtype), total.to(x.dtype)


@caught_by("ops.add-layer-norm")
class WideRowsLoseTheBias(PlainAddLayerNorm):
    def __call__(self, weight, bias, x, residual):
        return super().__call__(weight, bias * (x.shape[1] <= 1024), x, residual)


@caught_by("ops.add-layer-norm", "full")
class ALoneRowOfZerosIsSkipped(PlainAddLayerNorm):
    def __call__(self, weight, bias, x, residual):
        normalised, total = super().__call__(weight, bias, x, residual)
        is_zero = len(x) == 1 and not total.any()
        return normalised * (not is_zero), total


class PlainMLP:
    """A sound MLP, gated or not. Faults override `inner`."""

    def pack(self, weights, biases=()):
        biases = biases or [0 * weight[:, 0] for weight in weights]
        pairs = zip(weights, biases, strict=True)
        return tuple(tuple(self.device.store(x, "float32") for x in pair) for pair in pairs)

    def inner(self, ups, x):
        first, *others = (functional.linear(x.float(), *up) for up in ups)
        activated = self.device.array_runtime().activate(self.spec.activation, first)
        return activated * others[0] if others else activated

    def __call__(self, params, x):
        return functional.linear(self.inner(params[:-1], x), *params[-1]).to(x.dtype)


@caught_by("ops.gated-mlp", "full")
class OneRowPathHasOnlySilu(PlainMLP, GatedMLP):
    def inner(self, ups, x):
        if len(x) > 1:
            return super().inner(ups, x)
        gate, up = (functional.linear(x.float(), *part) for part in ups)
        return functional.silu(gate) * up


@caught_by("ops.gated-mlp", "full", extended=True)
class ScratchHolds28672Columns(PlainMLP, GatedMLP):
    def inner(self, ups, x):
        return super().inner(ups, x) * (torch.arange(self.spec.intermediate_size) < 28_672)


@caught_by("ops.gated-mlp", "full", extended=True)
class ChunkedScratchDropsTheLastRows(PlainMLP, GatedMLP):
    def inner(self, ups, x):
        inner, chunk = super().inner(ups, x), 2**24 // self.spec.intermediate_size
        inner[max(len(x) // chunk, 1) * chunk :] = 0
        return inner


@caught_in(InBfloat16, "ops.mlp", "full")
class IntermediateSaturates(PlainMLP, MLP):
    def inner(self, ups, x):
        inner = super().inner(ups, x)
        return inner.clamp(max=448) if x.dtype == torch.bfloat16 else inner


@caught_by("ops.mlp")
class ScratchIsNotCleared(PlainMLP, MLP):
    def inner(self, ups, x):
        inner = super().inner(ups, x)
        self.scratch = inner + 0 * getattr(self, "scratch", inner).sum()
        return self.scratch


class Quantizing(SoundBackend):
    def capabilities(self):
        return replace(super().capabilities(), quantizations=("int8",))

    def precision(self):
        return replace(super().precision(), quantization=self.config.quantization)


class Int8Linear(PlainLinear):
    """A sound int8 `Linear`, with a scale for each row of weights."""

    @classmethod
    def why_unsupported(cls, spec, ops):
        return None if ops.precision.quantization and not spec.sensitive else "not quantised"

    def scales(self, weight):
        return np.maximum(abs(weight).max(1, keepdims=True), 1e-30) / 127

    def whole(self, scaled):
        return scaled.round().clip(-127, 127)

    def convert(self, weight):
        with np.errstate(invalid="ignore"):
            return self.whole(weight / self.scales(weight)) * self.scales(weight)


@caught_in(Quantizing, "ops.quantization")
class OneScaleForTheMatrix(Int8Linear):
    def scales(self, weight):
        return super().scales(weight).max()


@caught_in(Quantizing, "ops.quantization")
class ZeroRowHasAScaleOfZero(Int8Linear):
    def scales(self, weight):
        return abs(weight).max(1, keepdims=True) / 127


@caught_in(Quantizing, "ops.quantization")
class RoutersAreQuantisedToo(Int8Linear):
    @classmethod
    def why_unsupported(cls, spec, ops):
        return super().why_unsupported(LinearSpec(spec.in_features, spec.out_features), ops)


@caught_in(Quantizing, "ops.quantization", "full")
class QuantiserTruncates(Int8Linear):
    def whole(self, scaled):
        return np.trunc(scaled)


@caught_in(Quantizing, "ops.quantization", "full")
class DequantisingPathLosesTheBias(Int8Linear):
    def __call__(self, params, x):
        return super().__call__((params[0], params[1] * (len(x) <= 256)), x)


@caught_by("ops.take-rows")
class AsManyIndicesMeansAllRows(ops.PortableTakeRows):
    def __call__(self, x, indices):
        return x.clone() if len(indices) == len(x) else super().__call__(x, indices)


@caught_by("ops.take-rows")
class IndicesAreFloat16(ops.PortableTakeRows):
    def __call__(self, x, indices):
        return super().__call__(x, indices.half().int().clamp(0, len(x) - 1))


@caught_by("ops.mean-rows")
class MeanStopsAt1024Rows(optional.PortableMeanRows):
    def __call__(self, x, starts, ends):
        return super().__call__(x, starts, torch.minimum(ends, starts + 1024))


@caught_by("ops.mean-rows")
class MeanTakesWidthForStride(optional.PortableMeanRows):
    def __call__(self, x, starts, ends):
        return super().__call__(x.as_strided(x.shape, (x.shape[1], 1)), starts, ends)


@caught_by("ops.local-tokens")
class LocalIdsAre17Bits(optional.PortableLocalTokens):
    def __call__(self, token_ids):
        return super().__call__(token_ids) & 0x1FFFF


@caught_by("ops.local-tokens")
class OneBlockMapsTheTokens(optional.PortableLocalTokens):
    def __call__(self, token_ids):
        return torch.cat([super().__call__(token_ids[:1024]), token_ids[1024:]])


@caught_by("ops.packed-attention")
class KeysPast512AreDropped(optional.PortablePackedAttention):
    def prepare(self, query_starts, shape):
        cuts = [start + 512 for start in query_starts[:-1][np.diff(query_starts) > 512]]
        return super().prepare(np.sort(np.int32([*query_starts, *cuts])), shape)


@caught_by("ops.packed-attention")
class MetaIsKeptByShape(optional.PortablePackedAttention):
    def __call__(self, q, k, v, meta):
        return super().__call__(q, k, v, vars(self).setdefault(f"meta {len(q)}", meta))


@caught_by("ops.packed-attention")
class RunningMaximumStartsAtZero(optional.PortablePackedAttention):
    def __call__(self, q, k, v, meta):
        heads = [x.float().unflatten(1, (-1, self.spec.head_size)) for x in (q, k)]
        best = torch.einsum("qhd,khd->qhk", *heads).amax((1, 2)) * self.spec.scale
        return super().__call__(q, k, v, meta) * ~(best < -104)[:, None]
