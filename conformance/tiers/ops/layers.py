"""The ops that models are made of."""

from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from ferrule.conformance.bench import Bench
from ferrule.conformance.check import Checks, NotClaimed, case, counted, require
from ferrule.conformance.compare import (
    OP_TOLERANCE,
    QUANTIZED_TOLERANCE,
    numpy_type,
    require_close,
    require_equal,
)
from ferrule.conformance.reference import ops as reference
from ferrule.conformance.target import Target
from ferrule.conformance.tiers.ops.rows import (
    Activated,
    Shape,
    activations,
    of_all_magnitudes,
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
class Product:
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
def linear(target: Target) -> str:
    def attempt(bench: Bench, shape: Product) -> None:
        spec = shape.spec
        op: Linear[Any] = bench.op(Linear, spec)
        spread = spec.in_features**-0.5
        weights = [bench.random(n, spec.in_features, spread=spread) for n in spec.out_features]
        biases = [bench.random(n) for n in spec.out_features]
        stored_as = numpy_type(("float32", "bfloat16", "float16")[shape.rows % 3])
        params = op.pack(
            [weight.astype(stored_as) for weight in weights],
            [bias.astype(stored_as) for bias in biases if spec.bias],
        )

        def definition(x: HostArray) -> Tree:
            pairs = zip(weights, biases, strict=True)
            return tuple(reference.linear(x, w, b if spec.bias else None) for w, b in pairs)

        x = bench.random(shape.rows, spec.in_features)
        try_rows(bench, op, definition, x, params=params, sliced=spec.in_features <= 600)

    always = [Product(1, LinearSpec(64, (64,))), Product(3, LinearSpec(38, (50, 7, 7), bias=True))]
    larger = [
        Product(8, LinearSpec(128, (256, 128, 128), bias=True)),
        Product(17, LinearSpec(100, (259,))),
        Product(1, LinearSpec(4100, (72,))),
        Product(131, LinearSpec(1100, (96, 96))),
    ]
    return target.sweep(Linear, target.profile.cases(always, larger), attempt)


@checks.add(
    "logits",
    rule="with `float32_logits`, a head gives float32 sums that were never rounded to 16 bits",
    cause="`LinearSpec.logits` is ignored, or a 16-bit result is widened afterwards",
)
def logits(target: Target) -> str:
    narrow = [dtype for dtype in target.dtypes if dtype != "float32"]
    with target.bench(target.config(dtype=(narrow or target.dtypes)[-1])) as bench:
        if not bench.precision.float32_logits:
            raise NotClaimed("logits have the type of the activations")
        op: Linear[Any] = bench.op(Linear, LinearSpec(64, (259,), logits=True))
        params = op.pack([weight := bench.random(259, 64)])
        for rows in (1, 3):
            with case(counted(rows, "row")):
                x = bench.random(rows, 64)
                (actual,) = bench.call(op, params, bench.put(x))
                require(actual.dtype == np.float32, "logits of type float32", actual.dtype)
                expected = reference.linear(x, weight, None)
                require_close("logits", actual, expected, OP_TOLERANCE["float32"])
        return f"from {bench.precision.activations}"


@checks.add(
    "quantization",
    rule="with each claimed quantization, Linear and GatedMLP stay near the exact result",
    cause="one scale for values of very different sizes, a sum that overflows, or a lost bias",
)
def quantization(target: Target) -> str:
    claimed = target.capabilities.quantizations
    if not claimed:
        target.require_refusal("int8", quantization="int8")
    for name in claimed:
        with target.bench(target.config(quantization=name)) as bench, case(name):
            tolerance = max(bench.tolerance, QUANTIZED_TOLERANCE[name])
            # Outputs and rows of very different sizes: each must be right on its own scale.
            gains = np.float32(4) ** (np.arange(70) % 4 - 3)
            weight, bias = bench.random(70, 200, spread=0.07), bench.random(70)
            op: Linear[Any] = bench.op(Linear, LinearSpec(200, (70,), bias=True))
            params = op.pack([weight * gains[:, None]], [bias * gains])
            gate, up, down = bench.random(3, 200, 200, spread=0.07)
            mlp: GatedMLP[Any] = bench.op(GatedMLP, GatedMLPSpec(200, 200, "silu"))
            mlp_params = mlp.pack([gate, up, down])
            for rows in (1, 40):
                x = bench.random(rows, 200) * gains[:rows, None] * 64
                (actual,) = bench.call(op, params, bench.put(x))
                expected = reference.linear(x, weight, bias)
                require_close("output", actual / gains, expected, tolerance)
                x = bench.random(rows, 200)
                gated = reference.activate("silu", x @ gate.T) * (x @ up.T)
                actual = bench.call(mlp, mlp_params, bench.put(x))
                require_close("MLP output", actual, gated @ down.T, 2 * tolerance)
    return " and ".join(claimed)


@checks.add(
    "embedding",
    rule="Embedding gives the table's rows, from its own params and from a tied head's",
    cause="the first or last row is misplaced, or `share` accepted a layout that is not its own",
)
def embedding(target: Target) -> str:
    def attempt(bench: Bench, shape: Shape) -> None:
        vocab_size = 259
        op: Embedding[Any] = bench.op(Embedding, EmbeddingSpec(vocab_size, shape.features))
        table = bench.random(vocab_size, shape.features)
        token_ids = bench.rng.integers(vocab_size, size=shape.rows)
        token_ids[0], token_ids[-1] = 0, vocab_size - 1
        rows = bench.call(op, op.pack(table), bench.put(token_ids))
        bench.require_activations("rows", rows, table[token_ids])
        head: Linear[Any] = bench.op(Linear, LinearSpec(shape.features, (vocab_size,)))
        if (shared := op.share(head, head.pack([table]))) is not None:
            with case("tied to the head"):
                rows = bench.call(op, shared, bench.put(token_ids))
                bench.require_activations("rows", rows, table[token_ids])

    return target.sweep(Embedding, shapes(target), attempt)


@checks.add(
    "rms-norm",
    rule="RMSNorm normalises each run of `size` features, be it a row or a head",
    cause="squares are summed in 16 bits, epsilon is misplaced, or a row is taken for one run",
)
def rms_norm(target: Target) -> str:
    def attempt(bench: Bench, shape: Shape) -> None:
        x = of_all_magnitudes(bench, shape)
        for size in (shape.features, shape.features // 2):
            with case(f"runs of {size}"):
                op: RMSNorm[Any] = bench.op(RMSNorm, NormSpec(size, _EPS))
                weight = bench.random(size)
                definition = partial(reference.rms_norm, weight=weight, eps=_EPS)
                try_rows(bench, op, definition, x, params=bench.put(weight, "float32"))

    return target.sweep(RMSNorm, shapes(target), attempt)


@checks.add(
    "rope",
    rule="Rope turns feature `i` of each head with feature `i + head_size / 2`, by the table's row",
    cause="neighbouring features are paired, or the row number is used for the position",
)
def rope(target: Target) -> str:
    def attempt(bench: Bench, shape: Shape) -> None:
        op: Rope[Any] = bench.op(Rope, shape.features)
        turns = np.exp(1j * bench.rng.uniform(0, 2 * np.pi, (300, shape.features // 2)))
        table = bench.put(np.hstack([turns.real, turns.imag]), "float32")
        positions = bench.rng.integers(len(turns), size=shape.rows)
        positions[-1] = len(turns) - 1
        try_rows(
            bench,
            lambda params, x: op(params[0], params[1], x),
            lambda x: reference.rope(x, turns[positions]),
            bench.random(shape.rows, 3 * shape.features),
            params=(table, bench.put(positions)),
        )

    heads = target.profile.cases([Shape(1, 64), Shape(3, 10)], [Shape(17, 80), Shape(67, 128)])
    return target.sweep(Rope, heads, attempt)


@checks.add(
    "gated-activation",
    rule="GatedActivation gives `activation(gate) * up`, for each function that it does not refuse",
    cause="the spec is ignored, gate and up are swapped, or the exponential overflows",
)
def gated_activation(target: Target) -> str:
    def attempt(bench: Bench, shape: Activated) -> None:
        op: GatedActivation[Any] = bench.op(GatedActivation, shape.function)
        gate, up = bench.random(2, shape.rows, shape.features, spread=2)
        gate[1:2, :2] = -200, 200
        try_rows(
            bench,
            lambda _, *inputs: op(*inputs),
            partial(reference.gated, shape.function),
            gate,
            up,
        )

    return target.sweep(GatedActivation, activations(target, "silu"), attempt)


@checks.add("add", rule="Add gives `x + y`", cause="a row stride is taken for the width")
def add(target: Target) -> str:
    def attempt(bench: Bench, shape: Shape) -> None:
        op: Add[Any] = bench.op(Add)
        x, y = bench.random(2, shape.rows, shape.features)
        try_rows(bench, lambda _, *inputs: op(*inputs), np.add, x, y)

    return target.sweep(Add, shapes(target), attempt)


@checks.add(
    "add-rms-norm",
    rule="AddRMSNorm gives the normalised sum, then the sum",
    cause="the two results are swapped, or squares are summed in 16 bits",
)
def add_rms_norm(target: Target) -> str:
    def attempt(bench: Bench, shape: Shape) -> None:
        op: AddRMSNorm[Any] = bench.op(AddRMSNorm, NormSpec(shape.features, _EPS))
        weight = bench.random(shape.features)

        def definition(x: HostArray, residual: HostArray) -> Tree:
            total = reference.wide(x) + residual
            return reference.rms_norm(total, weight, _EPS), total

        inputs = of_all_magnitudes(bench, shape), of_all_magnitudes(bench, shape)
        try_rows(bench, op, definition, *inputs, params=bench.put(weight, "float32"))

    return target.sweep(AddRMSNorm, shapes(target), attempt)


@checks.add(
    "gated-mlp",
    rule="GatedMLP gives `down(activation(gate(x)) * up(x))`",
    cause="gate and up are packed in the wrong order, or a bias is lost",
)
def gated_mlp(target: Target) -> str:
    def attempt(bench: Bench, shape: Activated) -> None:
        hidden, inner, has_bias = shape.features, shape.features * 3 // 2, shape.rows in (3, 5)
        op: GatedMLP[Any] = bench.op(
            GatedMLP, GatedMLPSpec(hidden, inner, shape.function, has_bias)
        )
        sizes = (inner, hidden), (inner, hidden), (hidden, inner)
        weights = [bench.random(*size, spread=size[1] ** -0.5) for size in sizes]
        biases = [bench.random(size[0]) * has_bias for size in sizes]

        def definition(x: HostArray) -> HostArray:
            gate, up = (reference.linear(x, weights[part], biases[part]) for part in (0, 1))
            return reference.linear(
                reference.gated(shape.function, gate, up), weights[2], biases[2]
            )

        params = op.pack(weights, biases if has_bias else ())
        try_rows(bench, op, definition, bench.random(shape.rows, hidden), params=params)

    return target.sweep(GatedMLP, activations(target, "silu"), attempt)


@checks.add(
    "take-rows",
    rule="TakeRows gives `x[indices]`, for indices in any order and with repeats",
    cause="the result is sized by `x` and not by the indices",
)
def take_rows(target: Target) -> str:
    def attempt(bench: Bench, shape: Shape) -> None:
        op: TakeRows[Any] = bench.op(TakeRows)
        x = bench.random(shape.rows, shape.features)
        sliced, guards = bench.put_between_guards(x)
        for source, count in product((bench.put(x), sliced), (1, shape.rows + 2)):
            indices = np.append(bench.rng.integers(shape.rows, size=count - 1), shape.rows - 1)
            rows = bench.call(op, source, bench.put(indices), guards=guards)
            bench.require_activations("rows", rows, x[indices])

    return target.sweep(TakeRows, shapes(target), attempt)


@checks.add(
    "results-last",
    rule="outside a graph, an op's result lasts for as long as it is held",
    cause="the op writes every result into one buffer",
)
def results_last(target: Target) -> str:
    with target.bench(target.config()) as bench:
        linear: Linear[Any] = bench.op(Linear, LinearSpec(64, (64,)))
        norm: RMSNorm[Any] = bench.op(RMSNorm, NormSpec(64, _EPS))
        matrix, scale = linear.pack([bench.random(64, 64)]), bench.put(bench.random(64), "float32")
        for op, params in ((linear, matrix), (norm, scale)):
            with case(op.kind):
                first = op(params, bench.put(bench.random(2, 64)))
                before = bench.get(first)
                bench.get(op(params, bench.put(bench.random(2, 64))))
                require_equal("the first result", leaves(bench.get(first))[0], leaves(before)[0])
    return "linear and rms_norm"
