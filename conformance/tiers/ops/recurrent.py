"""Checks the ops that keep a state for each sequence: `ShortConv` and `LinearAttention`."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.check import Checks, case
from ferrule.conformance.compare import OP_TOLERANCE, SCAN_TOLERANCE
from ferrule.conformance.harness.ops import OpHarness, exact_in
from ferrule.conformance.harness.recurrent import RecurrentLayer, StateHarness, StateRow
from ferrule.conformance.reference import recurrent as reference
from ferrule.conformance.tiers.attention_cases import step_sizes
from ferrule.conformance.tiers.attention_storage import require_block_bytes
from ferrule.conformance.tiers.ops.sizes import Cases, first_time, sweep
from ferrule.core.config import Activation
from ferrule.core.contract.device import HostArray
from ferrule.core.contract.graphs import StepShape
from ferrule.core.contract.ops import Op
from ferrule.core.contract.recurrent import (
    LinearAttention,
    LinearAttentionParams,
    LinearAttentionSpec,
    ShortConv,
    ShortConvParams,
    ShortConvSpec,
)

checks = Checks("ops")

_STATE_FAULTS = (
    "a new sequence reads its block or zeroes it by a product, the source is written, a snapshot "
    "is taken at another token, or block -1 wraps to a real one"
)
_EDGES = 63, 64, 65, 1, 2, 3, 129
"""Prompt lengths around the chunks of a scan, and shorter than a convolution."""


@dataclass(frozen=True, slots=True)
class RecurrentCase:
    """An op's spec, and the lengths of the prompts that share a step, if any."""

    spec: ShortConvSpec | LinearAttentionSpec
    lengths: tuple[int, ...] = ()

    @property
    def rows(self) -> int:
        return 1  # the harness cuts prompts to fit the step limits

    def __str__(self) -> str:
        spec, count = self.spec, len(self.lengths)
        lengths = f", prompts of {list(self.lengths)}" if count < 9 else f", {count} prompts"
        lengths *= count > 0
        if isinstance(spec, ShortConvSpec):
            return f"{spec.channels} channels of {spec.kernel_size}, {spec.activation}{lengths}"
        heads = f"{spec.num_key_heads}/{spec.num_value_heads} heads"
        limits = f", dt in {spec.dt_limits}" * (spec.dt_limits[0] > 0)
        return f"{spec.rule}, {heads} of {spec.key_size} x {spec.value_size}{limits}{lengths}"


def conv(channels: int, kernel_size: int = 4, function: Activation = "silu") -> ShortConvSpec:
    return ShortConvSpec(channels=channels, kernel_size=kernel_size, activation=function)


def _scan(
    rule: Any, key_heads: int, value_heads: int, key_size: int, value_size: int, **options: Any
) -> LinearAttentionSpec:
    return LinearAttentionSpec(
        rule=rule,
        num_key_heads=key_heads,
        num_value_heads=value_heads,
        key_size=key_size,
        value_size=value_size,
        **options,
    )


delta, mamba2 = partial(_scan, "gated_delta"), partial(_scan, "mamba2")


def _conv_layer(harness: OpHarness, spec: ShortConvSpec) -> RecurrentLayer:
    op: ShortConv[Any] = harness.op(ShortConv, spec)
    weight = harness.rng.normal(0, 0.7, (spec.kernel_size, spec.channels)).astype(np.float32)
    bias = harness.rng.standard_normal(spec.channels, np.float32)
    params = ShortConvParams(harness.put(weight, "float32"), harness.put(bias, "float32"))
    return RecurrentLayer(
        op,
        partial(op, params),
        partial(reference.short_conv, weight, bias, spec.activation),
        lambda tokens: [harness.values(tokens, spec.channels)],
        OP_TOLERANCE[harness.precision.activations],
    )


def _scan_layer(harness: OpHarness, spec: LinearAttentionSpec) -> RecurrentLayer:
    op: LinearAttention[Any] = harness.op(LinearAttention, spec)
    rng, heads, is_delta = harness.rng, spec.num_value_heads, spec.rule == "gated_delta"
    dtype, keys = harness.precision.activations, spec.widths[0]
    # Some heads remember hundreds of tokens, and some only a few.
    vectors = [rng.permutation(np.geomspace(0.01, 2, heads)), rng.uniform(-1.5, 0, heads)]
    vectors += [] if is_delta else [rng.uniform(0.5, 2, heads)]
    on_host = LinearAttentionParams(*(each.astype(np.float32) for each in vectors))
    params = LinearAttentionParams(*(harness.put(each, "float32") for each in vectors))

    def draw(tokens: int) -> list[HostArray]:
        qkv = harness.values(tokens, sum(spec.widths))
        # As after a SiLU, they lean one way. So no `q @ k` cancels to its rounding error.
        qkv[:, : 2 * keys] += 0.5
        if is_delta:  # the norm's epsilon counts for these
            qkv[3::7, :keys] /= 2**11
            qkv[4::7, keys : 2 * keys] /= 2**11
        return [exact_in(qkv, dtype), *(harness.values(tokens, heads) for _ in range(1 + is_delta))]

    def run_mamba2(qkv: Any, a: Any, state: Any, meta: Any) -> Any:
        return op(params, qkv, a, None, state, meta)

    return RecurrentLayer(
        op,
        partial(op, params) if is_delta else run_mamba2,
        partial(reference.linear_attention, spec, on_host),
        draw,
        max(OP_TOLERANCE[dtype], SCAN_TOLERANCE),
    )


