"""Checks `Linear`, the LM head's float32 logits, and `Embedding`, which may share its matrix."""

from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import numpy as np

from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.check import Checks, NotClaimed, case
from ferrule.conformance.compare import op_tolerance
from ferrule.conformance.harness.ops import OpHarness
from ferrule.conformance.reference import ops as reference
from ferrule.conformance.reference.quantized import weights_of
from ferrule.conformance.schemes import Schemes, formats_in
from ferrule.conformance.tiers.ops.rowwise import (
    Layer,
    sweep_layers,
    try_layer,
    varied_rows,
)
from ferrule.conformance.tiers.ops.sizes import (
    GRID_ROWS,
    HIDDEN_SIZE,
    INNER_SIZE,
    PREFILL_ROWS,
    Cases,
    ladder,
    real_rows,
)
from ferrule.core.contract.device import HostArray
from ferrule.core.contract.ops import Embedding, EmbeddingSpec, Linear, LinearSpec
from ferrule.core.contract.quantized import Matrix
from ferrule.core.tree import Tree

checks = Checks("ops")


@dataclass(frozen=True, slots=True)
class LinearCase:
    """A row count and a spec with which to test `Linear`."""

    rows: int
    spec: LinearSpec
    gain: float = 1
    """A power of two that scales the weights, unless the precision has float16 in it."""

    def __str__(self) -> str:
        spec, gain = self.spec, f", weights times {self.gain:.1g}" * (self.gain != 1)
        notes = (
            ", with bias" * spec.bias + ", sensitive" * spec.sensitive + ", a head" * spec.logits
        )
        return f"{self.rows} x {spec.in_features} into {list(spec.out_features)}{notes}{gain}"


def product(rows: int, inputs: int, *outputs: int, gain: float = 1, **options: Any) -> LinearCase:
    return LinearCase(rows, LinearSpec(inputs, outputs, **options), gain)


