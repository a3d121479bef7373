"""Checks the ops of latent attention: `HeadLinear` and `LatentAttention`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.check import Checks, case
from ferrule.conformance.harness.attention import LatentHarness, Span, decode_span
from ferrule.conformance.harness.ops import OpHarness
from ferrule.conformance.reference import ops as reference
from ferrule.conformance.reference.quantized import weights_of
from ferrule.conformance.tiers.attention_cases import step_sizes
from ferrule.conformance.tiers.attention_storage import require_block_bytes, try_padding
from ferrule.conformance.tiers.ops.rowwise import Layer, sweep_layers, varied_rows
from ferrule.conformance.tiers.ops.sizes import GRID_ROWS, Cases, first_time, real_rows, sweep
from ferrule.core.contract.device import HostArray
from ferrule.core.contract.latent import (
    HeadLinear,
    HeadLinearSpec,
    LatentAttention,
    LatentAttentionSpec,
)

checks = Checks("ops")


@dataclass(frozen=True, slots=True)
class HeadLinearCase:
    """The rows and the heads with which to test a `HeadLinear`."""

    rows: int
    heads: int
    inputs: int
    outputs: int

    def __str__(self) -> str:
        return f"{self.rows} x {self.heads} heads of {self.inputs} into {self.outputs}"


def head_linear_layer(harness: OpHarness, each: HeadLinearCase) -> Layer:
    spec = HeadLinearSpec(num_heads=each.heads, in_features=each.inputs, out_features=each.outputs)
    op: HeadLinear[Any] = harness.op(HeadLinear, spec)
    stored: Any = harness.checkpoint((each.heads * each.outputs, each.inputs))[0]
    matrices = np.split(weights_of(stored), each.heads)

    def definition(x: HostArray) -> HostArray:
        return np.hstack(list(map(reference.linear, np.hsplit(x, each.heads), matrices)))

    x = varied_rows(harness, each.rows, each.heads * each.inputs)
    params = op.pack(stored.reshape(each.heads, each.outputs, each.inputs).copy())
    return Layer(op, definition, [x], params, width=each.heads * each.outputs)


@checks.add(
    "head-linear",
    rule="HeadLinear multiplies each head of a row by that head's matrix",
    cause="a matrix is transposed, or heads and rows change places around a batched product",
)
def head_linear(target: BackendUnderTest) -> str:
    cases = Cases(
        basic=[HeadLinearCase(3, 2, 19, 26)],
        quick=[HeadLinearCase(1, 16, 128, 512), HeadLinearCase(67, 3, 512, 128)],
        varied=[HeadLinearCase(9, 4, 64, 64), HeadLinearCase(17, 1, 100, 33)],
        sizes=[
            *(HeadLinearCase(rows, 3, 128, 512) for rows in real_rows(9)),
            *(HeadLinearCase(rows, 128, 512, 128) for rows in (1, 9)),
            HeadLinearCase(33, 20, 192, 257),
            HeadLinearCase(GRID_ROWS, 2, 16, 16),
        ],
    )
    return sweep_layers(target, HeadLinear, cases, head_linear_layer)


@dataclass(frozen=True, slots=True)
class LatentCase:
    """The heads with which to test a `LatentAttention`, and the lengths of a step's prompts."""

    heads: int
    latent: int
    rope: int
    lengths: tuple[int, ...] = (19,)

    @property
    def rows(self) -> int:
        return 1  # the harness cuts prompts to fit the step limits

    def spec(self, block_size: int) -> LatentAttentionSpec:
        return LatentAttentionSpec(
            num_heads=self.heads,
            latent_size=self.latent,
            rope_size=self.rope,
            scale=1.25 * (self.latent + self.rope) ** -0.5,
            block_size=block_size,
        )

    def __str__(self) -> str:
        count = len(self.lengths)
        lengths = f"prompts of {list(self.lengths)}" if count < 9 else f"{count} prompts"
        return f"{self.heads} heads of {self.latent} + {self.rope}, {lengths}"


