"""The cases of the attention checks, and how to fit them to a kernel that takes only a few."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from typing import Any, Literal

from ferrule.backends.runner.op_table import why_undeclared
from ferrule.conformance.backend_under_test import BackendUnderTest, DTypeFlag
from ferrule.conformance.check import case
from ferrule.conformance.harness.attention import AttentionHarness
from ferrule.conformance.harness.ops import OpHarness
from ferrule.core.contract.attention import Attention, AttentionSpec
from ferrule.core.contract.fused import PORTABLE_PRIORITY


@dataclass(frozen=True, slots=True)
class Heads:
    """One attention case: an `AttentionSpec` without the block size, which is the backend's."""

    queries: int = 4
    kv: int = 2
    size: int = 64
    window: int | None = None
    qk_norm: bool = False
    softcap: float | None = None
    fp8: bool = False
    sinks: bool = False

    def spec(self, block_size: int) -> AttentionSpec:
        return AttentionSpec(
            num_heads=self.queries,
            num_kv_heads=self.kv,
            head_size=self.size,
            scale=1.25 * self.size**-0.5,  # not the usual value, which a kernel might assume
            block_size=block_size,
            window=self.window,
            qk_norm_eps=1e-5 if self.qk_norm else None,
            softcap=self.softcap,
            kv_cache_type="fp8" if self.fp8 else None,
            sinks=self.sinks,
        )

    def __str__(self) -> str:
        window = f", window {self.window}" if self.window else ""
        extras = ", QK-norm" * self.qk_norm + (f", softcap {self.softcap}" if self.softcap else "")
        extras += ", FP8 KV" * self.fp8 + ", sinks" * self.sinks
        return f"{self.queries}/{self.kv} heads of {self.size}{window}{extras}"


Subject = Literal["counts", "size"] | None
"""The part of a case's geometry that a check is about, and that a stand-in must keep."""


def _stand_ins(heads: Heads, keep: Subject) -> Iterator[Heads]:
    """Yields the case, and then the same in the geometries that most kernels take."""
    counts = [(heads.queries, heads.kv), *[(4, 1), (2, 2), (8, 2)] * (keep != "counts")]
    for queries, kv in counts:
        for size in [heads.size, *[128, 64] * (keep != "size")]:
            yield replace(heads, queries=queries, kv=kv, size=size)


def priority_for(target: BackendUnderTest, ops: OpHarness, spec: AttentionSpec) -> float:
    """Returns the priority of the attention that would serve `spec`, without building it."""
    with target.usage.helping():
        return max(
            (
                op.priority
                for op in target.plugins.ops(ops.backend)
                if op.kind == Attention.kind
                and target.attention_backend in (None, op.name)
                and not (why_undeclared(op, spec) or op.why_unsupported(spec, ops.ops))
            ),
            default=-inf,
        )


def sweep_heads(
    target: BackendUnderTest,
    cases: Sequence[Heads],
    attempt: Callable[[OpHarness, AttentionSpec], None],
    *,
    keep: Subject = None,
    dtypes: Sequence[DTypeFlag] | None = None,
    **options: Any,
) -> str:
    """Tries each case, or a stand-in for it if that keeps it from falling back to another op.

    A backend's own op meets every case in every dtype. The portable one is the same code in all of
    them, so the dtypes share its cases out.
    """
    swept = [each.get("dtype", target.main_dtype) for each in target.swept_options(dtypes)]

    def priority(ops: OpHarness, heads: Heads) -> float:
        return priority_for(target, ops, heads.spec(ops.backend.settings.block_size))

    def fitted(ops: OpHarness, heads: Heads) -> Heads:
        return max(_stand_ins(heads, keep), key=partial(priority, ops))

    def listed(ops: OpHarness) -> Sequence[Heads]:
        if any(priority(ops, fitted(ops, heads)) != PORTABLE_PRIORITY for heads in cases):
            return cases
        return cases[swept.index(ops.backend.config.dtype) % len(cases) :: len(swept)]

    def run(ops: OpHarness, heads: Heads) -> None:
        best = fitted(ops, heads)
        with nullcontext() if best == heads else case(f"tried as {best}"):
            attempt(ops, best.spec(ops.backend.settings.block_size))

    return target.sweep(Attention, listed if cases else cases, run, dtypes, **options)


def costly_dtypes(target: BackendUnderTest) -> list[DTypeFlag]:
    """Returns the dtypes of the costly cases: the main one, and at most one other."""
    others: list[DTypeFlag] = [target.default_dtype]
    if target.capabilities.eager_fallback:  # or a further dtype would compile every shape again
        others += target.dtypes[::-1]
    return list(dict.fromkeys([target.main_dtype, *others]))[: target.profile.pick(1, 2)]


def step_sizes(target: BackendUnderTest, sequences: int, tokens: int) -> dict[str, Any]:
    """Returns the options for steps of these sizes, or as near as the hardware's limits allow."""
    limits = target.backend.step_limits()
    return {
        "max_num_seqs": min(sequences, limits.max_sequences),
        "max_num_batched_tokens": min(max(tokens, limits.chunk_alignment), limits.max_tokens),
    }


def just_past_powers(low: int, high: int) -> list[int]:
    """Returns each 2**k + 1 from `low` to `high`: the first sizes after a kernel's thresholds."""
    return [2**k + 1 for k in range(high.bit_length()) if low <= 2**k + 1 <= high]


def sweep_scenario(
    target: BackendUnderTest,
    scenario: Callable[[AttentionHarness], None],
    num_pages: int,
    cases: Sequence[Heads] = (Heads(),),
    *,
    keep: Subject = None,
    **options: Any,
) -> str:
    """Runs a scenario for each case, in a pool of `num_pages`. `options` go to the harness."""

    def attempt(ops: OpHarness, spec: AttentionSpec) -> None:
        scenario(AttentionHarness(ops, spec, num_pages, **options))

    return sweep_heads(target, cases, attempt, keep=keep)