def linear_layer(harness: OpHarness, each: LinearCase) -> Layer:
    spec, count = each.spec, len(each.spec.out_features)
    op: Linear[Any] = harness.op(Linear, spec)
    shapes: list[tuple[int, ...]] = [(size, spec.in_features) for size in spec.out_features]
    tensors = harness.checkpoint(*shapes, *[shape[:1] for shape in shapes if spec.bias])
    weights, biases = tensors[:count], tensors[count:]
    x, first = varied_rows(harness, each.rows, spec.in_features), weights[0]
    # Products of one sign make a sum that stalls in 16 bits, or overflows a narrow integer.
    first[0] = abs(first[0])
    if len(first) > 16:
        step = 2.0 ** -((spec.in_features.bit_length() + 1) // 2)  # so that float32 sums it exactly
        first[1], first[2] = 0, -abs(first[2])
        first[3] = np.where(x[min(2, each.rows - 1)] < 0, -1, 1) * step
    if each.gain != 1 and "float16" not in (
        harness.precision.weights,
        harness.precision.activations,
    ):
        weights = [weight.astype(np.float32) * each.gain for weight in weights]
    if min(spec.out_features) == 1:  # a lone output has no row to be judged against if it cancels
        x = abs(x)

    def definition(x: HostArray) -> Tree:
        return tuple(reference.linear(x, *pair) for pair in zip_longest(weights, biases))

    dtype = harness.logits_type if spec.logits else harness.precision.activations
    precision = replace(harness.precision, activations=dtype)
    if spec.sensitive:
        precision = replace(precision, quantization=None)
    return Layer(
        op,
        definition,
        [x],
        pack_copies(op, weights, biases),
        dtype=dtype,
        tolerance=op_tolerance(precision, Linear.kind),
        width=sum(spec.out_features),
    )


def pack_copies(op: Any, weights: list[Matrix], biases: list[HostArray]) -> Tree:
    """Packs copies of the tensors, so that a `pack` that changes them cannot change the answer."""
    return op.pack(deepcopy(weights), deepcopy(biases))


def linear_sizes() -> list[LinearCase]:
    """Returns ladders over the inputs and the outputs, and then the far end of each axis."""
    sizes = [product(rows, 128, 128, gain=gain) for rows in (1, 9) for gain in (2**-24, 2**24)]
    for index, shape in enumerate(ladder()):
        rows, width = shape.rows, shape.features
        other = 128 if max(rows, width) <= 2048 else 64
        sizes.append(product(rows, width, other, bias=index % 2 == 0))
        if width > 128 or width % 64:
            sizes.append(product(rows, other, width, bias=index % 2 == 1))
    # Libraries choose a kernel by all three sizes. The one op meets many rows, and then few.
    sizes += [product(rows, 1024, 512, 256, 256) for rows in reversed(real_rows(10))]
    return [
        *sizes,
        *(product(rows, 32_896, 64) for rows in (1, 5, 67)),
        product(GRID_ROWS, 32, 32),
    ]


@checks.add(
    "linear",
    rule="Linear gives `x @ weight.T + bias` for each weight, packed from any float type",
    cause="a tail that is no whole tile, a row stride taken for the width, or a 16-bit sum",
)
def linear(target: BackendUnderTest) -> str:
    cases = Cases(
        basic=[product(1, 64, 64), product(3, 38, 50, 7, 7, bias=True)],
        quick=[
            product(5, 8320, 64),
            product(16, 2048, 128, bias=True),
            product(259, 128, 128, 64, 64, bias=True),
        ],
        varied=[
            product(5, 128, 1),
            product(9, 128, 256, 128, 128, bias=True),
            product(9, 256, 8, sensitive=True),
            product(9, 128, 384, logits=True),
            product(11, 128, 128, 64, 192, 64, 128),
            product(17, 100, 259),
            product(35, 256, 128, 128),
            product(131, 1100, 96, 96, bias=True),
        ],
        sizes=[
            *linear_sizes(),
            product(1, 64, 65_664, logits=True),
            product(2, 64, 262_272, logits=True),
            product(129, 64, 131_200, logits=True),  # a full decode batch: over 2**24 logits
            product(2, 4096, 4096, 128, 128),
        ],
        edges=[product(PREFILL_ROWS, 128, INNER_SIZE), product(PREFILL_ROWS, INNER_SIZE, 128)],
    )
    return sweep_layers(target, Linear, cases, linear_layer)


@checks.add(
    "logits",
    rule="with `float32_logits`, a head or a router gives float32 sums, never rounded to 16 bits",
    cause="`LinearSpec.logits` is ignored, or a 16-bit result is widened afterwards",
)
def logits(target: BackendUnderTest) -> str:
    narrow = [dtype for dtype in target.dtypes if dtype != "float32"]
    with target.op_harness(target.config(dtype=(narrow or target.dtypes)[-1])) as harness:
        if not harness.precision.float32_logits:
            raise NotClaimed("logits have the type of the activations")
        heads = target.profile.cases(
            [
                *(product(rows, 64, 259, logits=True) for rows in (1, 3)),
                product(3, 64, 6, sensitive=True, logits=True),  # a router
            ],
            [
                product(3, 128, 256, bias=True, logits=True),
                *(product(rows, 128, 512, logits=True) for rows in real_rows(10)),
                product(3, 4224, 256, logits=True),
                product(2, 64, 131_200, logits=True),
            ],
        )
        for head in heads:
            with case(str(head)):
                try_layer(harness, linear_layer(harness, head))
        return f"from {harness.precision.activations}"


@dataclass(frozen=True, slots=True)
class EmbeddingCase:
    """A number of tokens and a table's shape with which to test `Embedding`."""

    rows: int
    vocab_size: int
    hidden_size: int
    tied: bool = False

    def __str__(self) -> str:
        tied = ", tied to the head" * self.tied
        return f"{self.rows} rows of a table of {self.vocab_size} x {self.hidden_size}{tied}"


def telling_ids(harness: OpHarness, count: int, limit: int) -> HostArray:
    """Returns random indices below `limit`, with the last, 0, and those around powers of two."""
    edges = [2**power + step for power in range(limit.bit_length(), 0, -1) for step in (1, 0, -1)]
    chosen = [limit - 1, 0, *(edge for edge in edges if edge < limit)][: (count + 2) * 2 // 3]
    drawn = harness.rng.integers(limit, size=count)
    drawn[harness.rng.permutation(count)[: len(chosen)]] = chosen[:count]
    return drawn


def embedding_layer(harness: OpHarness, each: EmbeddingCase, schemes: Schemes = ()) -> Layer:
    vocab_size, hidden_size, formats = each.vocab_size, each.hidden_size, formats_in(schemes)
    op: Embedding[Any] = harness.op(Embedding, EmbeddingSpec(vocab_size, hidden_size, formats))
    (stored,) = harness.checkpoint((vocab_size, hidden_size), schemes=schemes)
    table, source, params = weights_of(stored), deepcopy(stored), None
    if each.tied:
        spec = LinearSpec(hidden_size, (vocab_size,), logits=True, formats=formats)
        head: Linear[Any] = harness.op(Linear, spec)
        head_params = head.pack([source])
        params = op.share(head, head_params)
        with case("the head, after `share`"):
            x = harness.values(1, hidden_size)
            layer = Layer(head, lambda x: reference.linear(x, table), [x], head_params)
            tolerance = op_tolerance(harness.precision, Linear.kind, formats)
            try_layer(harness, replace(layer, dtype=harness.logits_type, tolerance=tolerance))
    return Layer(
        op,
        lambda token_ids: reference.to_f64(table[token_ids]),
        [telling_ids(harness, each.rows, vocab_size)],
        op.pack(source) if params is None else params,
        width=hidden_size,
    )


@checks.add(
    "embedding",
    rule="Embedding gives the table's rows, from its own params and from a tied head's",
    cause="an id or an offset loses bits, or `share` accepted a layout that is not its own",
)
def embedding(target: BackendUnderTest) -> str:
    cases = Cases(
        basic=[EmbeddingCase(1, 259, 64), EmbeddingCase(3, 259, 38, tied=True)],
        quick=[EmbeddingCase(259, 65_664, 16), EmbeddingCase(3, 128, 5120, tied=True)],
        varied=[EmbeddingCase(9, 256, 128, tied=True), EmbeddingCase(67, 259, 576)],
        sizes=[
            # The vocabulary climbs with the rows, so that the tables stay small.
            *(
                EmbeddingCase(
                    shape.rows,
                    max(shape.rows, 64 if shape.features % 64 == 0 else 33),
                    shape.features,
                    tied=index % 2 == 1,
                )
                for index, shape in enumerate(ladder())
            ),
            EmbeddingCase(GRID_ROWS, 32_769, 32),
            EmbeddingCase(67, 131_073, 32, tied=True),
            EmbeddingCase(67, 262_272, 64),
        ],
        edges=[EmbeddingCase(PREFILL_ROWS, 64, HIDDEN_SIZE)],
    )
    return sweep_layers(target, Embedding, cases, embedding_layer)
