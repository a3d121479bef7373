"""Correct ops on quantised matrices and an FP8 cache, in small methods that a fault can replace."""

from dataclasses import fields, replace
from typing import NamedTuple

import torch

from ferrule.backends import sdk
from ferrule.backends.sdk_torch import to_tensor
from tests.conformance.faults import SoundBackend
from tests.conformance.plain_attention import PlainAttention
from tests.conformance.vendor_ops import FUNCTIONS, floats

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E4M3 = torch.float8_e4m3fn


class Packed(NamedTuple):
    values: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor | None
    mins: torch.Tensor | None
    super_scales: torch.Tensor | None
    super_mins: torch.Tensor | None
    order: torch.Tensor | None


def rounded_in_groups(x, size, largest, convert=torch.round):
    groups = torch.nn.functional.pad(x, (0, -x.shape[1] % size)).unflatten(1, (-1, size))
    scales = groups.abs().amax(2, keepdim=True) / largest
    levels = convert(groups / torch.where(scales > 0, scales, 1))
    return (levels * scales).flatten(1)[:, : x.shape[1]]


def to_e4m3(x):
    return x.to(E4M3).float()


class Dequantizing:
    """Takes every format, and rounds the inputs of a product wherever that is allowed."""

    name = "acme"
    format_features = frozenset(
        {"int4", "int5", "int6", "int8", "fp4", "fp8", "zeros", "mins", "super_scales", "permuted"}
    )

    def packed(self, matrix):
        arrays = (getattr(matrix, field.name) for field in fields(matrix)[1:])
        return Packed(
            *(None if each is None else to_tensor(each.copy()).float() for each in arrays)
        )

    def levels(self, format, codes):
        if format.values == "fp8":
            return codes.view(E4M3).float()
        if format.values == "fp4":
            return torch.cat([E2M1, -E2M1])[codes.long()]
        return codes.float() - (0 if format.offsets else 2 ** (format.bits - 1))

    def spread(self, factors, size, width):
        return factors.repeat_interleave(size or width, 1)[:, :width]

    def factor(self, format, width, factors, super_factors=None):
        first = self.spread(factors, format.group_size, width)
        if super_factors is None:
            return first
        return first * self.spread(super_factors, format.super_size, width)

    def weights(self, format, packed):
        levels, width = self.levels(format, packed.values.byte()), packed.values.shape[1]
        if packed.zeros is not None:
            levels = levels - self.factor(format, width, packed.zeros)
        weights = levels * self.factor(format, width, packed.scales, packed.super_scales)
        if packed.mins is not None:
            weights = weights - self.factor(format, width, packed.mins, packed.super_mins)
        return weights if packed.order is None else weights[:, packed.order.argsort()]

    def inputs(self, format, x):
        if format.fp8_inputs:
            return rounded_in_groups(x, x.shape[1], 448, to_e4m3)
        if self.precision.rounds_packed_inputs and format.values != "fp8":
            return rounded_in_groups(x, 32, 32767 if format.bits == 8 else 127)
        return x

    def product(self, format, packed, x):
        return self.inputs(format, x.float()) @ self.weights(format, packed).T


class QuantizedLinear(Dequantizing, sdk.Linear):
    def pack(self, weights, biases=()):
        return tuple(map(self.packed, weights)), floats(biases)

    def __call__(self, params, x):
        weights, biases = params
        parts = zip(self.spec.formats, weights, biases or [0] * len(weights), strict=True)
        return tuple((self.product(form, each, x) + bias).to(x.dtype) for form, each, bias in parts)


class _MLP(Dequantizing):
    def mlp(self, weights, biases, x):
        def project(index, x):
            y = self.product(self.spec.formats[index], weights[index], x)
            return y + biases[index] if biases else y

        return project(-1, self.activate(*(project(i, x) for i in range(len(weights) - 1))))

    def activate(self, gate, up=1):
        return FUNCTIONS[self.spec.activation](gate) * up

    def pack(self, weights, biases=()):
        return tuple(map(self.packed, weights)), floats(biases)

    def __call__(self, params, x):
        return self.mlp(*params, x).to(x.dtype)


