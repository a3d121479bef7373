"""Bugs of the kinds that kernel authors make, each with what its likely cause must say."""

from dataclasses import dataclass

import torch
from torch.nn import functional

from ferrule.backends import sdk
from tests.conformance import vendor_ops as ops
from tests.conformance.plain_attention import PlainAttention

BUGS = {}


@dataclass(frozen=True)
class Bug:
    part: type
    check: str
    says: str
    """A regular expression for the cause. The check's usual suspects do not count."""
    profile: str


def explained(check, says, profile="small"):
    def register(part):
        BUGS[part.__name__] = Bug(part, check, says, profile)
        return part

    return register


def truncated(x, kept_bits):
    return (x.contiguous().view(torch.int32) & -(1 << 24 - kept_bits)).view(torch.float32)


@explained("ops.linear", "looks like rounding.*bfloat16")
class ProductInBFloat16(ops.Linear):
    def one(self, x, weight, bias):
        return (x.bfloat16() @ weight.bfloat16().T).float() + bias


@explained("ops.linear", "looks like rounding.*TF32")
class ProductInTF32(ops.Linear):
    def one(self, x, weight, bias):
        return x.half().float() @ weight.half().float().T + bias


@explained("ops.add", "clipped at 448")
class SumSaturates(sdk.Add):
    def __call__(self, x, y):
        return (x + y).clamp(-448, 448)


@explained("ops.linear", "bias is lost")
class BiasIsLost(ops.Linear):
    def one(self, x, weight, bias):
        return x @ weight.T


