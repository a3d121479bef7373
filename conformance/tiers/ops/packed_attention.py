"""Checks `PackedAttention`, the attention of encoders."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.check import Checks, case, require
from ferrule.conformance.harness.ops import OpHarness, exact_in
from ferrule.conformance.reference import ops as reference
from ferrule.conformance.tiers.ops.sizes import Cases, sweep
from ferrule.core.contract.device import HostArray
from ferrule.core.contract.graphs import StepShape
from ferrule.core.contract.optional import PackedAttention, PackedAttentionSpec
from ferrule.core.tree import map_leaves

checks = Checks("ops")

_JUDGED_QUERIES = 300
"""In a longer sequence only about this many queries are compared, which bounds the reference."""


@dataclass(frozen=True, slots=True)
class PackedCase:
    """The heads, the sequence lengths and the padding with which to test `PackedAttention`."""

    heads: int
    head_size: int
    lengths: tuple[int, ...]
    padding: int = 3
    radius: int | None = None
    bias_radius: int | None = None

    @property
    def rows(self) -> int:
        return sum(self.lengths) + self.padding

    def __str__(self) -> str:
        count = len(self.lengths)
        lengths = f"sequences of {list(self.lengths)}" if count < 9 else f"{count} sequences"
        extras = f", radius {self.radius}" * (self.radius is not None)
        extras += f", biases up to {self.bias_radius} apart" * (self.bias_radius is not None)
        return f"{self.heads} heads of {self.head_size}, {lengths}{extras}"


def _added_scores(each: PackedCase, bias: HostArray | None, distances: HostArray) -> HostArray:
    """Returns the bias and the mask of each head, given how far each key is after each query."""
    added = np.zeros((each.heads, *distances.shape))
    if bias is not None:
        reach = bias.shape[1] // 2
        added += bias[:, distances.clip(-reach, reach) + reach]
    if each.radius is not None:
        added[:, abs(distances) > each.radius] = -np.inf
    return added


def _try_step(
    harness: OpHarness,
    each: PackedCase,
    lengths: tuple[int, ...],
    inputs: HostArray,
    block_size: int,
    *,
    sliced: bool = False,
) -> None:
    """Runs one step on `inputs`, `[3, tokens, features]`. A sequence with NaN is not judged."""
    size = each.head_size
    scale = float(exact_in(np.array(1.25 * size**-0.5), "bfloat16"))
    spec = PackedAttentionSpec(
        num_heads=each.heads,
        head_size=size,
        scale=scale,
        radius=each.radius,
        bias_radius=each.bias_radius,
    )
    op: PackedAttention[Any] = harness.op(PackedAttention, spec)
    starts = np.cumsum([0, *lengths], dtype=np.int32)
    live, sequences = int(starts[-1]), len(lengths) + (each.padding > 0)
    shape = StepShape(each.rows, sequences, -(-live // block_size), decode_only=False)
    # The real batch is prepared last, since `prepare` may refill the arrays that it gave before.
    empty_sizes = map_leaves(np.shape, op.prepare(starts[:1], shape))
    meta = op.prepare(starts, shape)
    sizes = map_leaves(np.shape, meta)
    cause = "`prepare` sizes an array by the batch's contents, which no graph can replay"
    require(sizes == empty_sizes, f"meta of shapes {empty_sizes}", sizes, cause)

    placed = [harness.put_between_guards(x) if sliced else (harness.put(x), None) for x in inputs]
    arrays, guards = zip(*placed, strict=True)
    bias = (
        None if each.bias_radius is None else harness.values(each.heads, 2 * each.bias_radius + 1)
    )
    extras = [] if bias is None else [harness.put(bias, "float32")]
    out = harness.call(op, *arrays, harness.device.upload(meta), *extras, guards=guards)
    wanted = inputs[0].shape
    require(out.shape == wanted, f"an output of shape {wanted}", out.shape)
    (q, k, v), judged, expected = inputs, [], []
    for start, end in pairwise(starts):
        if np.isfinite(inputs[:, start:end]).all():
            rows = np.arange(end - 1, start - 1, -((end - start) // _JUDGED_QUERIES | 1))[::-1]
            keys, values = k[start:end], v[start:end]
            judged.append(rows)
            added = _added_scores(each, bias, np.arange(start, end) - rows[:, None])
            expected.append(
                reference.attention(
                    q[rows], keys, values, size, scale, None, causal=False, bias=added
                )
            )
    harness.require_activations("output", out[np.hstack(judged)], np.vstack(expected))
    finite = np.isfinite(reference.to_f64(out[live:])).all() or not np.isfinite(inputs).all()
    require(finite, "finite outputs for padding tokens", "NaN or infinity")


def _with_extreme_scores(each: PackedCase, inputs: HostArray, sign: int) -> HostArray:
    """Returns inputs whose scores are far from 0, and exact, so any precision gets one answer.

    Each query scores a third of the keys far above the rest: with `sign` -1, far below 0 even so.
    """
    changed = inputs.copy()
    q, k = changed[:2].reshape(2, each.rows, each.heads, each.head_size)
    tokens = np.arange(each.rows)
    q[...] = k[...] = 0
    q[tokens, :, tokens % 3], k[tokens, :, tokens // 2 % 3] = 64, 32
    q[:, :, 3], k[:, :, 3] = 64 * sign, 64
    return changed


def _sweep(target: BackendUnderTest, cases: Cases[PackedCase]) -> str:
    most_sequences = target.backend.step_limits().max_sequences

    def attempt(harness: OpHarness, each: PackedCase, every_way: bool) -> None:
        def run(lengths: tuple[int, ...], inputs: HostArray, sliced: bool = False) -> None:
            _try_step(harness, each, lengths, inputs, target.block_size, sliced=sliced)

        inputs = harness.values(3, each.rows, each.heads * each.head_size)
        if not every_way:
            run(each.lengths[: most_sequences - 1] or each.lengths[:1], inputs)
            return
        run(each.lengths, inputs, sliced=True)
        with case("then in the opposite order, with NaN in new arrays"), harness.device.poisoning():
            run(each.lengths[::-1], inputs)
        # Added to such scores, a bias would be rounded.
        for sign, where in ((1, "above"), (-1, "below")) * (each.bias_radius is None):
            with case(f"scores far {where} the range of `exp`"):
                run(each.lengths, _with_extreme_scores(each, inputs, sign))
        if target.profile.is_full:
            with case("beside a sequence of NaN"):
                inputs[:, each.lengths[0] : sum(each.lengths[:2])] = np.nan
                run(each.lengths, inputs)

    return sweep(target, PackedAttention, cases, attempt)


@checks.add(
    "packed-attention",
    rule="PackedAttention lets a token see all of its own sequence, and nothing of any other",
    cause="the mask is causal, a tile reaches into the next sequence, or padding divides by zero",
)
def packed_attention(target: BackendUnderTest) -> str:
    lengths = [(2**power + 1, 2**power, 2**power - 1) for power in range(1, 10)]
    cases = Cases(
        basic=[PackedCase(2, 32, (5, 1, 3))],
        quick=[PackedCase(1, 64, (128, 520), padding=0)],
        varied=[PackedCase(3, 80, (15, 16, 17, 1)), PackedCase(2, 64, (300, 2, 129))],
        sizes=[
            PackedCase(2, 64, (1,), padding=0),
            *(PackedCase(2, size, (33, 2)) for size in (16, 26, 48, 96, 128, 160, 256)),
            *(PackedCase(heads, 64, (33, 2)) for heads in (1, 5, 12, 16, 17, 33, 65)),
            *(PackedCase(2, 64, three, padding=3 * (three[1] > 64)) for three in lengths),
            *(PackedCase(1, 64, (2, 1, 3) * count) for count in (3, 11, 22, 43, 86, 342)),
            PackedCase(2, 64, (7,), padding=300),
            PackedCase(12, 64, (512, 131)),
            *(PackedCase(1, 64, (3, 2**power + 1)) for power in range(10, 14)),
        ],
    )
    return _sweep(target, cases)


@checks.add(
    "packed-radius",
    rule="with a `radius`, a token sees that many positions on each side of its own",
    cause="the radius is off by one or is taken for the whole window, or a tile of keys that a "
    "query sees none of gives NaN",
)
def packed_radius(target: BackendUnderTest) -> str:
    cases = Cases(
        basic=[PackedCase(2, 32, (7, 1, 3), radius=2)],
        quick=[PackedCase(1, 64, (300, 65), radius=64)],
        varied=[PackedCase(2, 64, (300, 2, 129), radius=17)],
        sizes=[
            *(PackedCase(2, 64, (33, 2), radius=radius) for radius in (0, 1, 32, 100)),
            PackedCase(12, 64, (515, 64, 65, 66), radius=64),
            PackedCase(1, 64, (3, 4097), radius=64),
        ],
    )
    return _sweep(target, cases)


@checks.add(
    "packed-bias",
    rule="with a `bias_radius`, each scaled score gains its head's bias for the clipped distance",
    cause="the distance has the wrong sign or is not clipped, or the bias is scaled too",
)
def packed_bias(target: BackendUnderTest) -> str:
    cases = Cases(
        basic=[PackedCase(2, 32, (7, 1, 3), bias_radius=3)],
        quick=[PackedCase(2, 64, (300, 65), bias_radius=128)],
        varied=[PackedCase(3, 64, (67, 2, 33), radius=20, bias_radius=9)],
        sizes=[
            PackedCase(2, 64, (33, 2), bias_radius=1),
            PackedCase(12, 64, (512, 131, 9), bias_radius=128),
        ],
    )
    return _sweep(target, cases)
