"""Checks the ops that work by index: rows and columns, mean pooling and maps of token ids."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.check import Checks
from ferrule.conformance.harness.ops import OpHarness, exact_in
from ferrule.conformance.reference.ops import to_f64
from ferrule.conformance.tiers.ops.linear import telling_ids
from ferrule.conformance.tiers.ops.rowwise import Layer, sweep_layers, varied_rows
from ferrule.conformance.tiers.ops.sizes import GRID_ROWS, HIDDEN_SIZE, PREFILL_ROWS, Cases, ladder
from ferrule.core.contract.device import HostArray
from ferrule.core.contract.ops import TakeRows
from ferrule.core.contract.optional import (
    ColumnRange,
    LocalTokens,
    MeanRows,
    TakeColumns,
    TokenRange,
)
from ferrule.core.contract.sampler import FillTokens

checks = Checks("ops")

_COUNTS = [2**power + step for power in range(1, 14) for step in (0, 1)]
"""The ladder for an op on one axis of tokens."""


@dataclass(frozen=True, slots=True)
class GatherCase:
    """The size of an input, and the number of rows of the result."""

    rows: int
    features: int
    count: int

    def __str__(self) -> str:
        return f"{self.count} from {self.rows} x {self.features}"


def take_rows_layer(harness: OpHarness, each: GatherCase) -> Layer:
    op: TakeRows[Any] = harness.op(TakeRows)
    x = varied_rows(harness, each.rows, each.features)
    indices = telling_ids(harness, each.count, each.rows)
    if each.count > 1 and each.rows > 8:  # a gather by matmul would spread these
        x[np.setdiff1d(np.arange(each.rows), indices)] = np.nan

    def definition(x: HostArray, indices: HostArray) -> HostArray:
        return to_f64(x[indices])

    return Layer(lambda _, x, indices: op(x, indices), definition, [x, indices], is_rowwise=False)


@checks.add(
    "take-rows",
    rule="TakeRows gives `x[indices]`, for indices in any order and with repeats",
    cause="the result is sized by `x` and not by the indices, or an index loses bits",
)
def take_rows(target: BackendUnderTest) -> str:
    cases = Cases(
        basic=[GatherCase(1, 64, 1), GatherCase(3, 38, 1), GatherCase(3, 38, 5)],
        quick=[GatherCase(3, 8320, 3), GatherCase(2100, 64, 259)],
        varied=[GatherCase(7, 128, 7), GatherCase(8, 576, 67)],
        sizes=[
            *(GatherCase(shape.rows, shape.features, shape.rows) for shape in ladder()),
            GatherCase(515, 4096, 33),
            GatherCase(GRID_ROWS + 64, 32, 67),
        ],
        edges=[GatherCase(PREFILL_ROWS, HIDDEN_SIZE, 33)],
    )
    return sweep_layers(target, TakeRows, cases, take_rows_layer)


@dataclass(frozen=True, slots=True)
class ColumnsCase:
    """The size of an input, and the columns to take."""

    rows: int
    features: int
    start: int
    stop: int

    def __str__(self) -> str:
        return f"columns {self.start}:{self.stop} of {self.rows} x {self.features}"


def take_columns_layer(harness: OpHarness, each: ColumnsCase) -> Layer:
    op: TakeColumns[Any] = harness.op(TakeColumns, ColumnRange(each.start, each.stop))
    x = varied_rows(harness, each.rows, each.features)
    return Layer(lambda _, x: op(x), lambda x: to_f64(x[:, each.start : each.stop]), [x])


@checks.add(
    "take-columns",
    rule="TakeColumns gives `x[:, start:stop]`, also of an `x` that is a column slice itself",
    cause="the offset or the row stride of a view is lost, or the start is taken to be aligned",
)
def take_columns(target: BackendUnderTest) -> str:
    cases = Cases(
        basic=[ColumnsCase(3, 38, 5, 22)],
        quick=[ColumnsCase(1, 64, 0, 64), ColumnsCase(259, 8320, 4096, 8320)],
        varied=[ColumnsCase(9, 128, 0, 64), ColumnsCase(9, 128, 127, 128)],
        sizes=[
            *(ColumnsCase(x.rows, x.features, x.features // 4, x.features) for x in ladder(12, 9)),
            ColumnsCase(GRID_ROWS, 32, 8, 24),
        ],
    )
    return sweep_layers(target, TakeColumns, cases, take_columns_layer)


def mean_rows_layer(harness: OpHarness, each: GatherCase) -> Layer:
    """Cuts the rows into spans, of which one is a row of NaN that is left out."""
    op: MeanRows[Any] = harness.op(MeanRows)
    x, rows = harness.values(each.rows, each.features), each.rows
    count = min(each.count, rows - 2)  # a step limit may have cut the rows
    if count <= 1:
        spans = [(0, rows)]
    else:
        # The first spans are short, so that the last is long.
        spans = list(pairwise([0, *range(2, count + 2), rows]))
        x[spans.pop(1)[0]] = np.nan
        start, end = spans[-1]
        # A long sum of these overflows float16, and stalls in bfloat16.
        shifted = x[(start + end) // 2 :] + 384 * (count % 2)
        x[(start + end) // 2 :] = exact_in(shifted, harness.precision.activations)
        spans[1:2] = [(0, 1)] if count > 2 else spans[1:2]  # as a padding sequence has

    def definition(x: HostArray, starts: HostArray, ends: HostArray) -> HostArray:
        return np.stack([to_f64(x[a:b]).mean(0) for a, b in zip(starts, ends, strict=True)])

    inputs = [x, *np.array(spans).T]
    return Layer(lambda _, *arrays: op(*arrays), definition, inputs, is_rowwise=False)


@checks.add(
    "mean-rows",
    rule="MeanRows averages exactly the rows of each span, in float32",
    cause="the end is taken as inclusive, rows outside are weighted by 0, or the sum is 16-bit",
)
def mean_rows(target: BackendUnderTest) -> str:
    cases = Cases(
        basic=[GatherCase(8, 38, 4)],
        quick=[GatherCase(9, 4224, 2), GatherCase(1100, 64, 3)],
        varied=[GatherCase(1, 64, 1), GatherCase(520, 1100, 3)],
        sizes=[
            *(GatherCase(shape.rows, shape.features, 1) for shape in ladder()),
            *(GatherCase(2 * count + 3, 64, count) for count in _COUNTS[3:20:2]),
            GatherCase(8200, 64, 3),
            GatherCase(GRID_ROWS + 64, 16, 2),
        ],
        edges=[GatherCase(PREFILL_ROWS, HIDDEN_SIZE, 1)],
    )
    return sweep_layers(target, MeanRows, cases, mean_rows_layer)


@dataclass(frozen=True, slots=True)
class ShardCase:
    """A number of tokens, and a shard of the vocabulary."""

    rows: int
    shard: TokenRange

    def __str__(self) -> str:
        return f"{self.rows} tokens, {self.shard}"


def local_tokens_layer(harness: OpHarness, each: ShardCase) -> Layer:
    op: LocalTokens[Any] = harness.op(LocalTokens, each.shard)
    first, count = each.shard.first, each.shard.count
    end = first + count
    edges = [end - 1, first, end, max(first - 1, 0), first + 1, 0, first + 2**16, 2**20]
    ids = harness.rng.integers(end + count, size=each.rows)
    ids[::-1][: len(edges)] = harness.rng.permutation(edges[: each.rows])

    def definition(ids: HostArray) -> HostArray:
        return np.where((first <= ids) & (ids < end), ids - first, count)

    return Layer(lambda _, ids: op(ids), definition, [ids])


@checks.add(
    "local-tokens",
    rule="LocalTokens gives `id - first` inside its range, and `count` outside",
    cause="an edge of the range is off by one, or an id loses bits",
)
def local_tokens(target: BackendUnderTest) -> str:
    far = TokenRange(131_072, 131_072)
    cases = Cases(
        basic=[ShardCase(8, TokenRange(100, 59))],
        quick=[ShardCase(1100, far)],
        varied=[ShardCase(9, TokenRange(0, 70_001)), ShardCase(9, TokenRange(75_968, 75_968))],
        sizes=[ShardCase(count, far) for count in (*_COUNTS, GRID_ROWS)],
    )
    return sweep_layers(target, LocalTokens, cases, local_tokens_layer)


@dataclass(frozen=True, slots=True)
class FillCase:
    """A number of tokens, and of slots."""

    rows: int
    slots: int

    def __str__(self) -> str:
        return f"{self.rows} tokens, {self.slots} slots"


def fill_tokens_layer(harness: OpHarness, each: FillCase) -> Layer:
    op: FillTokens[Any] = harness.op(FillTokens)
    last_tokens = harness.rng.integers(2**17, 2**18 + 128, size=each.slots)
    last_tokens[1] = 0
    token_ids = -1 - telling_ids(harness, each.rows, each.slots)
    if each.rows != each.slots - 1:  # else a decode step, which has only placeholders
        token_ids[1::3] = telling_ids(harness, len(token_ids[1::3]), 2**18 + 128)

    def definition(token_ids: HostArray, last_tokens: HostArray) -> HostArray:
        return np.where(token_ids < 0, last_tokens[np.maximum(-1 - token_ids, 0)], token_ids)

    inputs = [token_ids, last_tokens]
    return Layer(lambda _, *arrays: op(*arrays), definition, inputs, is_rowwise=False)


@checks.add(
    "fill-tokens",
    rule="FillTokens replaces each id `-1 - slot` with the slot's last token, and keeps the rest",
    cause="id 0 is taken for a placeholder, the slot is off by one, or an id or a slot loses bits",
)
def fill_tokens(target: BackendUnderTest) -> str:
    cases = Cases(
        basic=[FillCase(1, 4), FillCase(7, 4)],
        quick=[FillCase(1100, 600)],
        sizes=[
            *(FillCase(count, 2 * count if count % 2 else count + 1) for count in _COUNTS),
            FillCase(3, 2**16 + 1),
            FillCase(GRID_ROWS, 4),
        ],
    )
    return sweep_layers(target, FillTokens, cases, fill_tokens_layer)
