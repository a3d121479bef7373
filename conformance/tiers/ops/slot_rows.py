"""Checks the ops that rewrite rows of the sampler's state."""

from typing import Any

import numpy as np

from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.check import Checks, case
from ferrule.conformance.compare import require_equal
from ferrule.conformance.harness.ops import OpHarness
from ferrule.conformance.tiers.ops.rowwise import Shape
from ferrule.core.contract.device import HostArray
from ferrule.core.contract.sampler import PutRow
from ferrule.core.contract.slot_rows import PutSparseRows, SparseRows

checks = Checks("ops")


@checks.add(
    "put-row",
    rule="PutRow replaces one row of a table and leaves the others",
    cause="the write runs past the row's end, or goes through a narrower type",
)
def put_row(target: BackendUnderTest) -> str:
    def attempt(harness: OpHarness, shape: Shape) -> None:
        op: PutRow[Any] = harness.op(PutRow)
        size = (shape.rows + 1, shape.features)
        for values in (
            harness.rng.integers(2**30, size=size, dtype=np.int32),
            harness.random(*size),
        ):
            row, expected = values[0], values[1:]
            if row.dtype == np.float32:
                row[0] = -np.inf
            table = harness.put(expected, "float32")
            for index in sorted({0, shape.rows // 2, shape.rows - 1}):
                table = op(table, *harness.device.upload((np.array([index], np.int32), row)))
                expected[index] = row
                require_equal(f"{row.dtype} table", harness.get(table), expected)

    return target.sweep(PutRow, target.profile.cases([Shape(3, 259)], [Shape(5, 50_001)]), attempt)


@checks.add(
    "put-sparse-rows",
    rule="PutSparseRows gives the named rows zeros, -inf where a mask has no bit, and then their "
    "entries, and leaves the other rows",
    cause="bits are read from the wrong end, the sign bit is lost, or old values are left in a row",
)
def put_sparse_rows(target: BackendUnderTest) -> str:
    def attempt(harness: OpHarness, shape: Shape) -> None:
        (count, vocab), rng = (shape.rows, shape.features), harness.rng
        op: PutSparseRows[Any] = harness.op(PutSparseRows, vocab)
        slots = rng.permutation(count + 2)[:count].astype(np.int32)
        bits = rng.integers(2, size=(count, -(-vocab // 32) * 32), dtype=np.uint8)
        words = np.packbits(bits, axis=1, bitorder="little").view(np.int32)
        for dtype, masks, entries in (
            (np.int32, None, count * vocab // 9),
            (np.float32, None, 1),
            (np.float32, words, 5),
            (np.float32, words, 0),
        ):
            expected: HostArray = rng.integers(1, 2**30, (count + 2, vocab)).astype(dtype)
            table = harness.put(expected, "float32")
            rows, tokens = np.divmod(rng.choice(count * vocab, entries, replace=False), vocab)
            values = rng.integers(2**30, size=entries).astype(dtype)
            expected[slots] = 0 if masks is None else np.where(bits[:, :vocab], 0, -np.inf)
            expected[slots[rows], tokens] = values
            table = op(
                table, SparseRows(slots, masks, slots[rows], tokens.astype(np.int32), values)
            )
            with case(f"{entries} entries, {'without' if masks is None else 'with'} masks"):
                require_equal(f"{expected.dtype} table", harness.get(table), expected)

    shapes = target.profile.cases([Shape(3, 259)], [Shape(17, 64), Shape(2, 70_001)])
    return target.sweep(PutSparseRows, shapes, attempt)


@checks.add(
    "download-order",
    rule="a download holds the values of the moment it was started, whatever is issued later",
    cause="`download` returns a view of the array, or puts the copy off until `wait`",
)
def download_order(target: BackendUnderTest) -> str:
    with target.op_harness(target.config()) as harness:
        op: PutSparseRows[Any] = harness.op(PutSparseRows, 8)
        table, downloads = harness.device.zeros((1, 8), "int32"), []
        slots, tokens = np.zeros(8, np.int32), np.arange(8, dtype=np.int32)
        for value in range(3):
            table = op(table, SparseRows(slots[:1], None, slots, tokens, slots + value))
            downloads.append(harness.device.download(table))
        for value, download in enumerate(downloads):
            require_equal(f"download {value}", download.wait(), np.full((1, 8), value))
    return "3 downloads under way at once"
