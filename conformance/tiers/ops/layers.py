"""Checks the ops that every decoder needs."""

from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.check import Checks, NotClaimed, case, pluralize, require
from ferrule.conformance.compare import (
    OP_TOLERANCE,
    QUANTIZED_TOLERANCE,
    numpy_type,
    require_close,
    require_equal,
)
from ferrule.conformance.harness.ops import OpHarness
from ferrule.conformance.reference import ops as reference
from ferrule.conformance.tiers.ops.rowwise import (
    ActivationCase,
    Shape,
    activations,
    mixed_magnitudes,
    shapes,
    try_rows,
)
from ferrule.core.contract.device import HostArray
from ferrule.core.contract.fused import AddRMSNorm, GatedMLP, GatedMLPSpec
from ferrule.core.contract.ops import (
    Add,
    Embedding,
    EmbeddingSpec,
    GatedActivation,
    Linear,
    LinearSpec,
    NormSpec,
    RMSNorm,
    Rope,
    TakeRows,
)
from ferrule.core.tree import Tree, leaves

checks = Checks("ops")

_EPS = 1e-5


@dataclass(frozen=True, slots=True)
class LinearCase:
    """A row count and a spec with which to test `Linear`."""

    rows: int
    spec: LinearSpec

    def __str__(self) -> str:
        outputs, bias = self.spec.out_features, ", with bias" * self.spec.bias
        return f"{self.rows} x {self.spec.in_features} into {list(outputs)}{bias}"


@checks.add(
    "linear",
    rule="Linear gives `x @ weight.T + bias` for each weight, packed from any float type",
    cause="a tail that is no whole tile, a row stride taken for the width, or a 16-bit sum",
)
def linear(target: BackendUnderTest) -> str:
    def attempt(harness: OpHarness, shape: LinearCase) -> None:
        spec = shape.spec
        op: Linear[Any] = harness.op(Linear, spec)
        std = spec.in_features**-0.5
        weights = [harness.random(n, spec.in_features, std=std) for n in spec.out_features]
        biases = [harness.random(n) for n in spec.out_features]
        stored_as = numpy_type(("float32", "bfloat16", "float16")[shape.rows % 3])
        params = op.pack(
            [weight.astype(stored_as) for weight in weights],
            [bias.astype(stored_as) for bias in biases if spec.bias],
        )

        def definition(x: HostArray) -> Tree:
            pairs = zip(weights, biases, strict=True)
            return tuple(reference.linear(x, w, b if spec.bias else None) for w, b in pairs)

        x = harness.random(shape.rows, spec.in_features)
        try_rows(harness, op, definition, x, params=params, sliced=spec.in_features <= 600)

    always = [
        LinearCase(1, LinearSpec(64, (64,))),
        LinearCase(3, LinearSpec(38, (50, 7, 7), bias=True)),
    ]
    larger = [
        LinearCase(8, LinearSpec(128, (256, 128, 128), bias=True)),
        LinearCase(17, LinearSpec(100, (259,))),
        LinearCase(1, LinearSpec(4100, (72,))),
        LinearCase(131, LinearSpec(1100, (96, 96))),
    ]
    return target.sweep(Linear, target.profile.cases(always, larger), attempt)


@checks.add(
    "logits",
    rule="with `float32_logits`, a head gives float32 sums that were never rounded to 16 bits",
    cause="`LinearSpec.logits` is ignored, or a 16-bit result is widened afterwards",
)
def logits(target: BackendUnderTest) -> str:
    narrow = [dtype for dtype in target.dtypes if dtype != "float32"]
    with target.op_harness(target.config(dtype=(narrow or target.dtypes)[-1])) as harness:
        if not harness.precision.float32_logits:
            raise NotClaimed("logits have the type of the activations")
        op: Linear[Any] = harness.op(Linear, LinearSpec(64, (259,), logits=True))
        params = op.pack([weight := harness.random(259, 64)])
        for rows in (1, 3):
            with case(pluralize(rows, "row")):
                x = harness.random(rows, 64)
                (actual,) = harness.call(op, params, harness.put(x))
                require(actual.dtype == np.float32, "logits of type float32", actual.dtype)
                expected = reference.linear(x, weight, None)
                require_close("logits", actual, expected, OP_TOLERANCE["float32"])
        return f"from {harness.precision.activations}"