@explained("ops.linear", "past a multiple of 16.*tile edge")
class LastColumnTileIsSkipped(ops.Linear):
    def one(self, x, weight, bias):
        out = super().one(x, weight, bias)
        out[:, len(weight) // 16 * 16 :] = 0
        return out


@explained("ops.linear", "tile of rows", "full")
class LastRowTileIsStale(ops.Linear):
    def one(self, x, weight, bias):
        out = super().one(x, weight, bias)
        if len(x) > 16:
            out[len(x) // 16 * 16 :] = 0.25
        return out


@explained("ops.linear", "tail of the sum")
class TailOfTheSumIsDropped(ops.Linear):
    def one(self, x, weight, bias):
        whole = x.shape[1] // 32 * 32
        return x[:, :whole] @ weight[:, :whole].T + bias


@explained("ops.linear", "looks like rounding.*sum that is kept in 16 bits", "full")
class SumsInItsOwnType(ops.Linear):
    def one(self, x, weight, bias):
        dtype = getattr(torch, self.precision.activations)
        if dtype is torch.float32 or not 512 <= x.shape[1] <= 8200 or len(x) * len(weight) > 2**15:
            return super().one(x, weight, bias)
        total = torch.zeros(len(x), len(weight), dtype=dtype)
        for left, right in zip(x.split(2, 1), weight.split(2, 1), strict=True):
            total += (left @ right.T).to(dtype)
        return total.float() + bias


@explained("ops.linear", "written column by column")
class ResultIsColumnMajor(ops.Linear):
    def one(self, x, weight, bias):
        return super().one(x, weight, bias).T.reshape(len(x), -1)


@explained("ops.rms-norm", "epsilon")
class EpsilonIsHardCoded(ops.RMSNorm):
    def scale(self, runs):
        return torch.rsqrt(runs.square().mean(-1, keepdim=True) + 1e-6)


@explained("ops.rms-norm", "padded width")
class MeanOverThePaddedWidth(ops.RMSNorm):
    def scale(self, runs):
        padded = 1 << (self.spec.size - 1).bit_length()
        return torch.rsqrt(runs.square().sum(-1, keepdim=True) / padded + self.spec.eps)


@explained("ops.rms-norm", "overflow at 65,504")
class SquaresOverflow(ops.RMSNorm):
    def scale(self, runs):
        squares = runs.square()
        squares[squares > 65504] = torch.inf
        return torch.rsqrt(squares.mean(-1, keepdim=True) + self.spec.eps)


@explained("ops.rms-norm", "looks like rounding")
class ScaleInBFloat16(ops.RMSNorm):
    def scale(self, runs):
        return super().scale(runs).bfloat16().float()


@explained("ops.rms-norm", r"1 \+ weight")
class GemmaWeight(ops.RMSNorm):
    def finish(self, normalised, weight):
        return normalised * (1 + weight)


@explained("ops.layer-norm", r"divides by \d+ - 1")
class UnbiasedVariance(ops.LayerNorm):
    def normalise(self, x):
        return (x - x.mean(1, keepdim=True)) * torch.rsqrt(x.var(1, keepdim=True) + self.spec.eps)


@explained("ops.rope", "second half of each head.*overwritten")
class RopeInPlace(ops.Rope):
    def turn(self, heads, cos, sin):
        first, second = heads.chunk(2, -1)
        first = first * cos - second * sin
        return torch.cat([first, second * cos + first * sin], -1)


@explained("ops.rope", "interleaved")
class RopeWritesPairs(ops.Rope):
    def turn(self, heads, cos, sin):
        return torch.stack(super().turn(heads, cos, sin).chunk(2, -1), -1).flatten(-2)


@explained("ops.gated-activation", "another formula")
class TanhGeluForExact(ops.GatedActivation):
    def function(self, x):
        return ops.FUNCTIONS["gelu_tanh" if self.spec == "gelu" else self.spec](x)


@explained("ops.gated-activation", "exponential overflows")
class SiluOverflows(ops.GatedActivation):
    def function(self, x):
        return x * x.exp() / (1 + x.exp()) if self.spec == "silu" else super().function(x)


@explained("ops.add", "truncated to bfloat16")
class SumIsTruncated(sdk.Add):
    def __call__(self, x, y):
        return truncated(x.float() + y.float(), 8).to(x.dtype)


@explained("ops.add", "row index is not used|row stride")
class OnlyTheFirstRowIsRead(sdk.Add):
    def __call__(self, x, y):
        return (x[:1] + y[:1]).repeat(len(x), 1)


@explained("attention.grouped-heads", "wrong KV head")
class KVHeadByModulo(PlainAttention):
    def tile(self, q, query_positions, kv, table):
        order = torch.arange(self.spec.num_heads).view(-1, self.spec.num_kv_heads).T.flatten()
        return super().tile(q[:, order], query_positions, kv, table)[:, order.argsort()]


@explained("attention.causal", "causal mask")
class NoCausalMask(PlainAttention):
    def visible(self, distance):
        return torch.ones_like(distance, dtype=torch.bool)


@explained("attention.causal", "scores are wrong")
class ScaleIsAssumed(PlainAttention):
    def scores(self, grouped, keys):
        return super().scores(grouped * self.spec.head_size**-0.5 / self.spec.scale, keys)


@explained("attention.causal", "looks like rounding.*bfloat16")
class WeightsInBFloat16(PlainAttention):
    def mix(self, scores, values):
        return torch.einsum("hgqk,khd->qhgd", scores.softmax(-1).bfloat16().float(), values)


@explained("attention.head-sizes", "of each head.*tile edge")
class HeadTailIsSkipped(PlainAttention):
    def mix(self, scores, values):
        whole = self.spec.head_size // 32 * 32
        return functional.pad(
            super().mix(scores, values[..., :whole]), (0, values.shape[2] - whole)
        )


@explained("engine.llama.chunking", "wrong in every decode step")
class DecodeSkipsItsOwnKey(PlainAttention):
    def key_positions(self, first_query, last_query):
        positions = super().key_positions(first_query, last_query)
        return positions[:-1] if 0 < first_query == last_query else positions


@explained("engine.llama.chunking", "looks like rounding to bfloat16")
class EngineWithBFloat16Products(ProductInBFloat16):
    pass


@explained("ops.add", "row stride is taken for the width")
class StrideIsTakenForTheWidth(sdk.Add):
    def __call__(self, x, y):
        return torch.as_strided(x, x.shape, (x.shape[1], 1)) + y


# The bugs below were written after the patterns, to measure them.


@explained("ops.linear", "added twice|bias")
class BiasIsAddedByEachSplit(ops.Linear):
    def one(self, x, weight, bias):
        pairs = zip(x.chunk(2, 1), weight.chunk(2, 1), strict=True)
        return sum(left @ right.T + bias for left, right in pairs)


@explained("ops.linear", "transposed|another layout")
class WeightIsReadInTheOtherOrder(ops.Linear):
    def one(self, x, weight, bias):
        return x @ weight.reshape(x.shape[1], -1) + bias


@explained("ops.linear", "looks like rounding.*8-bit")
class WeightsInEightBits(ops.Linear):
    def one(self, x, weight, bias):
        scale = weight.abs().amax(1, keepdim=True).clamp(1e-30) / 127
        return x @ ((weight / scale).round() * scale).T + bias


@explained("ops.linear", "extra terms|accumulator")
class LastTileOverlapsTheOneBefore(ops.Linear):
    def one(self, x, weight, bias):
        starts = [min(start, max(0, x.shape[1] - 32)) for start in range(0, x.shape[1], 32)]
        return sum(x[:, at : at + 32] @ weight[:, at : at + 32].T for at in starts) + bias


@explained("ops.rms-norm", "not divided by their number")
class SumOfSquaresForTheMean(ops.RMSNorm):
    def scale(self, runs):
        return torch.rsqrt(runs.square().sum(-1, keepdim=True) + self.spec.eps)


@explained("ops.rms-norm", "part of the run")
class OnlyOneWarpIsReduced(ops.RMSNorm):
    def scale(self, runs):
        return super().scale(runs[..., :32])


@explained("ops.rms-norm", "looks like rounding")
class NormWeightInFloat16(ops.RMSNorm):
    def finish(self, normalised, weight):
        return normalised * weight.half()


@explained("ops.layer-norm", "difference of two large means")
class VarianceFromTwoMeans(ops.LayerNorm):
    def normalise(self, x):
        mean = x.mean(1, keepdim=True)
        variance = x.square().mean(1, keepdim=True) - mean.square()
        return (x - mean) * torch.rsqrt(variance.clamp(0) + self.spec.eps)


@explained("ops.layer-norm", "bias is lost")
class LayerNormWithoutBias(ops.LayerNorm):
    def finish(self, normalised, weight, bias):
        return normalised * weight


@explained("ops.rope", "sine's sign")
class RopeTurnsBackwards(ops.Rope):
    def turn(self, heads, cos, sin):
        return super().turn(heads, cos, -sin)


@explained("ops.gated-activation", "clamp|clipped")
class GateIsClamped(ops.GatedActivation):
    def function(self, x):
        return super().function(x.clamp(-10, 10))


@explained("ops.embedding", "another row|row index|an id")
class TokenIdsInEightBits(ops.Embedding):
    def __call__(self, params, token_ids):
        return params[token_ids.long() & 255]


@explained("attention.causal", "softmax's sum")
class SoftmaxIsNotNormalised(PlainAttention):
    def mix(self, scores, values):
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
        return torch.einsum("hgqk,khd->qhgd", weights, values)


@explained("attention.windows", "window")
class WindowIsOneTooWide(PlainAttention):
    def visible(self, distance):
        return (distance >= 0) & (distance <= (self.spec.window or torch.inf))


@explained("attention.causal", "block")
class BlocksAreTakenToStartAtOffsetOne(PlainAttention):
    def slots(self, table, positions):
        size = self.spec.block_size
        return table[positions // (size + 1)].long() * size + positions % size