class QuantizedGatedMLP(_MLP, sdk.GatedMLP):
    pass


class QuantizedMLP(_MLP, sdk.MLP):
    pass


class QuantizedExperts(_MLP, sdk.Experts):
    def pack(self, experts):
        return tuple(tuple(map(self.packed, expert)) for expert in experts)

    def __call__(self, params, x, router_logits):
        logits = router_logits.float()
        is_chosen = (-logits).argsort(stable=True).argsort() < self.spec.top_k
        shares = logits.softmax(1) * is_chosen
        shares = shares / shares.sum(1, keepdim=True) if self.spec.renormalize else shares
        outputs = torch.stack([self.mlp(expert, (), x) for expert in params], 1)
        return (shares[..., None] * outputs).sum(1).to(x.dtype)


class QuantizedRoutedExperts(_MLP, sdk.RoutedExperts):
    def pack(self, experts):
        return tuple(_MLP.pack(self, *expert) for expert in experts)

    def activate(self, gate, up=None):
        if not (clamp := self.spec.clamp):
            return super().activate(gate, gate if up is None else up)
        gate, up = gate.clamp(max=clamp.limit), up.clamp(-clamp.limit, clamp.limit)
        return gate * (clamp.alpha * gate).sigmoid() * (up + 1)

    def __call__(self, params, x, routing):
        outputs = torch.stack([self.mlp(*expert, x) for expert in params], 1)
        chosen = outputs[torch.arange(len(x))[:, None], routing.expert_ids]
        return (routing.weights[..., None] * chosen).sum(1).to(x.dtype)


class QuantizedEmbedding(Dequantizing, sdk.Embedding):
    def pack(self, table):
        return self.packed(table)

    def share(self, head, head_params):
        return head_params[0][0] if isinstance(head, QuantizedLinear) else None

    def __call__(self, params, token_ids):
        rows = self.weights(self.spec.formats[0], params)[token_ids.long()]
        return rows.to(getattr(torch, self.precision.activations))


class Fp8Attention(PlainAttention):
    """Its scales are powers of two, where the portable op's are exact."""

    name = "acme"
    extras = PlainAttention.extras | {"fp8_kv"}
    code_type = E4M3

    @classmethod
    def why_unsupported(cls, spec, ops):
        return None if spec.kv_cache_type else "FP8 only"

    def bytes_per_block(self):
        return 2 * self.spec.block_size * self.spec.num_kv_heads * (self.spec.head_size + 4)

    def allocate(self, num_blocks):
        shape = num_blocks * self.spec.block_size + 1, self.spec.num_kv_heads
        codes = (torch.zeros(*shape, self.spec.head_size, dtype=torch.uint8) for _ in "kv")
        return tuple((each, torch.zeros(*shape, 1)) for each in codes)

    def scales(self, x):
        largest = x.abs().amax(2, keepdim=True).clamp(min=2**-100)
        return (largest / 448).log2().ceil().exp2()

    def codes(self, levels):
        return levels.to(self.code_type).view(torch.uint8)

    def write(self, k, v, kv, slots):
        for (codes, scales), new in zip(kv, (k.float(), v.float()), strict=True):
            scales[slots] = scale = self.scales(new)
            codes[slots] = self.codes(new / scale)

    def sequence(self, q, kv, table, length):
        wide = [codes.view(self.code_type).float() * scales for codes, scales in kv]
        return super().sequence(q, wide, table, length)


class RoundsInputs(SoundBackend):
    """With `--dtype auto` it rounds the inputs of its quantised products, as `cpu` does."""

    def precision(self):
        return replace(super().precision(), rounds_packed_inputs=self.config.dtype == "auto")


class QuantizingBackend(RoundsInputs):
    own_ops = (
        *(QuantizedLinear, QuantizedGatedMLP, QuantizedMLP, QuantizedEmbedding),
        *(QuantizedRoutedExperts, QuantizedExperts),
        Fp8Attention,
    )