@checks.add(
    "quantization",
    rule="with each claimed quantization, Linear and GatedMLP stay near the exact result",
    cause="one scale for values of very different sizes, a sum that overflows, or a lost bias",
)
def quantization(target: BackendUnderTest) -> str:
    claimed = target.capabilities.quantizations
    if not claimed:
        target.require_refusal("int8", quantization="int8")
    for name in claimed:
        with target.op_harness(target.config(quantization=name)) as harness, case(name):
            tolerance = max(harness.tolerance, QUANTIZED_TOLERANCE[name])
            # Outputs and rows of very different sizes: each must be right on its own scale.
            gains = np.float32(4) ** (np.arange(70) % 4 - 3)
            weight, bias = harness.random(70, 200, std=0.07), harness.random(70)
            op: Linear[Any] = harness.op(Linear, LinearSpec(200, (70,), bias=True))
            params = op.pack([weight * gains[:, None]], [bias * gains])
            gate, up, down = harness.random(3, 200, 200, std=0.07)
            mlp: GatedMLP[Any] = harness.op(GatedMLP, GatedMLPSpec(200, 200, "silu"))
            mlp_params = mlp.pack([gate, up, down])
            for rows in (1, 40):
                x = harness.random(rows, 200) * gains[:rows, None] * 64
                (actual,) = harness.call(op, params, harness.put(x))
                expected = reference.linear(x, weight, bias)
                require_close("output", actual / gains, expected, tolerance)
                x = harness.random(rows, 200)
                gated = reference.activate("silu", x @ gate.T) * (x @ up.T)
                actual = harness.call(mlp, mlp_params, harness.put(x))
                require_close("MLP output", actual, gated @ down.T, 2 * tolerance)
    return " and ".join(claimed)


@checks.add(
    "embedding",
    rule="Embedding gives the table's rows, from its own params and from a tied head's",
    cause="the first or last row is misplaced, or `share` accepted a layout that is not its own",
)
def embedding(target: BackendUnderTest) -> str:
    def attempt(harness: OpHarness, shape: Shape) -> None:
        vocab_size = 259
        op: Embedding[Any] = harness.op(Embedding, EmbeddingSpec(vocab_size, shape.features))
        table = harness.random(vocab_size, shape.features)
        token_ids = harness.rng.integers(vocab_size, size=shape.rows)
        token_ids[0], token_ids[-1] = 0, vocab_size - 1
        rows = harness.call(op, op.pack(table), harness.put(token_ids))
        harness.require_activations("rows", rows, table[token_ids])
        head: Linear[Any] = harness.op(Linear, LinearSpec(shape.features, (vocab_size,)))
        if (shared := op.share(head, head.pack([table]))) is not None:
            with case("tied to the head"):
                rows = harness.call(op, shared, harness.put(token_ids))
                harness.require_activations("rows", rows, table[token_ids])

    return target.sweep(Embedding, shapes(target), attempt)


