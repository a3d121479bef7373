"""Ops on quantised matrices and FP8 caches, each with a mistake that a kernel is likely to make."""

from dataclasses import replace

import torch

from ferrule.backends.portable.backend import PortableBackend
from tests.conformance.faults import SoundBackend, WholeBackend, WholeExecutor, caught_by
from tests.conformance.plain_attention import PlainAttention
from tests.conformance.quantized_ops import (
    Fp8Attention,
    QuantizedEmbedding,
    QuantizedExperts,
    QuantizedGatedMLP,
    QuantizedLinear,
    QuantizedMLP,
    QuantizedRoutedExperts,
    RoundsInputs,
    rounded_in_groups,
    to_e4m3,
)

LINEAR = "ops.quantized-linear"


@caught_by(LINEAR)
class NibblesAreSwapped(QuantizedLinear):
    def levels(self, format, codes):
        swapped = codes.unflatten(1, (-1, 2)).flip(2).flatten(1)
        return super().levels(format, swapped if format.bits == 4 else codes)


@caught_by(LINEAR)
class ZeroPointIsOffByOne(QuantizedLinear):
    def levels(self, format, codes):
        return super().levels(format, codes) - int(format.offsets == "zeros")


@caught_by(LINEAR)
class OrderIsIgnored(QuantizedLinear):
    def packed(self, matrix):
        return super().packed(matrix)._replace(order=None)


@caught_by(LINEAR)
class FirstSuperScaleServesTheRow(QuantizedLinear):
    def spread(self, factors, size, width):
        return super().spread(
            factors[:, :1].expand_as(factors) if size == 256 else factors, size, width
        )


