"""Checks attention with an FP8 KV cache. An op may choose its scales, so no bits are assumed."""

from dataclasses import replace

import numpy as np

from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.check import Checks, NotRun, case, require
from ferrule.conformance.compare import E4M3_ROUNDING, MAX_FP8_KV_SHARE
from ferrule.conformance.harness.attention import AttentionHarness, Span, decode_span
from ferrule.conformance.harness.ops import OpHarness
from ferrule.conformance.tiers.attention_cases import Heads, costly_dtypes, step_sizes, sweep_heads
from ferrule.conformance.tiers.attention_storage import require_block_bytes
from ferrule.core.contract.attention import AttentionSpec
from ferrule.core.contract.device import HostArray

checks = Checks("attention")

_FP8 = Heads(fp8=True)


def _has_time(target: BackendUnderTest) -> bool:
    """Whether to try further shapes, each of which a backend with no eager steps compiles."""
    return target.profile.is_full or target.capabilities.eager_fallback


def _require_half_the_bytes(harness: AttentionHarness) -> None:
    spec, actual = harness.spec, harness.op.bytes_per_block()
    most = MAX_FP8_KV_SHARE * spec.block_size * spec.num_kv_heads * 2 * spec.head_size * 2
    cause = "`kv_cache_type` is ignored, or FP8 values are held in a wider type"
    if spec.head_size >= 64:  # beside a smaller head, the scales and any padding weigh more
        require(actual <= most, f"at most {most:.0f} bytes a block", actual, cause)
    require_block_bytes(harness.ops, harness.op)


@checks.add(
    "fp8-kv",
    rule="an attention that lists `fp8_kv` in its `extras` holds a byte for each key's and value's "
    "feature, and is right within E4M3's rounding",
    cause="a scale is taken from another slot or head, or that of an unwritten slot is used",
)
def fp8_kv(target: BackendUnderTest) -> str:
    def attempt(ops: OpHarness, spec: AttentionSpec) -> None:
        is_long = spec.num_kv_heads == 1
        harness = AttentionHarness(ops, spec, 1100 // target.page_size + 3 if is_long else 5)
        _require_half_the_bytes(harness)
        if not is_long and _has_time(target):
            harness.poison()
        first, *rest = ops.rng.permutation(range(1, harness.num_pages)).tolist()
        short, long = harness.seq([first]), harness.seq(rest)  # block 0 pads tables, and stays NaN
        length = min(len(long.k) - harness.page_size + 3, 1100)
        cut = length // 2 - length // 2 % harness.limits.chunk_alignment
        harness.run(Span(short, 0, 1), Span(long, 0, cut), padded=True)
        harness.run(Span(long, cut, length))
        harness.run(decode_span(short, 1), decode_span(long, length), padded=True)

    cases = target.profile.cases(
        [_FP8],
        [
            *(replace(_FP8, size=size) for size in (10, 80, 128, 256)),
            replace(_FP8, queries=9, kv=3, qk_norm=True),
            replace(_FP8, window=5, softcap=4.0),
            replace(_FP8, queries=2, kv=1),
        ],
    )
    sizes = {"max_model_len": 1102, **step_sizes(target, 4, 1101)} if target.profile.is_full else {}
    return sweep_heads(target, cases, attempt, keep="counts", **sizes)


def _try_unequal_magnitudes(harness: AttentionHarness) -> None:
    """Each query singles out one key, so that its output is one value, rounded once."""
    spec, rng, precision = harness.spec, harness.ops.rng, harness.ops.precision
    seq, length = harness.seq([0, 1]), min(harness.page_size + 3, spec.head_size - 2)
    rows, is_narrow = np.arange(length + 1), "float16" in (precision.activations, precision.kv)

    def gains(widest: int) -> HostArray:
        powers = np.linspace(-widest, widest, len(rows) * spec.num_kv_heads).round()
        shuffled: HostArray = 2.0 ** rng.permutation(powers).reshape(len(rows), -1, 1)
        return shuffled

    units = np.eye(spec.head_size)[rows, None]
    key_gains, value_gains = (gains(7), gains(10)) if is_narrow else (gains(20), gains(24))
    seq.k[rows] = (4 * units * key_gains).reshape(len(rows), -1)
    queries = (256 * units / key_gains).repeat(spec.group_size, axis=1)
    # Half the queries look back, and so read what later tokens may have rescaled.
    seq.q[rows] = queries[np.where(rows % 2, rows, rows // 2)].reshape(len(rows), -1)
    seq.v[rows] *= value_gains.repeat(spec.head_size, axis=2).reshape(len(rows), -1)
    harness.tolerance = E4M3_ROUNDING
    with case("keys and values whose magnitudes differ by slot and by head"):
        harness.run(Span(seq, 0, length))
        # A step may attend to its own keys before it rounds them, so read back earlier ones.
        for row in range(0, length, 1 + length // 8):
            seq.q[length] = queries[row].ravel()
            harness.run(decode_span(seq, length))


def _try_non_finite(harness: AttentionHarness) -> None:
    lost = "the conversion to FP8 turns it into a number, so a request that must fail goes on"
    for side, value in ("k", np.nan), ("v", np.nan), ("v", np.inf):
        spoilt, sound = harness.seq([0]), harness.seq([1])
        getattr(spoilt, side)[1, 3] = value
        with case(f"one {value} in a sequence's {side}"):
            harness.run_unjudged(Span(spoilt, 0, 3), Span(sound, 0, 3))
            out = harness.run_unjudged(decode_span(spoilt, 3))[0].astype(np.float32)
            require(not np.isfinite(out).all(), "an output that is not finite", "finite", lost)
            with case("the sequence beside it", "one scale serves all the tokens of a step"):
                harness.run(decode_span(sound, 3))


@checks.add(
    "fp8-scales",
    rule="in an FP8 KV cache, each key and each value is rounded to nearest on a scale of its own",
    cause="a scale is static or shared, so that large values clip or small ones vanish; or the "
    "type is not E4M3, or the conversion truncates",
)
def fp8_scales(target: BackendUnderTest) -> str:
    def attempt(ops: OpHarness, spec: AttentionSpec) -> None:
        _try_unequal_magnitudes(AttentionHarness(ops, spec, 2, rotates=False))
        _try_non_finite(AttentionHarness(ops, spec, 2))

    if not _has_time(target):
        raise NotRun("only in the full profile")
    return sweep_heads(target, [_FP8], attempt, dtypes=costly_dtypes(target))