@checks.add(
    "rms-norm",
    rule="RMSNorm normalises each run of `size` features, be it a row or a head",
    cause="squares are summed in 16 bits, epsilon is misplaced, or a row is taken for one run",
)
def rms_norm(target: BackendUnderTest) -> str:
    def attempt(harness: OpHarness, shape: Shape) -> None:
        x = mixed_magnitudes(harness, shape)
        for size in (shape.features, shape.features // 2):
            with case(f"runs of {size}"):
                op: RMSNorm[Any] = harness.op(RMSNorm, NormSpec(size, _EPS))
                weight = harness.random(size)
                definition = partial(reference.rms_norm, weight=weight, eps=_EPS)
                try_rows(harness, op, definition, x, params=harness.put(weight, "float32"))

    return target.sweep(RMSNorm, shapes(target), attempt)


@checks.add(
    "rope",
    rule="Rope turns feature `i` of each head with feature `i + head_size / 2`, by the table's row",
    cause="neighbouring features are paired, or the row number is used for the position",
)
def rope(target: BackendUnderTest) -> str:
    def attempt(harness: OpHarness, shape: Shape) -> None:
        op: Rope[Any] = harness.op(Rope, shape.features)
        freqs_cis = np.exp(1j * harness.rng.uniform(0, 2 * np.pi, (300, shape.features // 2)))
        table = harness.put(np.hstack([freqs_cis.real, freqs_cis.imag]), "float32")
        positions = harness.rng.integers(len(freqs_cis), size=shape.rows)
        positions[-1] = len(freqs_cis) - 1
        try_rows(
            harness,
            lambda params, x: op(params[0], params[1], x),
            lambda x: reference.rope(x, freqs_cis[positions]),
            harness.random(shape.rows, 3 * shape.features),
            params=(table, harness.put(positions)),
        )

    heads = target.profile.cases([Shape(1, 64), Shape(3, 10)], [Shape(17, 80), Shape(67, 128)])
    return target.sweep(Rope, heads, attempt)


@checks.add(
    "gated-activation",
    rule="GatedActivation gives `activation(gate) * up`, for each function that it does not refuse",
    cause="the spec is ignored, gate and up are swapped, or the exponential overflows",
)
def gated_activation(target: BackendUnderTest) -> str:
    def attempt(harness: OpHarness, shape: ActivationCase) -> None:
        op: GatedActivation[Any] = harness.op(GatedActivation, shape.function)
        gate, up = harness.random(2, shape.rows, shape.features, std=2)
        gate[1:2, :2] = -200, 200
        try_rows(
            harness,
            lambda _, *inputs: op(*inputs),
            partial(reference.gated, shape.function),
            gate,
            up,
        )

    return target.sweep(GatedActivation, activations(target, "silu"), attempt)


@checks.add("add", rule="Add gives `x + y`", cause="a row stride is taken for the width")
def add(target: BackendUnderTest) -> str:
    def attempt(harness: OpHarness, shape: Shape) -> None:
        op: Add[Any] = harness.op(Add)
        x, y = harness.random(2, shape.rows, shape.features)
        try_rows(harness, lambda _, *inputs: op(*inputs), np.add, x, y)

    return target.sweep(Add, shapes(target), attempt)


@checks.add(
    "add-rms-norm",
    rule="AddRMSNorm gives the normalised sum, then the sum",
    cause="the two results are swapped, or squares are summed in 16 bits",
)
def add_rms_norm(target: BackendUnderTest) -> str:
    def attempt(harness: OpHarness, shape: Shape) -> None:
        op: AddRMSNorm[Any] = harness.op(AddRMSNorm, NormSpec(shape.features, _EPS))
        weight = harness.random(shape.features)

        def definition(x: HostArray, residual: HostArray) -> Tree:
            total = reference.to_f64(x) + residual
            return reference.rms_norm(total, weight, _EPS), total

        inputs = mixed_magnitudes(harness, shape), mixed_magnitudes(harness, shape)
        try_rows(harness, op, definition, *inputs, params=harness.put(weight, "float32"))

    return target.sweep(AddRMSNorm, shapes(target), attempt)


@checks.add(
    "gated-mlp",
    rule="GatedMLP gives `down(activation(gate(x)) * up(x))`",
    cause="gate and up are packed in the wrong order, or a bias is lost",
)
def gated_mlp(target: BackendUnderTest) -> str:
    def attempt(harness: OpHarness, shape: ActivationCase) -> None:
        hidden, inner, has_bias = shape.features, shape.features * 3 // 2, shape.rows in (3, 5)
        op: GatedMLP[Any] = harness.op(
            GatedMLP, GatedMLPSpec(hidden, inner, shape.function, has_bias)
        )
        sizes = (inner, hidden), (inner, hidden), (hidden, inner)
        weights = [harness.random(*size, std=size[1] ** -0.5) for size in sizes]
        biases = [harness.random(size[0]) * has_bias for size in sizes]

        def definition(x: HostArray) -> HostArray:
            gate, up = (reference.linear(x, weights[part], biases[part]) for part in (0, 1))
            return reference.linear(
                reference.gated(shape.function, gate, up), weights[2], biases[2]
            )

        params = op.pack(weights, biases if has_bias else ())
        try_rows(harness, op, definition, harness.random(shape.rows, hidden), params=params)

    return target.sweep(GatedMLP, activations(target, "silu"), attempt)


@checks.add(
    "take-rows",
    rule="TakeRows gives `x[indices]`, for indices in any order and with repeats",
    cause="the result is sized by `x` and not by the indices",
)
def take_rows(target: BackendUnderTest) -> str:
    def attempt(harness: OpHarness, shape: Shape) -> None:
        op: TakeRows[Any] = harness.op(TakeRows)
        x = harness.random(shape.rows, shape.features)
        sliced, guards = harness.put_between_guards(x)
        for source, count in product((harness.put(x), sliced), (1, shape.rows + 2)):
            indices = np.append(harness.rng.integers(shape.rows, size=count - 1), shape.rows - 1)
            rows = harness.call(op, source, harness.put(indices), guards=guards)
            harness.require_activations("rows", rows, x[indices])

    return target.sweep(TakeRows, shapes(target), attempt)


@checks.add(
    "results-last",
    rule="outside a graph, an op's result lasts for as long as it is held",
    cause="the op writes every result into one buffer",
)
def results_last(target: BackendUnderTest) -> str:
    with target.op_harness(target.config()) as harness:
        linear: Linear[Any] = harness.op(Linear, LinearSpec(64, (64,)))
        norm: RMSNorm[Any] = harness.op(RMSNorm, NormSpec(64, _EPS))
        matrix, scale = (
            linear.pack([harness.random(64, 64)]),
            harness.put(harness.random(64), "float32"),
        )
        for op, params in ((linear, matrix), (norm, scale)):
            with case(op.kind):
                first = op(params, harness.put(harness.random(2, 64)))
                before = harness.get(first)
                harness.get(op(params, harness.put(harness.random(2, 64))))
                require_equal("the first result", leaves(harness.get(first))[0], leaves(before)[0])
    return "linear and rms_norm"
