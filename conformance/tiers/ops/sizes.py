"""The sizes at which ops are tried, and which of them run in each profile and dtype."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Generic, Protocol, TypeVar
from zlib import crc32

import numpy as np

from ferrule.backends.runner.prompt_logprobs import SCORE_TILE_ROWS
from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.compare import PRODUCTS
from ferrule.conformance.harness.ops import OpHarness
from ferrule.conformance.profile import Profile
from ferrule.core.contract.device import Precision
from ferrule.core.contract.fused import PORTABLE_PRIORITY
from ferrule.core.contract.ops import Op
from ferrule.core.contract.sampler import Logprobs, Sampler

GRID_ROWS = 2**16 + 1
"""More rows than the second axis of a GPU's grid holds, or than 16 bits count."""
PREFILL_ROWS, HIDDEN_SIZE, INNER_SIZE = 2051, 8192, 14_336
"""A whole prefill, and real models' widths. With either, it has more than 2**24 values."""


class HasRows(Protocol):
    """A test case. It prints as its description."""

    @property
    def rows(self) -> int: ...


Case = TypeVar("Case", bound=HasRows)


@dataclass(frozen=True, slots=True)
class Shape:
    """The size of a test input."""

    rows: int
    features: int

    def __str__(self) -> str:
        return f"{self.rows} x {self.features}"


@dataclass(frozen=True, slots=True)
class Cases(Generic[Case]):
    """A check's cases, by when they run. Each list goes from small to large."""

    basic: Sequence[Case]
    """Run in every profile and dtype, and in every variation that the check has."""
    quick: Sequence[Case] = ()
    """A few large cases. The small profile runs them on a backend's own ops."""
    varied: Sequence[Case] = ()
    """Run in every variation too, but only in the full profile."""
    sizes: Sequence[Case] = ()
    """Ladders and the far ends of each axis, for the full profile."""
    edges: Sequence[Case] = ()
    """Sizes at the edges of a kernel's tiles, grid or workspace. A portable op skips them."""


def ladder(widest: int = 14, tallest: int = 13) -> Iterator[Shape]:
    """Yields sizes at and around each power of two, where kernels change their path.

    Widths fall as rows rise, so that no case is large. Every row count above or at a power of two
    meets a width that a kernel which needs aligned ones accepts.
    """
    for power in range(1, tallest + 1):
        rows, width = 2**power, 2 ** max(widest + 1 - power, 4)
        aligned = max(width, 128 if rows <= 2048 else 64)
        yield Shape(rows - 1, width + 1)
        yield Shape(rows, aligned)
        yield Shape(rows + 1, aligned + 128 * (width >= 128))
        if power % 2 and width > 16:
            yield Shape(rows + 1, width - 1)


def real_rows(tallest: int) -> list[int]:
    """Returns a row count between each two powers of two, for one shape of a real model."""
    return [1, *(3 * 2**power + 1 for power in range(tallest - 1))]


def row_cases(widest: int = 14) -> Cases[Shape]:
    """Returns the sizes for an op on `[rows, features]` whose spec has at most the width."""
    return Cases(
        basic=[Shape(1, 64), Shape(3, 38)],
        quick=[Shape(2, 8320), Shape(8, 4096), Shape(259, 128)],
        varied=[Shape(9, 128), Shape(17, 100), Shape(35, 256), Shape(67, 1152)],
        sizes=[*ladder(widest), Shape(5, 128), Shape(131, 4096), Shape(GRID_ROWS, 32)],
        edges=[Shape(PREFILL_ROWS, HIDDEN_SIZE)],
    )


def convert(cases: Cases[Any], function: Callable[[Any], Case]) -> Cases[Case]:
    lists = cases.basic, cases.quick, cases.varied, cases.sizes, cases.edges
    return Cases(*([function(each) for each in listed] for listed in lists))


def first_time(profile: Profile) -> Callable[..., bool]:
    """Returns a test by which the small profile tries each op in every way only once.

    It takes the op, and whatever else makes a case new. A kernel for real sizes alone then gets
    its turn on a large case, and no other pays for one.
    """
    seen: set[object] = set()

    def is_first(op: Op[Any, Any], *variant: Hashable) -> bool:
        count = len(seen)
        seen.add((op.name, op.precision, variant))
        return profile.is_full or len(seen) > count

    return is_first


def _cut(each: Any, most_rows: int) -> Any:
    """Cuts a case down to `most_rows`, so that a low step limit leaves its other axes tested."""
    can_cut = any(field.name == "rows" for field in fields(each))
    return replace(each, rows=min(each.rows, most_rows)) if can_cut else each


def sweep(
    target: BackendUnderTest,
    kind: type[Op[Any, Any]],
    cases: Cases[Case],
    attempt: Callable[[OpHarness, Case, bool], None],
    **sizes: Any,
) -> str:
    """Tries the cases that the profile asks for, within the backend's step limits.

    A backend's own op meets every size in every dtype. A portable op is the same code in all of
    them, so they share the sizes out, and a composed one is made of ops that have met them.
    `attempt` is also told whether to try the case in every variation. `sizes` replace the engine
    options that bound a step.
    """
    limits, profile, seen = target.backend.step_limits(), target.profile, set()
    most_rows = {
        Sampler.kind: limits.max_sequences,
        Logprobs.kind: max(limits.max_sequences, SCORE_TILE_ROWS),  # prompts come in padded tiles
    }.get(kind.kind, limits.max_tokens)
    cases = convert(cases, lambda each: _cut(each, most_rows))

    def types(precision: Precision | None) -> object:
        """Returns what the op sees of a precision. Dtypes may differ in the weights alone."""
        if precision is None or kind.kind in PRODUCTS:
            return precision
        return precision.activations, precision.float32_logits

    def listed(harness: OpHarness) -> list[Case]:
        offered = [op for op in target.plugins.ops(harness.backend) if op.kind == kind.kind]
        offered = [op for op in offered if not op.format_features]
        own = tuple(op.name for op in offered if op.priority > PORTABLE_PRIORITY)
        if (key := (types(harness.precision), own)) in seen:
            return list(cases.basic)
        seen.add(key)
        sizes = [*cases.sizes, *cases.edges] if own else cases.sizes
        large = profile.cases(cases.quick, sizes) if offered else []
        if harness.precision.quantization and kind.kind in PRODUCTS:
            large = list(cases.quick)  # `ops.quantization` has sizes that suit its tolerance
        more = [*profile.cases([], cases.varied), *large]
        more = [each for each in more if each.rows <= most_rows]
        more = [each for each in dict.fromkeys(more) if each not in cases.basic]
        if not own:
            turns = len({types(target.precision(dtype)) for dtype in target.swept_dtypes})
            more = profile.cases([], more[(len(seen) - 1) % turns :: turns])
        return [*cases.basic, *more]

    def seeded(harness: OpHarness, each: Case) -> None:
        harness.rng = np.random.default_rng(crc32(str(each).encode()))  # whatever ran before it
        attempt(harness, each, each in cases.basic or each in cases.varied)

    largest = {  # a device may size its workspace by these
        "max_num_batched_tokens": min(2 * GRID_ROWS, limits.max_tokens),
        "max_num_seqs": min(2048, limits.max_sequences, limits.max_tokens),
    }
    return target.sweep(kind, listed, seeded, None, **largest | sizes)