def recurrent_layer(
    harness: OpHarness, spec: ShortConvSpec | LinearAttentionSpec
) -> RecurrentLayer:
    if isinstance(spec, ShortConvSpec):
        return _conv_layer(harness, spec)
    return _scan_layer(harness, spec)


def _try_prompts(ops: OpHarness, each: RecurrentCase) -> None:
    """Runs the prompts with a snapshot somewhere in each, then a token on every state."""
    count = len(each.lengths)
    harness = StateHarness(ops, recurrent_layer(ops, each.spec), 2 * count)
    blocks = ops.rng.permutation(2 * count).tolist()
    harness.run(
        *(
            harness.row(length, -1, blocks[index], blocks[count + index], (2 * length + 2) // 3)
            for index, length in enumerate(each.lengths)
        )
    )
    harness.go_on(*blocks)


def _try_serving(ops: OpHarness, each: RecurrentCase) -> None:
    """Uses six blocks in each way that the scheduler does, changing one thing at a time.

    Its steps have only two shapes, since a backend may compile each.
    """
    harness = StateHarness(ops, recurrent_layer(ops, each.spec), 6, least=(2, 11))
    row, run, go_on = harness.row, harness.run, harness.go_on

    def nan(tokens: int, *blocks: int) -> StateRow:
        spoiled = row(tokens, -1, *blocks)
        return replace(spoiled, inputs=[x * np.nan for x in spoiled.inputs])

    run(row(9, -1, 0), row(2, -1, 5))
    with case("further chunks and decodes", "the state that a chunk leaves is wrong, or not read"):
        run(row(2, 0, 0), row(9, 5, 5))
        go_on(5, 0)
        run(row(10, 0, 0), row(1, 5, 5))
    with case("from one source to two targets", "`sources` is ignored, or its block is written"):
        run(row(9, 0, 1), row(2, 0, 2))
        go_on(1, 2)
        run(row(1, 0, 3), row(1, 5, 4))
        go_on(3, 4)
        go_on(0, 5)
    with case("after snapshots", "a snapshot is left out, or is taken after another token"):
        for rows in (
            (row(9, 0, 0, 1, 5), row(2, 5, 5, 2, 2)),
            (row(9, 0, 0, 1, 1), row(2, -1, 5, 2, 1)),
            (row(1, 0, 0, 1, 1), row(1, 3, 5, 2, 1)),
        ):
            run(*rows)
            go_on(1, 2)
            go_on(0, 5)
    with case("beside a sequence of NaN", "a tile reads the next row, if only to scale it by 0"):
        run(nan(2, 1, 2, 1), row(9, 0, 0))
        run(row(2, 5, 5), nan(9, 3, 4, 9))
        go_on(1, 0)
    with case("new sequences in blocks of NaN", "a block is not cleared, or only by a product"):
        run(row(10, -1, 1, 2, 4), row(1, -1, 3))
        go_on(1, 3)
    with case("after padded steps", "padding's block, -1, is used as an index or clamped to 0"):
        for decode_only in (True, False):
            harness.step([], StepShape(2 if decode_only else 11, 2, 1, decode_only))
        run(row(6, 2, 2))
        go_on(1)
        go_on(0, 5)
        go_on(1, 2)
    with case("inputs cut from wider arrays", "a row stride is taken for the width"):
        run(row(10, 0, 0), row(1, 5, 5), sliced=True)
        run(row(1, 0, 0), row(1, 5, 5), sliced=True)
    with case("another layer of the same op", "the op keeps a layer's params or states"):
        StateHarness(ops, recurrent_layer(ops, each.spec), 6).run(row(9, -1, 0), row(2, -1, 5))
        go_on(0, 5)
    require_block_bytes(ops, harness.layer.op)


def _try_extremes(ops: OpHarness, spec: LinearAttentionSpec) -> None:
    """Runs the prompts on which an algorithm by chunks overflows or loses its precision."""
    harness, keys = StateHarness(ops, _scan_layer(ops, spec), 6), spec.widths[0]
    alike, decayed = harness.row(70, -1, 0), harness.row(70, -1, 5)
    qkv, a, *b = alike.inputs
    nearly_one_key = qkv[0, keys : 2 * keys] + qkv[:, keys : 2 * keys] / 16
    qkv[:, keys : 2 * keys] = exact_in(nearly_one_key, ops.precision.activations)
    if b:  # each token all but overwrites the one before
        a[...], b[0][...] = -8, 4
    cause = "the chunk's triangle is inverted by a series of powers, whose terms grow and cancel"
    with case("keys that are nearly the same", cause):
        harness.run(alike)

    qkv, a, *_ = decayed.inputs
    a[:, 0::3], a[10:, 1::3], a[20, 2::3] = 96, -96, 96  # always forgets, never does, or does once
    qkv[:, 2 * keys :] = exact_in(qkv[:, 2 * keys :] / 64, ops.precision.activations)
    cause = "softplus overflows, or a decay is a quotient of two that underflow"
    with case("decays beyond the range of `exp`", cause):
        harness.run(decayed)
        harness.go_on(0, 5)


def _sweep(target: BackendUnderTest, kind: type[Op[Any, Any]], cases: Cases[RecurrentCase]) -> str:
    is_first = first_time(target.profile)

    def attempt(ops: OpHarness, each: RecurrentCase, every_way: bool) -> None:
        spec = each.spec
        if each.lengths:
            _try_prompts(ops, each)
        if every_way and is_first(ops.op(kind, spec), getattr(spec, "rule", None)):
            _try_serving(ops, each)
            if isinstance(spec, LinearAttentionSpec) and target.is_worth_trying(kind):
                _try_extremes(ops, spec)

    sizes = step_sizes(target, *target.profile.pick((4, 144), (288, 2080)))  # buckets follow them
    return sweep(target, kind, cases, attempt, **sizes)


@checks.add(
    "short-conv",
    rule="ShortConv convolves each sequence's inputs, from its source's state to its target's and "
    "its snapshot's",
    cause=f"the taps are reversed, a short chunk loses older inputs, {_STATE_FAULTS}",
)
def short_conv(target: BackendUnderTest) -> str:
    cases = Cases(
        basic=[RecurrentCase(conv(38))],
        quick=[RecurrentCase(conv(2112, 3, "identity"), (67, 1, 2))],
        varied=[RecurrentCase(conv(128, 3, "identity")), RecurrentCase(conv(65, 2, "gelu"))],
        sizes=[
            *(RecurrentCase(conv(130, size), _EDGES) for size in (2, 4, 5, 9)),
            *(RecurrentCase(conv(channels), (35, 1)) for channels in (1025, 6144, 12_288)),
            RecurrentCase(conv(64), (2, 1, 5) * 86),
            RecurrentCase(conv(256), (2051, 3)),
        ],
    )
    return _sweep(target, ShortConv, cases)


@checks.add(
    "linear-attention",
    rule="LinearAttention follows its rule token by token, from each sequence's source to its "
    "target and its snapshot",
    cause="the decay comes after the write, the state is kept in 16 bits, a value head reads key "
    f"head `h % num_key_heads`, {_STATE_FAULTS}",
)
def linear_attention(target: BackendUnderTest) -> str:
    limited = partial(mamba2, dt_limits=(0.25, 1.0))
    real = [
        RecurrentCase(delta(1, 2, 128, 128), (131, 2)),
        RecurrentCase(limited(1, 3, 128, 64), (131, 2)),
    ]
    cases = Cases(
        basic=[RecurrentCase(delta(2, 4, 32, 16)), RecurrentCase(limited(2, 4, 16, 32))],
        quick=real,
        varied=[RecurrentCase(delta(3, 3, 20, 38)), RecurrentCase(mamba2(1, 5, 38, 20)), *real],
        sizes=[
            *(RecurrentCase(rule(2, 6, 64, 64), _EDGES) for rule in (delta, mamba2)),
            *(RecurrentCase(rule(1, 2, 16, 16), (2, 1, 5) * 43) for rule in (delta, mamba2)),
            RecurrentCase(delta(16, 16, 128, 128), (67, 1)),  # Qwen3.5-0.8B
            RecurrentCase(delta(16, 48, 128, 128), (9, 2)),  # Qwen3.5-27B
            RecurrentCase(mamba2(8, 64, 128, 64), (35, 1)),  # Nemotron 3 Nano
            RecurrentCase(mamba2(1, 128, 128, 64), (9, 2)),  # Granite 4.0 H Small
            RecurrentCase(mamba2(2, 4, 256, 80), (67, 3)),
            *(RecurrentCase(rule(1, 2, 32, 32), (2051, 3)) for rule in (delta, mamba2)),
        ],
    )
    return _sweep(target, LinearAttention, cases)