def _try_prompts(ops: OpHarness, spec: LatentAttentionSpec, lengths: tuple[int, ...]) -> None:
    """Runs the prompts in shuffled blocks, and then a token of each."""
    needs = [length // spec.block_size + 1 for length in lengths]
    harness = LatentHarness(ops, spec, sum(needs))
    pages = np.split(ops.rng.permutation(harness.num_pages), np.cumsum(needs)[:-1])
    spans = [Span(harness.seq(own.tolist()), 0, n) for own, n in zip(pages, lengths, strict=True)]
    harness.run(*spans)
    harness.run(*(decode_span(span.seq, span.end) for span in spans))


def _try_serving(ops: OpHarness, spec: LatentAttentionSpec, unit: int) -> None:
    """Runs padded steps of sequences that share blocks, in a pool that is full of NaN."""
    harness = LatentHarness(ops, spec, unit // spec.block_size + 4)
    shared = unit // harness.page_size
    harness.poison()
    parent = harness.seq([*range(4, shared + 4), 1])  # block 0 pads tables, and stays NaN
    child, short = harness.branch(parent, shared, [2]), harness.seq([3])
    spans = [Span(child, unit, unit + 2), Span(parent, 0, unit + 1)]
    with case("in blocks of NaN, with a prefix that the same step writes"):
        harness.run(*(spans if harness.fits(spans) else spans[::-1]), padded=True)
    with case("inputs cut from wider arrays, between columns of NaN"):
        is_narrow = spec.num_heads * spec.latent_size <= 2048  # a slice takes a square matrix
        harness.run(Span(short, 0, 3), decode_span(parent, unit + 1), sliced=is_narrow)
    harness.run(decode_span(child, unit + 2), decode_span(short, 3), padded=True)


def _try_large_scores(ops: OpHarness, spec: LatentAttentionSpec) -> None:
    """Each query matches one earlier latent alone, and its rope part shifts all scores alike."""
    harness, length = LatentHarness(ops, spec, 9), 7
    seq, units = harness.seq(range(9)), np.eye(spec.latent_size, dtype=np.float32)
    rows, width = np.arange(length + 1), spec.num_heads * spec.latent_size
    seq.v[rows], seq.k[rows], seq.q[rows] = 16 * units[rows], 0, 0
    seq.q[rows, :width], seq.k[rows, 0] = np.tile(64 * units[rows // 2], spec.num_heads), 256
    for shift in (0, -64):
        seq.q[rows, width :: spec.rope_size] = shift
        with case(f"scores from {256 * shift * spec.scale:.0f}"):
            harness.run(Span(seq, 0, length))
            harness.run(decode_span(seq, length))


@checks.add(
    "latent-attention",
    rule="LatentAttention scores the latent and the rope part and averages the latent, under all "
    "the rules of paged attention",
    cause="the scale is taken from a size, the rope part is left out or is rotated again, stale "
    "slots are masked by a weight of 0, or padding writes to a real block",
)
def latent_attention(target: BackendUnderTest) -> str:
    real = LatentCase(16, 512, 64, (3, 70))
    cases = Cases(
        basic=[LatentCase(3, 64, 16)],
        quick=[real],
        varied=[LatentCase(5, 40, 10, (15, 16, 17)), real],
        sizes=[
            *(LatentCase(heads, 512, 64, (35, 2)) for heads in (1, 20, 64, 128)),
            LatentCase(4, 256, 32, (1, 259)),
            LatentCase(2, 64, 16, (2, 1, 3) * 43),
            LatentCase(2, 512, 64, (1100, 1)),
            LatentCase(1, 32, 16, (4099,)),
        ],
    )

    is_first = first_time(target.profile)

    def attempt(ops: OpHarness, each: LatentCase, every_way: bool) -> None:
        spec = each.spec(target.block_size)
        op: LatentAttention[Any] = ops.op(LatentAttention, spec)
        _try_prompts(ops, spec, each.lengths)
        if every_way and target.is_worth_trying(LatentAttention) and is_first(op):
            _try_serving(ops, spec, target.prefix_unit)
            _try_large_scores(ops, spec)
            try_padding(LatentHarness(ops, spec, 3, bucketed=False))
            require_block_bytes(ops, op)

    sequences, tokens = target.profile.pick((4, 80), (144, 4112))
    sizes = step_sizes(target, sequences, tokens)
    longest = max(tokens, target.sizes()["max_model_len"])
    return sweep(target, LatentAttention, cases, attempt, max_model_len=longest, **sizes)