@caught_by(LINEAR)
class GroupSizeIsWidthOverGroups(QuantizedLinear):
    def spread(self, factors, size, width):
        return super().spread(factors, -(-width // factors.shape[1]), width)


@caught_by(LINEAR)
class MinsAreAdded(QuantizedLinear):
    def packed(self, matrix):
        packed = super().packed(matrix)
        return packed if packed.mins is None else packed._replace(mins=-packed.mins)


@caught_by(LINEAR)
class IntegerScalesAreUnsigned(QuantizedLinear):
    def packed(self, matrix):
        packed = super().packed(matrix)
        is_integer = matrix.format.scale_type == "int8"
        return packed._replace(scales=packed.scales % 256) if is_integer else packed


@caught_by(LINEAR)
class ZeroPointIsFoldedByDividing(QuantizedLinear):
    def weights(self, format, packed):
        if packed.zeros is not None:
            packed = packed._replace(zeros=packed.zeros * packed.scales / packed.scales)
        return super().weights(format, packed)


class OnlyWithFp8Inputs(QuantizedLinear):
    """Its products have the widest tolerance."""

    @classmethod
    def why_unsupported(cls, spec, ops):
        return None if spec.formats[0].fp8_inputs else "its inputs must be FP8"


@caught_by(LINEAR)
class Fp8SubnormalsAreFlushed(OnlyWithFp8Inputs):
    def levels(self, format, codes):
        return super().levels(format, codes) * (codes & 0x78 > 0)


@caught_by(LINEAR)
class E4M3IsReadAsE5M2(OnlyWithFp8Inputs):
    def levels(self, format, codes):
        return codes.view(torch.float8_e5m2).float()


@caught_by(LINEAR)
class FnuzIsDoubledButNegativeZeroIsKept(OnlyWithFp8Inputs):
    def levels(self, format, codes):
        return codes.view(torch.float8_e4m3fnuz).float() * 2


@caught_by(LINEAR)
class Fp8ScalesAreKeptInE4M3(OnlyWithFp8Inputs):
    """Its errors are within the tolerance for rounded inputs."""

    def packed(self, matrix):
        packed = super().packed(matrix)
        mantissas, exponents = packed.scales.frexp()
        return packed._replace(scales=to_e4m3(mantissas).ldexp(exponents))


@caught_by(LINEAR)
class InputsAreRoundedToFp8Unasked(QuantizedLinear):
    def inputs(self, format, x):
        return super().inputs(replace(format, fp8_inputs=format.values == "fp8"), x)


@caught_by(LINEAR)
class OneFp8ScaleForAllRows(OnlyWithFp8Inputs):
    def inputs(self, format, x):
        return super().inputs(format, x.reshape(1, -1)).view_as(x)


@caught_by(LINEAR)
class InputsAreRoundedToInt8Unasked(QuantizedLinear):
    def inputs(self, format, x):
        return rounded_in_groups(x, 32, 127)


@caught_by(LINEAR)
class ManyRowsLoseTheBias(QuantizedLinear):
    def __call__(self, params, x):
        return super().__call__((params[0], ()) if len(x) > 64 else params, x)


@caught_by(LINEAR, "full")
class GroupsOfEightAreTakenForSixteen(QuantizedLinear):
    def spread(self, factors, size, width):
        return super().spread(*((factors[:, ::2], 16) if size == 8 else (factors, size)), width)


@caught_by(LINEAR)
class RoundingSwallowsNaN(RoundsInputs):
    class Linear(QuantizedLinear):
        def inputs(self, format, x):
            is_rounded = self.precision.rounds_packed_inputs
            return super().inputs(format, x.nan_to_num(0, torch.inf) if is_rounded else x)

    own_ops = (Linear,)


@caught_by(LINEAR)
class EightBitWeightsGetInt8Inputs(RoundsInputs):
    class Linear(QuantizedLinear):
        def inputs(self, format, x):
            return super().inputs(replace(format, values=format.values.replace("t8", "t4")), x)

    own_ops = (Linear,)


@caught_by(LINEAR)
class OneRowIsSummedInAnotherOrder(SoundBackend):
    class Linear(QuantizedLinear):
        def product(self, format, packed, x):
            terms = x[:, None].float() * self.weights(format, packed)
            return (terms.flip(2) if len(x) == 1 else terms).sum(2)

    own_ops = (Linear,)

    def capabilities(self):
        return replace(super().capabilities(), batch_invariant=True)


@caught_by("ops.quantized-gated-mlp")
class DownHasTheLevelsOfGate(QuantizedGatedMLP):
    def levels(self, format, codes):
        gate = self.spec.formats[0]
        return super().levels(gate if gate.values == format.values else format, codes)


@caught_by("ops.quantized-gated-mlp")
class BiasesAreLostWithFp8Inputs(QuantizedGatedMLP):
    def mlp(self, weights, biases, x):
        return super().mlp(weights, () if self.spec.formats[0].fp8_inputs else biases, x)


@caught_by("ops.quantized-experts")
class ExpertsApplyGeluWithFp8Inputs(QuantizedExperts):
    def pack(self, experts):
        if self.spec.formats[0].fp8_inputs:
            self.spec = replace(self.spec, activation="gelu")
        return super().pack(experts)


@caught_by("ops.quantized-mlp")
class DownHasTheOrderOfUp(QuantizedMLP):
    def pack(self, weights, biases=()):
        (up, down), biases = super().pack(weights, biases)
        is_alike = None not in (up.order, down.order) and len(up.order) == len(down.order)
        return (up, down._replace(order=up.order) if is_alike else down), biases


@caught_by("ops.quantized-experts")
class FirstExpertsScalesServeAll(QuantizedExperts):
    def pack(self, experts):
        packed = super().pack(experts)
        return tuple(
            tuple(
                own._replace(scales=first.scales)
                for own, first in zip(each, packed[0], strict=True)
            )
            for each in packed
        )


@caught_by("ops.quantized-routed-experts")
class PackedExpertsLoseTheirBiases(QuantizedRoutedExperts):
    def mlp(self, weights, biases, x):
        return super().mlp(weights, (), x)


@caught_by("ops.quantized-embedding")
class LookupLeavesOutTheOrder(QuantizedEmbedding):
    def __call__(self, params, token_ids):
        return super().__call__(params._replace(order=None), token_ids)


@caught_by("ops.quantized-embedding")
class SharesAHeadOfAnotherLayout(SoundBackend):
    class ReversesRows(QuantizedLinear):
        def packed(self, matrix):
            return super().packed(matrix[::-1])

        def weights(self, format, packed):
            return super().weights(format, packed).flip(0)

    own_ops = ReversesRows, QuantizedEmbedding


@caught_by("attention.fp8-kv")
class Fp8IsClaimedAndIgnored(PlainAttention):
    extras = Fp8Attention.extras


@caught_by("attention.fp8-kv")
class ValuesGetTheScalesOfKeys(Fp8Attention):
    def sequence(self, q, kv, table, length):
        return super().sequence(q, (kv[0], (kv[1][0], kv[0][1])), table, length)


@caught_by("attention.fp8-scales")
class KVScaleIsStatic(Fp8Attention):
    def scales(self, x):
        return torch.ones_like(x[..., :1])

    def codes(self, levels):
        return super().codes(levels.clamp(-448, 448))


@caught_by("attention.fp8-scales")
class HeadsShareAKVScale(Fp8Attention):
    def scales(self, x):
        return super().scales(x).amax(1, keepdim=True).expand(-1, x.shape[1], -1)


@caught_by("attention.fp8-scales")
class KVConversionTruncates(Fp8Attention):
    def codes(self, levels):
        return super().codes((levels.view(torch.int32) & -(2**20)).view(torch.float32))


@caught_by("attention.fp8-scales")
class KVConversionSwallowsNaN(Fp8Attention):
    def write(self, k, v, kv, slots):
        super().write(k.nan_to_num(0), v.nan_to_num(0), kv, slots)


class ReadsQuantized(WholeBackend):
    """Brings its own executor, which is given a changed config."""

    reads_quantized = True

    def changes(self):
        return {}

    def create_executor(self, plugins, rank):
        inner = PortableBackend(self.config.model_copy(update=self.changes()))
        return WholeExecutor(inner.create_executor(plugins, rank))


@caught_by("engine.quantized-checkpoint")
class ExecutorTakesFp4ForInt4(ReadsQuantized):
    def changes(self):
        spec, stored = self.config.spec, self.config.spec.quantization
        if stored is None:
            return {}
        formats = {
            name: replace(format, values=format.values.replace("fp4", "int4"))
            for name, format in stored.formats.items()
        }
        stored = stored.model_copy(update={"formats": formats})
        return {"spec": spec.model_copy(update={"quantization": stored})}


@caught_by("flags.kv-cache-dtype")
class ExecutorIgnoresTheKVCacheDtype(ReadsQuantized):
    def changes(self):
        return {"kv_cache_dtype": "auto"}
