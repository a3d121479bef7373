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
